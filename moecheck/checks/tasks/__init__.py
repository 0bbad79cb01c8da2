"""gsm8k, rouge and any other lm-eval task: did the score fall?"""

from moecheck.checks.protocol import Plan
from moecheck.checks.tasks.judging import judge
from moecheck.checks.tasks.records import validate
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine

__all__ = ["judge", "plan", "validate"]


def plan(name: str, recipe: Recipe, engine: Engine) -> Plan:
    # lm-eval takes seconds to import, and judging does not need it.
    from moecheck.checks.tasks.measuring import TaskPlan

    return TaskPlan(name, recipe, engine)
