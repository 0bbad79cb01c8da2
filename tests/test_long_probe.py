"""replay's long probe and a user's whole texts, and baselines from before either."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import tiny
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeRotaryEmbedding

from moecheck.checks.audit import AuditPlan
from moecheck.checks.protocol import LONG_PROBE, TEXT_WINDOW, follow_baseline
from moecheck.checks.registry import read_snapshot
from moecheck.checks.replay import AFTER_LOAD, ReplayPlan, long_probe, measuring
from moecheck.config.loading import parse_recipe
from moecheck.store.folder import write_snapshot
from moecheck.store.ran import Ran
from moecheck.store.snapshot import Manifest, Measurement, Snapshot, digest

LONG_TEXT = long_probe.text()[-6000:]


class Server:
    """Enough of one to make a plan for."""

    start = logs = dry_run = print

    def __init__(self, local, name="vllm", context_length=8191):
        self.tokenizer, self.context_length, self._name = local.tokenizer, context_length, name

    def scoring_unsupported_reason(self):
        return None

    def ran(self):
        return Ran(engine=self._name)


def settings(**replay):
    return parse_recipe({"replay": replay})


@contextmanager
def as_in_release_2():
    with (
        mock.patch.object(long_probe, "is_due", return_value=False),
        mock.patch.object(measuring, "widest_window", measuring.short_window),
    ):
        yield


@contextmanager
def rope_that_wraps():
    forward = Qwen3MoeRotaryEmbedding.forward

    def wrapping(self, x, position_ids):
        return forward(self, x, position_ids % 4096)

    with mock.patch.object(Qwen3MoeRotaryEmbedding, "forward", wrapping):
        yield


@pytest.fixture
def replay(moecheck, recipe, model):
    def call(command, *flags, context=8192, **fields):
        folder = model("qwen3_moe", max_position_embeddings=context, num_hidden_layers=2)
        path = recipe(target={"model": str(folder)}, checks=["replay"], replay=fields)
        return moecheck(command, path, "--json", *flags)

    return call


@pytest.fixture
def old_baseline(replay):
    def record(*flags, folder="old", **fields):
        with as_in_release_2():
            assert replay("record", "--baseline", folder, *flags, **fields).code == 0
        snapshot = read_snapshot(Path(folder))
        del snapshot.measurements["replay"].header.about[TEXT_WINDOW]
        write_snapshot(snapshot, Path(folder))
        return folder

    return record


def ids(folder):
    return list(read_snapshot(Path(folder)).measurements["replay"].header.protocol.items)


def notes(result):
    return " ".join(result.check("replay")["notes"])


def test_the_long_probes_text_is_fixed_and_never_repeats():
    text = long_probe.text()
    assert digest(text) == "3282f104f812eb52", "Every baseline with the long probe holds a hash of it."
    tokens = tiny.tokenizer().encode(text)
    stretches = [tuple(tokens[start : start + 32]) for start in range(len(tokens) - 32)]
    assert len(set(stretches)) == len(stretches)
    assert len(text) > 6 * long_probe.LENGTH  # characters: enough for any tokenizer


@pytest.mark.parametrize(
    ("name", "context_length", "probes", "has_it"),
    [
        ("vllm", 4601, "quick", True),
        ("vllm", 4600, "full", False),
        ("vllm", 8191, "none", False),
        ("llamacpp", 8191, "quick", False),
        ("llamacpp", 8191, "full", True),
    ],
)
def test_where_a_new_baseline_has_the_long_probe(engine, name, context_length, probes, has_it):
    plan = ReplayPlan(settings(probes=probes, texts=["Some text."]), Server(engine(), name, context_length))
    assert (LONG_PROBE in plan.header.protocol.items) == has_it


@pytest.mark.parametrize(("recorded_on", "run_on"), [("vllm", "llamacpp"), ("llamacpp", "vllm")])
def test_a_run_and_its_repeat_after_load_follow_the_baseline(engine, recorded_on, run_on):
    local, recipe = engine(), settings()
    stored = ReplayPlan(recipe, Server(local, recorded_on)).header
    server = Server(local, run_on)
    plans = {"replay": ReplayPlan(recipe, server), AFTER_LOAD: ReplayPlan(recipe, server, after_load=True)}
    assert plans["replay"].header.protocol != stored.protocol
    follow_baseline(plans, Snapshot(Manifest(), {"replay": Measurement(stored)}))
    assert [plan.header.protocol for plan in plans.values()] == [stored.protocol] * 2


def test_a_rope_that_wraps_at_4096_fails_through_the_long_probe(replay):
    assert replay("record", "--baseline", "new", probes="full").code == 0
    stored = read_snapshot(Path("new")).measurements["replay"]
    assert len(stored.arrays[f"{LONG_PROBE}/chosen"]) == len(stored.records[-1]["tokens"]) - 1 == 256

    healthy = replay("run", "--baseline", "new", probes="full")
    assert healthy.code == 0 and "compared positions 4,344 to 4,599" in notes(healthy)
    with rope_that_wraps():
        faulty = replay("run", "--baseline", "new", probes="full")
    check = faulty.check("replay")
    assert faulty.code == 1 and "Only the long probe is off, at positions 4,344" in json.dumps(check["findings"])
    worst = check["metrics"]["worst_tokens"][0]
    assert worst["probe"] == LONG_PROBE and worst["position"] >= 4344
    tokens = tiny.tokenizer().encode(long_probe.text())[-long_probe.LENGTH :]
    assert tiny.tokenizer().decode(tokens[: worst["position"] + 1]).endswith(worst["context"])


def test_a_context_too_short_for_the_baselines_long_probe_is_no_pass(replay, moecheck):
    assert replay("record", "--baseline", "new", probes="full").code == 0
    short = replay("run", "--baseline", "new", "--out", "short", context=4096, probes="full")
    assert short.code == 125 and "does not fit in this run's context of 4,096" in short.check("replay")["summary"]
    assert moecheck("diff", "new", "short").code == 125
    refused = moecheck("accept", "short", "--baseline", "new")
    assert refused.code == 2 and "lacks the baseline's long probe" in refused.err
    faulty = replay("run", "--baseline", "new", "--inject", "dead-expert", context=4096, probes="full")
    assert faulty.code == 1


def test_an_old_baseline_judges_the_probes_that_it_has(replay, moecheck, old_baseline):
    old = old_baseline(probes="full")
    followed = replay("run", "--baseline", old, "--out", "followed", probes="full")
    assert followed.code == 0 and ids("followed") == ids(old) and "long probe" not in notes(followed)

    replay("run", "--no-baseline", "--out", "alone", probes="full")
    assert ids("alone") == [*ids(old), LONG_PROBE]
    diffed = moecheck("diff", old, "alone", "--json")
    assert diffed.code == 0 and "was not compared: the baseline lacks it" in notes(diffed)
    assert diffed.check("replay")["metrics"]["tokens"] == followed.check("replay")["metrics"]["tokens"]
    assert "this run lacks it" in notes(moecheck("diff", "alone", "followed", "--json"))

    refused = moecheck("accept", "alone", "--baseline", old)
    assert refused.code == 2 and "nothing has judged that" in refused.err
    assert moecheck("accept", "alone", "--baseline", old, "--as-noise").code == 0


def test_a_reference_without_the_long_probe_judges_the_others(replay, old_baseline):
    reference = old_baseline(probes="full")
    assert replay("run", "--no-baseline", "--out", "fp8", "--quant", "fp8", probes="full").code in (0, 2)
    result = replay("run", "--baseline", "fp8", "--reference", reference, "--quant", "fp8", probes="full")
    assert result.code == 0 and "was not compared: the reference lacks it" in notes(result)


def test_a_text_is_whole_unless_the_baseline_has_windows(replay, moecheck, old_baseline):
    own = {"probes": "none", "texts": [LONG_TEXT]}
    old = old_baseline(**own)
    assert replay("record", "--baseline", "new", **own).code == 0
    assert (ids(old), ids("new")) == (["text-1.1", "text-1.2"], ["text-1.1"])
    for baseline in (old, "new"):
        assert replay("run", "--baseline", baseline, "--out", f"like-{baseline}", **own).code == 0
        assert ids(f"like-{baseline}") == ids(baseline)
    assert moecheck("accept", "like-old", "--baseline", old).code == 0
    assert replay("run", "--baseline", old, **own).code == 0

    refused = moecheck("diff", old, "like-new")
    assert refused.code == 2 and "cut at 1,023 tokens, and are now cut at 8,190" in refused.err


def test_a_text_longer_than_the_context_is_cut_as_in_the_baseline(replay):
    own = {"probes": "none", "texts": [LONG_TEXT]}
    assert replay("record", "--baseline", "new", context=600, **own).code == 0
    assert len(ids("new")) == 3
    assert replay("run", "--baseline", "new", **own).code == 0
    assert replay("run", "--baseline", "new", context=500, **own).code == 2


def test_the_audits_real_rows_stay_short(engine):
    local = engine()
    with mock.patch.object(type(local), "audited_layers", side_effect=KeyError) as opened, pytest.raises(KeyError):
        plan = AuditPlan(settings(texts=[LONG_TEXT]), local)
        next(plan.measure(Measurement(plan.header)))
    lengths = [len(request.tokens) for batch in opened.call_args.args[0].batches for request in batch]
    assert max(lengths) == 1023
