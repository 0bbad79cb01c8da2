"""serving: under traffic like its users', does a server write what its model would?"""

from moecheck.checks.serving.judging import judge
from moecheck.checks.serving.measuring import ServingPlan
from moecheck.checks.serving.records import validate
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine

__all__ = ["judge", "plan", "validate"]


def plan(name: str, recipe: Recipe, engine: Engine) -> ServingPlan:
    return ServingPlan(recipe, engine)
