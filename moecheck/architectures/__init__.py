"""What each model's MoE block computes, from its config alone. This needs no torch."""

from moecheck.architectures.lookup import find_spec
from moecheck.architectures.spec import ModelConfig, MoeSpec, TensorNames

__all__ = ["ModelConfig", "MoeSpec", "TensorNames", "find_spec"]
