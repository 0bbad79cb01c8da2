"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.formats.activations import Scaling
from moecheck.formats.gptq import reordered_groups
from moecheck.formats.matrix import (
    Family,
    Inputs,
    Scheme,
    StoredMatrix,
    Unreadable,
    input_peak,
    quantized,
    scalar,
    unpack_int32,
    unpacked_or_fp4,
)
from moecheck.formats.modules import Regex, usual_path
from moecheck.formats.names import scheme_name

# A transform anywhere else must be computed as the model runs.
FUSED_LOCATIONS = {"weight_input", "weight_output"}


class CompressedTensors(Family):
    parts = (
        *("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
        *("input_scale", "input_global_scale", "input_zero_point"),
    )

    def __init__(self, stated: Mapping[str, Any]) -> None:
        if (stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Unreadable("with sparse weights")
        if stated.get("format") in ("dense", "fakequant"):
            raise Unreadable("that was saved uncompressed")
        transforms = ((stated.get("transform_config") or {}).get("config_groups") or {}).values()
        places = [{where["location"] for where in transform.get("apply", ())} for transform in transforms]
        if not all(locations and locations <= FUSED_LOCATIONS for locations in places):
            raise Unreadable("with transformed weights whose inputs must be transformed as it runs")
        groups = stated["config_groups"].values()
        self._ignored = _Targets(stated.get("ignore") or ())
        self._groups = [(_Targets(group["targets"]), _scheme(group)) for group in groups]
        self.is_rotated = bool(places)
        kv_cache = stated.get("kv_cache_scheme")
        self.has_kv_scales = bool(kv_cache and not kv_cache.get("dynamic"))
        orders = [(group.get("weights") or {}).get("actorder") for group in groups]
        self.is_tuned = any(orders)
        self.has_group_index = any(order in ("group", "dynamic", True) for order in orders)

    def scheme(self, module: str) -> Scheme | None:
        if self._ignored.name(module):
            return None
        named = [scheme for targets, scheme in self._groups if targets.name(module)]
        linear = [scheme for targets, scheme in self._groups if "Linear" in targets.classes]
        others = [scheme for targets, scheme in self._groups if targets.classes]
        return next(iter(named + linear + others), None)

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        codes = parts["weight" if "weight" in parts else "weight_packed"]
        if codes.dtype == torch.int32:
            rows, columns = parts["weight_shape"].tolist()[-2:]
            if codes.shape != (rows, -(-columns * scheme.bits // 32)):
                raise ValueError(f"its packed values do not hold {rows} x {columns} weights")

            def values(picked: Tensor) -> Tensor:
                return unpack_int32(codes[picked], scheme.bits)[:, :columns]

            matrix = quantized(scheme, codes, values, (rows, columns), parts["weight_scale"])
        else:
            matrix = unpacked_or_fp4(scheme, codes, parts["weight_scale"])
        # Unlike ModelOpt's, the global scales here divide.
        input_scale = 1 / parts["input_global_scale"].float() if "input_global_scale" in parts else None
        return replace(
            matrix,
            global_scale=scalar(parts["weight_global_scale"]) if scheme.name == "nvfp4" else None,
            zero_point=None if scheme.symmetric else _zero_point(parts["weight_zero_point"], matrix, scheme.bits),
            group_of_column=reordered_groups(matrix, parts.get("weight_g_idx")),
            input_peak=input_peak(scheme, parts.get("input_scale", input_scale)),
        )


class _Targets:
    """Modules' names, regular expressions after `re:`, and names of classes."""

    def __init__(self, targets: Iterable[str]) -> None:
        names = set(targets)
        self._paths = {usual_path(name) for name in names}
        self._patterns = [Regex(name[3:]) for name in names if name.startswith("re:")]
        self.classes = {name for name in names if name.isidentifier() and name[0].isupper()}

    def name(self, module: str) -> bool:
        return usual_path(module) in self._paths or any(module in pattern for pattern in self._patterns)


def _scheme(group: Mapping[str, Any]) -> Scheme | None:
    if not (weights := group.get("weights")):
        return None
    name = scheme_name(weights, is_weights=True)
    if weights.get("num_bits", 8) not in (4, 8):
        raise Unreadable(f"with {name} weights")
    rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or -1)
    inputs = group.get("input_activations")
    inputs = Inputs(scheme_name(inputs), _scaling(inputs)) if inputs else None
    per_tensor = weights.get("strategy") == "tensor"
    return Scheme(name, columns if columns > 0 else None, rows, weights.get("symmetric", True), inputs, per_tensor)


def _scaling(inputs: Mapping[str, Any]) -> Scaling | None:
    name, is_symmetric = scheme_name(inputs), inputs.get("symmetric", True)
    is_dynamic = inputs.get("dynamic") is True  # NVFP4's "local" is a static global scale over dynamic groups
    if name == "nvfp4":
        return Scaling("expert" if is_dynamic else "static", 16, "fp8")
    if name == "mxfp8":
        return Scaling(group=32, stored="ceil")
    if name.startswith("mx"):
        return Scaling(group=32, stored="mx-rounded")
    if is_dynamic and inputs.get("strategy") != "tensor":
        return Scaling(group=inputs.get("group_size"), zero_point=not is_symmetric)
    return Scaling("expert" if is_dynamic else "static") if is_symmetric else None


def _zero_point(stored: Tensor, matrix: StoredMatrix, bits: int) -> Tensor:
    if stored.dtype == torch.int32:  # packed along the outputs
        return unpack_int32(stored.T, bits).T[: len(matrix.scale)]
    return stored.float().reshape(matrix.scale.shape)
