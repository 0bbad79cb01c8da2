"""AMD Quark's exports: MXFP4, MXFP8 and fp8, alone or mixed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from moecheck.formats.activations import Scaling
from moecheck.formats.matrix import MXFP8, Family, Inputs, Scheme, StoredMatrix, Unreadable, input_peak, unpacked_or_fp4
from moecheck.formats.modules import Listed, Regex
from moecheck.formats.names import quark_name

ROTATIONS = ("rotation", "quarot")
MX_SCALES = {"even": "mx-rounded", "floor": "mx", "ceil": "ceil"}  # by scale_calculation_mode


class Quark(Family):
    parts = ("weight_scale", "input_scale", "output_scale")  # the last is the KV cache's

    def __init__(self, stated: Mapping[str, Any]) -> None:
        if (stated.get("export") or {}).get("weight_format", "real_quantized") != "real_quantized":
            raise Unreadable("that was saved uncompressed")
        algorithms = [algorithm["name"] for algorithm in stated.get("algo_config") or ()]
        if any(name in ROTATIONS for name in algorithms):
            raise Unreadable("with Quark's rotations")
        self.is_tuned = bool(algorithms)
        excluded = stated.get("exclude") or ()
        self._ignored: list[Listed | Regex] = [Listed(excluded)]
        self._ignored += [Regex(name.removeprefix("re:")) for name in excluded if name.startswith("re:")]
        by_name, by_class = stated.get("layer_quant_config") or {}, stated.get("layer_type_quant_config") or {}
        self._exceptions = [(Listed([name]), _scheme(settings)) for name, settings in by_name.items()]
        self._usual = _scheme(by_class.get("Linear") or stated["global_quant_config"])

    def scheme(self, module: str) -> Scheme | None:
        if any(module in ignored for ignored in self._ignored):
            return None
        return next((scheme for named, scheme in self._exceptions if module in named), self._usual)

    def matrix(self, scheme: Scheme, parts: Mapping[str, Tensor]) -> StoredMatrix:
        matrix = unpacked_or_fp4(scheme, parts["weight"], parts["weight_scale"])
        return replace(matrix, input_peak=input_peak(scheme, parts.get("input_scale")))


def _scheme(settings: Mapping[str, Any]) -> Scheme | None:
    weights = settings.get("weight")
    if not weights or quark_name(weights) == "none":
        return None
    name, inputs = quark_name(weights), _inputs(settings.get("input_tensors"))
    if name in ("mxfp4", "mxfp8"):
        return Scheme(name, 32, inputs=inputs)
    if name == "fp8-block":
        rows, columns = weights["block_size"]
        return Scheme(name, columns, rows, inputs=inputs)
    if name == "fp8" and weights["qscheme"] in ("per_tensor", "per_channel"):
        return Scheme(name, inputs=inputs, per_tensor=weights["qscheme"] == "per_tensor")
    raise Unreadable(f"with Quark's {name} weights")


def _inputs(stated: Any) -> Inputs | None:
    if not stated or quark_name(stated) == "none":
        return None
    name = quark_name(stated)
    if name == "mxfp8":
        return MXFP8.inputs
    if name == "mxfp4":
        stored: Any = MX_SCALES[stated.get("scale_calculation_mode") or "even"]
        return Inputs(name, Scaling(group=32, stored=stored))
    if name != "fp8":
        return Inputs(name, None)
    if not stated["is_dynamic"]:
        return Inputs(name, Scaling("static"))
    if stated["qscheme"] == "per_tensor":
        return Inputs(name, Scaling("expert"))
    return Inputs(name, Scaling(group=stated.get("group_size")))
