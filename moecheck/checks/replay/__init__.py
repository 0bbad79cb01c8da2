"""replay: are the next-token distributions unchanged on fixed texts? This is the prefill path."""

from moecheck.checks.replay.judging import judge
from moecheck.checks.replay.measuring import AFTER_LOAD, ReplayPlan
from moecheck.checks.replay.scores import layer_trace, noise_between, probe_ids, shared_part, validate
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Engine

__all__ = [
    "AFTER_LOAD",
    "ReplayPlan",
    "judge",
    "layer_trace",
    "noise_between",
    "plan",
    "probe_ids",
    "shared_part",
    "validate",
]


def plan(name: str, recipe: Recipe, engine: Engine) -> ReplayPlan:
    return ReplayPlan(recipe, engine)
