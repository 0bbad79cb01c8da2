"""Servers' replies and failures, piece by piece."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import LOGS, RECORDINGS

from moecheck.compare.divergence import kl_by_token
from moecheck.config.target import Target
from moecheck.engines.protocol import ScoreRequest
from moecheck.engines.server import failures, llamacpp, sglang, vllm
from moecheck.engines.server.redaction import Redactor
from moecheck.engines.server.replies import as_logprobs
from moecheck.errors import NoVerdict


def recorded(name):
    return json.loads((RECORDINGS / "replies" / name).read_bytes())


@pytest.mark.parametrize(
    ("asked", "seen", "same"),
    [
        ("cutlass", "VLLM_CUTLASS", True),
        ("cutlass", "FLASHINFER_CUTLASS", False),
        ("flashinfer_cutlass", "FlashInfer CUTLASS", True),
        ("flashinfer_trtllm", "FLASHINFER_TRTLLM_MXFP4_MXFP8", True),
        ("deep_gemm", "BATCHED_DEEPGEMM", True),
        ("batched_triton", "TRITON", False),
        ("triton", "TRITON_UNFUSED", False),
        ("triton", "AITER_TRITON_MXFP4_BF16", False),
        ("aiter", "ROCm AITER", True),
        ("aiter_triton_mxfp4_bf16", "AITER_TRITON_MXFP4_BF16", True),
    ],
)
def test_vllms_names_for_its_backends(asked, seen, same):
    assert vllm.Vllm.is_backend(asked, seen) == same


def test_recorded_vllm_failures():
    log = (LOGS / "vllm-0.32-cpu-failures.log").read_bytes().decode()
    starts = dict(part.split("\n", 1) for part in log.split("## ")[1:])
    expected = {
        "flashinfer": "does not support current device cpu",
        "fp8": "static_scaled_fp8_quant",
        "experts_int8": "No Int8 MoE backend",
        "routed_experts": "Model Runner V2",
        "tp2_ep": "cancelled",
    }
    for name, text in starts.items():
        assert expected[name] in failures.causes(text)[0] and not failures.refused_argument(text)


@pytest.mark.parametrize("name", ["vllm-0.32-cpu-two-starts", "vllm-0.32-int4-marlin", "vllm-0.35-fp8-cutlass"])
def test_a_healthy_start_has_no_cause_of_failure(name):
    assert failures.causes((LOGS / f"{name}.log").read_bytes().decode()) == []


def test_the_recordings_keep_their_carriage_returns():
    assert b"\r" in (LOGS / "sglang-0.5.17-block-fp8-triton.log").read_bytes()


def test_a_recorded_vllm_batch():
    choices = recorded("vllm_batch_generate.json")["response"]["choices"]
    assert [vllm._completion(choice, 1).tokens for choice in choices] == [[322, 28882, 18600], [2716, 297, 32]]


def test_a_recorded_llamacpp_reply():
    reply = recorded("llamacpp_completion_n_probs.json")["response"]
    top, chosen = llamacpp._aligned(reply["completion_probabilities"], reply["tokens"])[0]
    assert len(top) == 3 and top[0] == (203, chosen)


def test_a_recorded_vllm_reply_with_prompt_logprobs():
    exchange = recorded("vllm_prompt_logprobs.json")
    choice, request = exchange["response"]["choices"][0], ScoreRequest(exchange["request"]["prompt"])
    scored = vllm._prompt_logprobs(choice, request, 2)
    assert scored.top_ids[0].tolist() == [444, 8984] and scored.chosen[0] == pytest.approx(-11.23259)
    assert vllm._completion(choice, 2).logprobs.top_ids.tolist() == [[203, 0]]
    with pytest.raises(NoVerdict):
        vllm._prompt_logprobs(choice, request, 20)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=12))
def test_llamacpps_logprobs_never_land_on_another_token(steps):
    entries = [{"id": token, "logprob": i, "top_logprobs": []} for i, (token, sent) in enumerate(steps) if sent]
    placed = llamacpp._aligned(entries, [token for token, _ in steps])
    assert all(index == logprob for index, (_, logprob) in placed.items())
    assert len(entries) < len(steps) or len(placed) == len(steps)


@given(st.integers(0, 1000), st.integers(1, 10))
def test_a_short_list_is_no_difference(seed, length):
    logprobs = np.log(np.sort(np.random.default_rng(seed).dirichlet(np.ones(50) / 4))[::-1])
    whole, short = (as_logprobs([(enumerate(logprobs[:n]), -1.0)], 10, 1, may_be_short=True) for n in (10, length))
    moved = as_logprobs([(enumerate(logprobs[:length] - 1), -1.0)], 10, 1, may_be_short=True)
    assert max(kl_by_token(whole, short), kl_by_token(short, whole)) < 1e-5 < 0.01 < kl_by_token(whole, moved)


def test_sglang_may_give_a_prompts_token_the_id_0_and_no_other():
    def scored(ids):
        info = {"input_token_logprobs": [[None, 1, None], *([-2.0, id, None] for id in ids)]}
        info["input_top_logprobs"] = [None, *([[-1.0, 3, None]] for _ in ids)]
        return sglang._logprobs(info, "input", [5, 2047], top_k=1)

    assert scored([5, 0]).chosen.tolist() == [-2, -2]
    for ids in ([5, 6], [5]):
        with pytest.raises(NoVerdict, match="other tokens"):
            scored(ids)


def test_secrets_and_paths_leave_a_log(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    server = {"args": ["--api-key=from-a-flag", "--max-num-batched-tokens", "131072"], "env": {"S3_SECRET": "from-env"}}
    redactor = Redactor(Target(url="http://me:from-the-url@127.0.0.1:1", server=server))
    text = f"from-the-shell from-a-flag from-env from-the-url 'api_key': ['logged'] 131072 /v1/models {tmp_path}/a/b.py"
    assert redactor.portable(text) == "*** *** *** *** 'api_key': ['***'] 131072 /v1/models .../a/b.py"
