"""From a checkpoint's stated quantization to the family that reads it."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from moecheck.errors import Unsupported, UsageError, describe
from moecheck.formats.awq import Awq
from moecheck.formats.compressed import CompressedTensors
from moecheck.formats.deepseek_v4 import DeepseekV4
from moecheck.formats.fp8 import Fp8
from moecheck.formats.gptq import Gptq
from moecheck.formats.matrix import Family, Unreadable
from moecheck.formats.modelopt import ModelOpt
from moecheck.formats.mxfp4 import Mxfp4
from moecheck.formats.mxfp8 import Mxfp8
from moecheck.formats.names import is_deepseek_v4, stored_format
from moecheck.formats.quark import Quark

FAMILIES: dict[str, Callable[[Mapping[str, Any]], Family]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "mxfp8": Mxfp8,
    "quark": Quark,
}
WAY_OUT = "Check it on a server with `moecheck run --engine`, or the unquantized model with `moecheck run --quant`."


def family_of(model: str, stated: Mapping[str, Any] | None) -> Family | None:
    """None: the weights are not quantized."""
    if not stated or stored_format(stated).quant == "none":
        return None
    method = "modelopt" if "quant_algo" in stated else str(stated.get("quant_method")).lower().replace("_", "-")
    family = DeepseekV4 if is_deepseek_v4(stated) else FAMILIES.get(method)
    if family is None:
        raise Unsupported(f"{model} is quantized with '{method}'. moecheck reads {', '.join(FAMILIES)}. {WAY_OUT}")
    try:
        return family(stated)
    except Unreadable as reason:
        raise Unsupported(f"{model} is a quantized checkpoint {reason}, which is unsupported. {WAY_OUT}") from reason
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise UsageError(f"The quantization_config of {model} cannot be used ({describe(error)}). {WAY_OUT}") from error
