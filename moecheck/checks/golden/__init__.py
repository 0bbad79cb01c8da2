"""golden: does the model still write the same, and is it readable? This is the decode path."""

from moecheck.checks.golden.judging import judge
from moecheck.checks.golden.measuring import GoldenPlan
from moecheck.checks.golden.replies import validate
from moecheck.checks.golden.text_measuring import TextGoldenPlan
from moecheck.checks.protocol import Plan
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine, TakesText

__all__ = ["judge", "plan", "validate"]


def plan(name: str, recipe: Recipe, engine: Engine) -> Plan:
    return TextGoldenPlan(recipe, engine) if isinstance(engine, TakesText) else GoldenPlan(recipe, engine)
