"""Speculation in the transformers engine, and incident 4: a drafter that is damaged, or that does not exist."""

import shutil

import pytest
import tiny
from marks import slow_cases
from safetensors.torch import load_file, save_file

from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import GenerateRequest

REQUESTS = [GenerateRequest([*range(start, start + 9)] * 2, 20) for start in (5, 300)]


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return tiny.save_with_mtp_head(tmp_path_factory.mktemp("model") / "deepseek_v3")


def damaged(folder, copy, part):
    weights = shutil.copytree(folder, copy) / "model.safetensors"
    tensors = load_file(weights)
    save_file({key: t.roll(1, 0) if part in key else t.clone() for key, t in tensors.items()}, weights)
    return copy


@pytest.mark.parametrize("drafter", ["lookup", "mtp", *slow_cases("itself", "a dense model")])
def test_drafting_changes_no_token(model, with_mtp, drafter):
    speculative = {"itself": with_mtp, "a dense model": model("llama")}.get(drafter, drafter)
    local = open_engine(Target(model=str(with_mtp), speculative=str(speculative)))
    for request in REQUESTS:
        speculated = local.speculate(request)
        assert speculated.generation == next(local.generate([request]))[1]
        assert speculated.steps == 4 if drafter == "itself" else 4 <= speculated.steps <= 20


def test_a_stop_string_inside_a_draft_ends_the_reply(engine, model):
    local = engine(speculative=str(model()))
    whole = local.speculate(REQUESTS[0]).generation
    stop = next(text for text in (local.tokenizer.decode([t]) for t in whole.tokens[1:]) if text.isascii())
    request = GenerateRequest(REQUESTS[0].prompt, 20, stop=(stop,))
    assert local.speculate(request).generation == next(local.generate([request]))[1] != whole


@pytest.mark.slow
def test_incident_4_a_damaged_drafter_fails_on_acceptance_length_alone(moecheck, model, recipe, tmp_path):
    sound = model("qwen3_moe")
    short = recipe(checks=["speculation"], speculation={"max_tokens": 5})
    target = [short, "--model", sound, "--baseline", "sound", "--json"]
    assert moecheck("record", *target, "--speculative", sound).code == 0
    assert moecheck("run", *target, "--speculative", sound).code == 0
    result = moecheck("run", *target, "--speculative", damaged(sound, tmp_path / "bad", "2.mlp.gate"))
    assert (result.code, result.causes("speculation")) == (1, ["acceptance length fell"]), result.out


@pytest.mark.slow
def test_incident_4_with_an_mtp_head(moecheck, with_mtp, tmp_path):
    target = ["--speculative", "mtp", "--only", "speculation", "--allow-garbled", "--baseline", "sound", "--json"]
    assert moecheck("record", "--model", with_mtp, *target).code == 0
    assert moecheck("run", "--model", with_mtp, *target).code == 0
    for flags in ([damaged(with_mtp, tmp_path / "bad", "eh_proj")], [with_mtp, "--inject", "wrong-drafts:p=0.5"]):
        result = moecheck("run", "--model", *flags, *target)
        assert result.code == 1 and "acceptance length fell" in result.causes("speculation"), result.out


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_while_verifying_changes_the_output(moecheck, model):
    target = [
        "--model",
        model("qwen3_moe"),
        "--speculative",
        model("qwen3_moe"),
        "--inject",
        "wrong-at-counts:tokens=5",
    ]
    result = moecheck("run", *target, "--only", "speculation", "--no-baseline", "--allow-garbled", "--json")
    assert result.code == 1 and "speculation changes the output" in result.causes("speculation")


@pytest.mark.parametrize(
    ("architecture", "drafter", "reason"),
    [
        ("exaone_moe", "mtp", "(exaone_moe) cannot use --speculative mtp: transformers has no MTP for it"),
        ("deepseek_v3", "mtp", "(deepseek_v3) cannot use --speculative mtp: its checkpoint holds no MTP head"),
        ("mixtral", "./eagle", "takes lookup, mtp or a draft model"),
        ("mixtral", None, "another vocabulary"),
    ],
)
def test_incident_4_an_unsupported_drafter_is_refused_by_name(moecheck, model, architecture, drafter, reason):
    drafter = drafter or model("llama", vocab_size=4096)
    result = moecheck("run", "--model", model(architecture), "--speculative", drafter, "--no-baseline")
    assert result.code == 2 and reason in result.err and "loading" not in result.err
