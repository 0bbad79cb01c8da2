"""Limits, statistics and the verdict."""
