"""gsm8k, rouge and any other lm-eval task: did the score fall?"""

from moecheck.checks.protocol import Plan
from moecheck.checks.tasks.judging import judge
from moecheck.checks.tasks.names import require_known
from moecheck.checks.tasks.records import validate
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine

__all__ = ["judge", "plan", "validate"]


def plan(name: str, recipe: Recipe, engine: Engine) -> Plan:
    require_known(recipe.checks)  # all of them, before the first one's data is fetched
    # lm-eval takes seconds to import, and judging does not need it.
    from moecheck.checks.tasks.measuring import TaskPlan

    return TaskPlan(name, recipe, engine)
