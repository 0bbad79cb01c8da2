"""A quantization_config's entries fit a module whichever class held the model when it was quantized."""

import re
from itertools import product

import pytest
from test_mx_formats import QUARK_MXFP4, quark
from test_random_weights import compressed

from moecheck.formats.families import family_of

PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
OTHER_MODELS = ("mtp.", "model.mtp.", "model.visual.", "vision_tower.encoder.", "vision_model.model.")
EXPERT = "layers.1.mlp.experts.0.up_proj"
# From what comes before `layers`, a config that leaves out layer 1's experts.
IGNORING = {
    "fp8": lambda prefix: {"quant_method": "fp8", "ignored_layers": [f"{prefix}layers.1.mlp.experts"]},
    "mxfp8": lambda prefix: {"quant_method": "mxfp8", "ignored_layers": [f"{prefix}layers.1"]},
    "mxfp4": lambda prefix: {"quant_method": "mxfp4", "modules_to_not_convert": [f"{prefix}layers.1.*.experts"]},
    "awq": lambda prefix: {"quant_method": "awq", "modules_to_not_convert": [f"{prefix}layers.1"]},
    "gptq": lambda prefix: {"quant_method": "gptq", "dynamic": {rf"-:{re.escape(prefix)}layers\.1\..*": {}}},
    "modelopt": lambda prefix: {"quant_algo": "NVFP4", "exclude_modules": [f"{prefix}layers.1.mlp*"]},
    "compressed": lambda prefix: compressed("FP8") | {"ignore": [prefix + EXPERT]},
    "compressed-regex": lambda prefix: compressed("FP8") | {"ignore": [rf"re:{prefix}layers\.1\..*"]},
    "quark": lambda prefix: quark(QUARK_MXFP4, exclude=[f"{prefix}layers.1.*"]),
}


def mixed(*names):
    layers = {name: {"quant_algo": "W4A16_NVFP4"} for name in names}
    return family_of("m", {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})


@pytest.mark.parametrize("name", IGNORING)
def test_an_ignored_module_is_found_under_any_prefix(name):
    for stated, stored in product(PREFIXES, repeat=2):
        family = family_of("m", IGNORING[name](stated))
        assert family.scheme(stored + EXPERT) is None, (stated, stored)
        assert family.scheme(stored + EXPERT.replace("layers.1", "layers.11")), (stated, stored)


@pytest.mark.parametrize("name", IGNORING)
def test_another_models_entry_leaves_the_text_model_quantized(name):
    for stated, stored in product(OTHER_MODELS, PREFIXES):
        assert family_of("m", IGNORING[name](stated)).scheme(stored + EXPERT), (stated, stored)


@pytest.mark.parametrize("name", IGNORING)
def test_the_text_models_entry_leaves_an_mtp_head_quantized(name):
    assert family_of("m", IGNORING[name]("model.language_model.")).scheme(f"mtp.{EXPERT}")


def test_a_mixed_checkpoints_experts_are_found_under_any_prefix_of_the_text_model():
    for stated, stored in product(PREFIXES, repeat=2):
        assert mixed(f"{stated}layers.1.mlp.experts").scheme(stored + EXPERT).name == "nvfp4"
    for other, text in product(OTHER_MODELS, PREFIXES):
        assert mixed(other + EXPERT).scheme(text + EXPERT) is None
        assert mixed(text + EXPERT).scheme(other + EXPERT) is None


def test_published_names_of_experts_fit_transformers_names():
    published = "language_model.model.layers.1.block_sparse_moe.experts.0.w3"
    assert mixed(published).scheme(f"model.{EXPERT}")
    assert not mixed(published.replace("w3", "w1")).scheme(f"model.{EXPERT}")
    assert not family_of("m", {"quant_algo": "FP8", "ignore": [published]}).scheme(f"model.{EXPERT}")


def test_leaving_out_dense_mlps_leaves_a_block_of_another_name_quantized():
    family = family_of("m", {"quant_algo": "FP8", "ignore": ["model.layers.*.mlp*"]})
    assert family.scheme("model.layers.1.block_sparse_moe.experts.0.w3")
