"""The trace's verdicts on rows that were tapped in a real vLLM."""

import tarfile

import pytest
import recorded_taps
from serving import RECORDINGS

HEALTHY, LAYER = "two-ranks", 2
IN_FP8 = {"kv_cache": "fp8", "truncates_kv_cache": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("taps")
    with tarfile.open(RECORDINGS / "vllm_cpu_taps.tar.xz") as archive:
        archive.extractall(path, filter="data")
    return path


def judged(folder, name, **precision):
    return recorded_taps.judged(folder / "model", *recorded_taps.load(folder / name), **precision)


@pytest.mark.parametrize(("name", "precision"), [(HEALTHY, {}), ("fp8-kv-cache", IN_FP8)])
def test_a_healthy_server_passes_in_every_part(folder, name, precision):
    result = judged(folder, name, **precision)
    assert result.status == "pass", [finding.message for finding in result.findings]
    assert set(result.metrics["claims"]) == {"attention", "block", "head"}
    assert {"prefill and decode mixed", "a cached prefix", "a full batch"} <= set(result.metrics["paths"])


def test_a_cache_that_is_coarser_than_the_server_says_fails(folder):
    assert "attention" in {finding.source for finding in judged(folder, "fp8-kv-cache").findings}


def test_a_lost_kv_cache_is_placed_with_its_condition(folder):
    (finding,) = judged(folder, "two-ranks-kv-cache-lost").findings
    assert (finding.layers, finding.source) == ([LAYER], "attention")
    assert finding.conditions == ["with an earlier step's KV cache"]


def test_experts_that_are_off_after_a_cached_prefix_are_placed(folder):
    recording, description = recorded_taps.load(folder / HEALTHY)
    is_cached = recording.facts.is_cached[:, None]
    spoilt = recorded_taps.changed(
        recording, LAYER, lambda rows: {"output": rows.output.where(~is_cached, rows.output * 1.05)}
    )
    findings = recorded_taps.judged(folder / "model", spoilt, description).findings
    (finding,) = (finding for finding in findings if finding.source == "kernel")
    assert (finding.layers, finding.conditions) == ([LAYER], ["after a cached prefix"])
    assert finding.factor == pytest.approx(1.05, abs=0.01)
