"""Tells garbled model output from sound text, with no model and no dictionary."""

from .detector import detect

__all__ = ["detect"]
