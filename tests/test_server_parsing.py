"""Servers' logs and replies, piece by piece."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moecheck.compare.divergence import kl_by_token
from moecheck.config.target import Target
from moecheck.engines.protocol import ScoreRequest
from moecheck.engines.server import llamacpp, log, vllm
from moecheck.engines.server.dialect import Facts
from moecheck.engines.server.redaction import Redactor
from moecheck.engines.server.replies import as_logprobs
from moecheck.errors import NoVerdict

WIRE = Path(__file__).parents[2] / "shared/data/wire"
recorded = pytest.mark.skipif(not WIRE.is_dir(), reason="the recorded replies are not beside the checkout")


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


@recorded
def test_recorded_vllm_logs():
    variants = dict(part.split("\n", 1) for part in (WIRE / "vllm_startup_variants.log").read_text().split("## ")[1:])
    assert "does not support current device cpu" in log.causes(variants["flashinfer"])[0]
    assert "Model Runner V2" in log.causes(variants["routed_experts"])[0]
    healthy, facts = (WIRE / "vllm_startup.log").read_text(), Facts()
    vllm.Vllm.read_log(None, healthy, facts)
    assert (set(facts.backends), facts.dtype, log.causes(healthy)) == ({"CPU"}, "float32", [])


@recorded
def test_recorded_vllm_replies():
    exchange = json.loads((WIRE / "vllm_prompt_logprobs.json").read_text())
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


def test_secrets_and_paths_leave_a_log(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    server = {"args": ["--api-key=from-a-flag", "--max-num-batched-tokens", "131072"], "env": {"S3_SECRET": "from-env"}}
    redactor = Redactor(Target(url="http://me:from-the-url@127.0.0.1:1", server=server))
    text = f"from-the-shell from-a-flag from-env from-the-url 'api_key': ['logged'] 131072 /v1/models {tmp_path}/a/b.py"
    assert redactor.portable(text) == "*** *** *** *** 'api_key': ['***'] 131072 /v1/models .../a/b.py"
