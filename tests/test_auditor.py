"""The auditor through its protocol alone, and its parts."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toy_engine
from hypothesis import given, settings
from hypothesis import strategies as st

from moecheck.auditor.audit import audit
from moecheck.auditor.calls import seeded_call, token_counts
from moecheck.auditor.fitting import Sample
from moecheck.auditor.judge import MedianTest
from moecheck.auditor.matmul import full_precision
from moecheck.auditor.oracle import Oracle
from moecheck.auditor.report import AuditOptions, Change
from moecheck.auditor.rounding import Random, Rounding
from moecheck.auditor.routers import Router
from moecheck.compare.selftest import Outcome
from moecheck.compare.verdict import CheckResult, Finding, Verdict
from moecheck.formats.activations import ACTIVATION_FORMATS
from moecheck.store.ran import Ran

FP8 = ACTIVATION_FORMATS["fp8"]
TOY_SELFTEST = """
import sys
sys.modules["transformers"] = None  # any import of it fails
sys.path.insert(0, sys.argv[1])
from moecheck.cli import invoke
from moecheck.engines import ENGINES
ENGINES["toy"] = "toy_engine"
sys.exit(invoke(["selftest", "--engine", "toy", "--json", *sys.argv[2:]]))
"""
ALONE = """
import importlib, pkgutil, sys
import safetensors, torch
import moecheck.architectures
before = {name.partition(".")[0] for name in sys.modules} - {"moecheck"}
import moecheck.auditor, moecheck.formats
for package in (moecheck.auditor, moecheck.formats):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
print(*{name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names)
"""


def toy_selftest(folder, *flags):
    command = [sys.executable, "-c", TOY_SELFTEST, Path(__file__).parent, *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    results = {change["name"].partition(":")[0]: change["result"] for change in json.loads(done.stdout)["changes"]}
    return done.returncode, results


@pytest.mark.slow
def test_a_toy_engine_is_tested_without_transformers(tmp_path):
    assert toy_selftest(tmp_path, "--faults", "scale") == (0, {"scale": "caught"})


@pytest.mark.slow
def test_a_toy_engine_passes_the_whole_selftest(tmp_path):
    code, results = toy_selftest(tmp_path)
    assert code == 0 and set(results.values()) == {"quiet", "caught", "not applicable"}, results
    assert list(results.values()).count("caught") >= 22
    assert {results[name] for name in ("wrong-scoring", "router-bf16", "shared-weight", "race")} == {"caught"}


def test_the_auditor_and_the_formats_need_only_torch_safetensors_and_the_specs():
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True)
    assert done.stdout.split() == ["moecheck"], done.stderr


def test_an_oracle_that_holds_few_experts_reads_each_once_to_try_many_roundings():
    layer, reads = toy_engine.ToyLayer(1), []
    with layer.opened() as stored:
        call = seeded_call(layer.spec, stored, Random(0, layer.spec.device))
    roundings = [Rounding(torch.bfloat16, FP8, scaling) for scaling in FP8.scalings if not scaling.is_static]

    def losses(bytes_held):
        def read(expert):
            reads.append(expert)
            return stored.read_expert(expert)

        oracle = Oracle.of(replace(stored, read_expert=read, bytes_held=bytes_held), layer.spec.expert_count)
        exact, _ = oracle(call)
        reads.clear()
        predictions = Sample(oracle, call, exact, exact, lambda rows: rows.norm(dim=1)).predict(roundings)
        return [found.loss for found in predictions]

    assert losses(2**29) == pytest.approx(losses(2**18), rel=1e-3)
    passes_for_scales = sum(rounding.depends_on_call for rounding in roundings)
    assert max(Counter(reads).values()) == 1 + passes_for_scales < len(roundings)


def test_a_mistake_is_tried_on_a_few_experts_at_a_time():
    layer = toy_engine.ToyLayer(1)
    with layer.opened() as stored:
        call, oracle = seeded_call(layer.spec, stored, Random(0, layer.spec.device)), Oracle.of(stored, 128)
    doubled = oracle.with_experts(lambda first, second: (first, replace(second, weight=2 * second.weight)))
    most = [max(len(batch.experts) for batch, _, _ in each.batches(call)) for each in (oracle, doubled)]
    assert most == [len(call.topk_ids.unique()), 8]
    torch.testing.assert_close(doubled(call)[0], 2 * oracle(call)[0])


def test_the_oracle_believes_the_checkpoint_and_not_the_engine():
    layer = toy_engine.ToyLayer(1)
    layer._second[77] *= 1.001
    (found,) = audit([layer], AuditOptions()).deviations
    assert (found.cause, found.experts, found.factor) == ("scaled", [77], pytest.approx(1.001))


@pytest.mark.parametrize(
    ("layers", "experts", "counts", "result"),
    [
        ([2], [5], [3, 4], "caught"),
        ([1], [5], [3, 4], "MISPLACED"),
        ([1, 2], [5], [3, 4], "MISPLACED"),
        ([2], [6], [3, 4], "MISPLACED"),
        ([2], None, [3, 4], "MISPLACED"),
        ([2], [5], None, "MISPLACED"),
    ],
)
def test_a_catch_counts_only_where_the_fault_is(layers, experts, counts, result):
    change = Change("scale", "kind", harmless=False, layer=2, experts=(5,), token_counts=(3, 4))
    check = CheckResult("audit", "", findings=[Finding("", "scaled x2", layers, experts, counts)])
    assert Outcome(change, Verdict({}, Ran(), [check])).result == result


@given(st.integers(1, 32))
def test_the_sizes_are_those_that_servers_use(top_k):
    counts = token_counts(top_k, None)
    assert set(counts) >= {*range(1, 65), *range(8, 513, 8), 8191}
    assert any(count * top_k > 2**15 and count % 2 for count in counts)
    assert token_counts(top_k, 300)[-1] == 300 and token_counts(top_k, 9000, 9000)[-1] == 9000


def test_the_oracles_precision_is_its_own_and_the_kernels_comes_back():
    rows = torch.randn(8, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), full_precision():
            assert (rows @ rows.T).dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@st.composite
def routers(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    groups = draw(st.sampled_from([1, 4, 8]))
    router = Router(
        torch.randn(128, 32, generator=generator) / 4,
        top_k=draw(st.sampled_from([1, 2, 8])),
        scoring=draw(st.sampled_from(["softmax", "sigmoid"])),
        bias=draw(st.sampled_from([None, torch.randn(128, generator=generator) / 20])),
        groups=groups,
        top_groups=draw(st.integers(1, groups)),
        dtype=torch.bfloat16,
    )
    return router, torch.randn(200, 32, generator=generator)


@settings(max_examples=40)
@given(routers())
def test_a_near_tie_explains_rounded_logits_and_no_worse_expert(example):
    router, rows = example
    logits, error = router.logits(rows), router.logit_error(rows)
    exact, rounded = (router.route(each)[0] for each in (logits, logits.bfloat16()))
    assert router.could_choose(logits, error, rounded).all()
    is_clear = router.must_choose(logits, error, exact, exact)
    assert torch.equal(exact[is_clear].sort().values, rounded[is_clear].sort().values)

    precise = replace(router, dtype=torch.float32)
    next_best = replace(router, top_k=router.top_k + 1).route(logits)[0][:, -1:]
    wrong = torch.cat([exact[:, :-1], next_best], dim=1)
    assert precise.could_choose(logits, precise.logit_error(rows), wrong).float().mean() < 0.05


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([64, 512]), st.floats(0.1, 100))
def test_noise_of_any_size_or_tail_fails_no_median(seed, rows, spread):
    noise = spread * torch.empty(rows, 500).cauchy_(generator=torch.Generator().manual_seed(seed))
    assert not MedianTest(noise, floor=1.0).is_wrong.any()
    assert MedianTest(noise + 2 + 30 * spread, floor=1.0).is_wrong.all()
    assert MedianTest(noise + 1 / 0.6, floor=1.0).is_clear.float().mean() < 0.02
