"""An audit with random weights, from a model's config.json or from a few numbers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from moecheck.config.recipe import Recipe
from moecheck.config.target import LOCAL_ENGINE, SeededTarget
from moecheck.errors import UsageError
from moecheck.supervision.scratch import scratch_folder


@dataclass(frozen=True)
class Shape:
    """One layer of SwiGLU experts under a softmax router, as Qwen3's are."""

    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"A shape's {name} must be a whole number from 1, not {value!r}.")
        if self.top_k > self.num_experts:
            raise UsageError(f"A token cannot go to {self.top_k} of {self.num_experts} experts. Lower top_k.")

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        config = {
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "num_hidden_layers": 1,
            "head_dim": 16,
            "norm_topk_prob": True,
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.top_k,
            "hidden_size": self.hidden_size,
            "moe_intermediate_size": self.intermediate_size,
        }
        with scratch_folder("shape") as parent:
            folder = Path(parent, f"E{self.num_experts}-K{self.top_k}-H{self.hidden_size}-I{self.intermediate_size}")
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
            yield folder


def with_random_weights(recipe: Recipe) -> Recipe:
    target = recipe.target
    if recipe.scan.original:
        raise UsageError("Random weights were made from no original. Drop --random-weights, or give no original.")
    if target.url:
        raise UsageError("A running server has its own weights. Drop --url, and moecheck starts one on random ones.")
    if target.engine == LOCAL_ENGINE and max(target.tp, target.ep) > 1:
        raise UsageError(
            "--random-weights runs in one process. Drop --tp and --ep; `moecheck audit --expert-tp` cuts the experts."
        )
    model = Path(target.model)
    if model.name == "config.json" and model.is_file():
        target = target.model_copy(update={"model": str(model.absolute().parent)})
    given = {name: getattr(target, name) for name in target.model_fields_set}  # a default is no demand
    return recipe.model_copy(update={"target": SeededTarget(**given, random_weights=True)})
