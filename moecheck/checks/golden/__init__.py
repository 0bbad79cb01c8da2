"""golden: does the model still write the same, and is it readable? This is the decode path."""

from moecheck.checks.golden.judging import judge
from moecheck.checks.golden.measuring import plan
from moecheck.checks.golden.replies import validate

__all__ = ["judge", "plan", "validate"]
