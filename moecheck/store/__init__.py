"""Snapshots and baselines on disk."""
