"""What a server's audit takes from a checkpoint's files alone, compared with what transformers makes of them."""

import json
from contextlib import closing, contextmanager

import architectures
import checkpoints
import pytest
import tiny
import torch
from marks import slow_except
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import moecheck as api
from moecheck.auditor.audit import audit
from moecheck.auditor.conversions import conversions
from moecheck.auditor.report import AuditOptions
from moecheck.auditor.settling import settle
from moecheck.auditor.stored import CheckpointLayer
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.auditing import AuditRequest
from moecheck.engines.model_files import ModelFiles
from moecheck.errors import NoVerdict, UsageError
from moecheck.formats.cutting import WRITERS, write_layers

CPU = torch.device("cpu")
SAMPLE = ("deepseek_v3", "gpt_oss")


class FromFiles:
    """transformers' layer, in the place of a server's."""

    def __init__(self, layer, folder, at_load=None):
        files = ModelFiles(str(folder), None)
        (experts,) = (each for each in files.checkpoint()[1] if each.number == layer.spec.number)
        self._layer, self._at_load = layer, at_load
        self._source = CheckpointLayer(experts, files.spec, torch.float32, CPU)

    def __getattr__(self, name):
        return getattr(self._layer, name)

    def placement(self):
        return None

    def loaded_experts(self):
        return None

    @contextmanager
    def opened(self):
        source = self._source
        stored = source.described(None)
        readers = {way.words: source.readers(way) for way in conversions(source.example, self._at_load, None, 1)}
        scale = stored.router.scale if stored.router else 1.0
        with self._layer.opened():
            self.settled = settle(self, stored, readers, scale, may_round_logits=False)
            yield self.settled.stored


def audited(running, stated, at_load=None):
    with closing(open_engine(Target(model=str(running), device="cpu"))) as engine:
        request = AuditRequest(layers=engine.ran().moe_layers[-1:])
        with engine.audited_layers(request) as (layer,):
            layer = FromFiles(layer, stated, at_load)
            return audit([layer], AuditOptions(max_tokens=64)), layer.settled


def cut(source, numbers, folder):
    files = ModelFiles(str(source), None)
    folder.mkdir()
    write_layers(*files.checkpoint(), numbers, files.path, folder, files.spec.cut)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", slow_except(SAMPLE, architectures.model_types()))
def test_the_files_alone_say_what_an_architecture_computes(kind, tmp_path):
    folder = tiny.save(kind, tmp_path / kind)
    report, _ = audited(folder, folder)
    spec = ModelFiles(str(folder), None).spec
    assert not report.deviations and all(gap.is_known for gap in report.gaps)
    assert ("router" in report.coverage.claims) == (spec.unknown_router is None)
    assert ("block" in report.coverage.claims) == (spec.unknown_router is spec.unknown_block is None)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("gpt_oss", {"swiglu_limit": 3.0}),
        ("deepseek_v3", {"routed_scaling_factor": 1.5}),
    ],
)
def test_the_config_is_believed_and_not_the_engine(model, tmp_path, kind, setting):
    with checkpoints.edited(model(kind), tmp_path / "stated"):
        checkpoints.edit_config(tmp_path / "stated", **setting)
    assert audited(model(kind), tmp_path / "stated")[0].deviations


def in_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def by_reciprocal(weight):
    scale = weight.abs().max() / 448
    return in_fp8(weight * (1 / scale)) * scale


def by_row(weight):
    scale = weight.abs().amax(dim=1, keepdim=True) / 448
    return in_fp8(weight / scale) * scale


def int8_in_bf16(weight):
    scale = weight.bfloat16().abs().amax(dim=1, keepdim=True) / 127
    return (weight.bfloat16() / scale).round().clamp(-127, 127).float() * scale


@pytest.mark.parametrize(
    ("at_load", "quantize", "words", "factor"),
    [
        ("fp8", by_reciprocal, "each tensor", 1.0),
        ("fp8", by_reciprocal, "each tensor", 1.03),
        ("fp8", by_row, "each row", 1.0),
        ("int8", int8_in_bf16, "each row", 1.0),
    ],
)
def test_a_conversion_at_load_is_followed_to_its_ties_and_hides_no_fault(
    model, tmp_path, at_load, quantize, words, factor
):
    experts = "model.layers.2.mlp.experts"
    with checkpoints.edited(model("qwen3_moe", num_experts=16), tmp_path / "stated") as tensors:
        tensors |= {key: tensor.bfloat16().float() for key, tensor in tensors.items()}
        tensors[f"{experts}.2.down_proj.weight"][0, 0] = 49 / 64  # the scale is then 7 times a power of two
    with checkpoints.edited(tmp_path / "stated", tmp_path / "loaded") as tensors:
        for names in (["gate", "up"], ["down"]):
            for keys in ([f"{experts}.{expert}.{name}_proj.weight" for name in names] for expert in range(16)):
                parts = quantize(torch.cat([tensors[key] for key in keys])).chunk(len(keys))
                tensors |= {key: part.clone() for key, part in zip(keys, parts, strict=True)}
        tensors[f"{experts}.3.down_proj.weight"] *= factor
    report, settled = audited(tmp_path / "loaded", tmp_path / "stated", at_load)
    assert settled.conversion.endswith(words)
    assert [found.experts for found in report.deviations] == ([] if factor == 1 else [[3]])


@pytest.mark.slow
def test_gate_and_up_that_are_given_one_scale_by_way_of_fp16(model, tmp_path):
    original = model("qwen3_moe", num_experts=64)
    keys = checkpoints.quantize(original, tmp_path / "stated", "FP8", skip="self_attn")
    stored = {key: tensor.float() for key, tensor in load_file(tmp_path / "stated/model.safetensors").items()}
    with checkpoints.edited(original, tmp_path / "loaded") as tensors:
        tensors |= {key: stored[key] * stored[f"{key}_scale"] for key in keys}
        for expert in range(64):
            keys = [f"model.layers.2.mlp.experts.{expert}.{name}_proj.weight" for name in ("gate", "up")]
            scale = max(stored[f"{key}_scale"] for key in keys)
            for key in keys:
                tensors[key] = in_fp8((stored[key].half() * stored[f"{key}_scale"].half()) * (1 / scale)) * scale
    report, settled = audited(tmp_path / "loaded", tmp_path / "stated")
    assert "one scale" in settled.conversion and not report.deviations


@pytest.mark.parametrize(("kind", "numbers"), [("deepseek_v3", [2]), ("gpt_oss", [1, 2])])
def test_layers_that_are_cut_out_load_as_a_model(model, tmp_path, kind, numbers):
    config = cut(model(kind), numbers, tmp_path / "cut")
    whole = AutoModelForCausalLM.from_pretrained(model(kind))
    part, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "cut", output_loading_info=True)
    assert not any(loading.values()) and len(part.model.layers) == len(numbers)
    for kept, number in zip(part.model.layers, numbers, strict=True):
        torch.testing.assert_close(kept.state_dict(), whole.model.layers[number].state_dict(), rtol=0, atol=0)
    if kind == "gpt_oss":
        assert config["layer_types"] == whole.config.layer_types[1:]


def test_a_module_that_is_left_unquantized_stays_so_under_its_new_number(model, tmp_path):
    ignored = [f"model.layers.{number}.self_attn.{name}_proj" for number in (0, 2) for name in "qkvo"]
    checkpoints.quantize(model("qwen3_moe"), tmp_path / "whole", "FP8", skip="2.self_attn", ignore=ignored[4:])
    assert cut(tmp_path / "whole", [2], tmp_path / "last")["quantization_config"]["ignore"][2:] == ignored[:4]
    assert cut(tmp_path / "whole", [1], tmp_path / "middle")["quantization_config"]["ignore"][2:] == []
    assert api.scan(tmp_path / "last").verdict == api.scan(tmp_path / "middle").verdict == "pass"


def test_a_pattern_that_picks_layers_by_number_is_refused(model, tmp_path):
    checkpoints.quantize(
        model("qwen3_moe"), tmp_path / "whole", "FP8", skip="2.self_attn", ignore=[r"re:.*[2]\.self.*"]
    )
    with pytest.raises(UsageError, match="by its layer's number"):
        cut(tmp_path / "whole", [2], tmp_path / "cut")


def test_every_shard_is_written_or_there_is_no_verdict(model, tmp_path):
    AutoModelForCausalLM.from_pretrained(model()).save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    files, stored = ModelFiles(str(tmp_path / "sharded"), None), load_file(model() / "model.safetensors")
    numbers = range(files.config["num_hidden_layers"])
    cut(tmp_path / "sharded", numbers, tmp_path / "whole")
    shards = sorted((tmp_path / "whole").glob("*.safetensors"))
    written = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    assert len(shards) > WRITERS
    torch.testing.assert_close(written, stored, rtol=0, atol=0)
    for blocked in (shards[0], shards[-1]):
        (tmp_path / blocked.stem / blocked.name).mkdir(parents=True)
        with pytest.raises(NoVerdict, match="Set TMPDIR"):
            write_layers(*files.checkpoint(), numbers, files.path, tmp_path / blocked.stem, files.spec.cut)
