"""From the tensors that transformers would save to those that a model's makers publish, by their shapes alone."""

import re
from collections.abc import Mapping

from moecheck.architectures.spec import Shapes

STACK = re.compile(r"(.+\.experts)\.(gate|up|down)_proj")
NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}


def renamed(shapes: Shapes, replacements: Mapping[str, str]) -> Shapes:
    """By regular expressions, one after the other."""
    for pattern, replacement in replacements.items():
        shapes = {re.sub(pattern, replacement, key): shape for key, shape in shapes.items()}
    return shapes


def gate_and_up_apart(shapes: Shapes) -> Shapes:
    apart = {key: shape for key, shape in shapes.items() if "gate_up_proj" not in key}
    for key in [key for key in shapes if key not in apart]:
        *experts, outputs, inputs = shapes[key]
        for name in ("gate_proj", "up_proj"):
            apart[key.replace("gate_up_proj", name)] = (*experts, outputs // 2, inputs)
    return apart


def one_matrix_each(shapes: Shapes, names: Mapping[str, str]) -> Shapes:
    """`names` are an expert's modules for gate, up and down."""
    apart: Shapes = {}
    for key, shape in gate_and_up_apart(shapes).items():
        if stack := STACK.fullmatch(key):
            apart |= {f"{stack[1]}.{expert}.{names[stack[2]]}.weight": shape[1:] for expert in range(shape[0])}
        else:
            apart[key] = shape
    return apart
