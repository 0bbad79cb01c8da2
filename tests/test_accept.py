"""`moecheck accept`, on real runs of a tiny model."""

import shutil
from functools import cache
from pathlib import Path

import pytest

from moecheck.checks.registry import read_snapshot
from moecheck.cli import invoke

USUAL = Path("baselines/mixtral/recipe/float32-none")
FORCE = ["--force", "--reason", "the new rounding is meant"]


@pytest.fixture(scope="module")
def baseline(model, tmp_path_factory):
    @cache
    def folder(checks="replay"):
        path = tmp_path_factory.mktemp("baseline") / "snapshot"
        assert (
            invoke(["record", "--model", str(model()), "--only", checks, "--allow-garbled", "--baseline", str(path)])
            == 0
        )
        return path

    return folder


@pytest.fixture
def with_golden(run, baseline):
    shutil.copytree(baseline("replay,golden"), USUAL, dirs_exist_ok=True)
    return baseline("replay,golden")


@pytest.fixture
def run(moecheck, recipe, baseline):
    """Runs replay against a baseline of replay, which is in its usual place."""
    shutil.copytree(baseline(), USUAL)
    return lambda *flags: moecheck("run", recipe(checks=["replay"]), "--out", "run", *flags).code


@pytest.fixture
def scaled(tmp_path):
    def backend(factor):
        (tmp_path / "mine.py").write_text(f"from user_kernels import sound\nforward = lambda *a: sound(*a) * {factor}")
        return ["--backend", "mine.py:forward", "--keep-going"]

    return backend


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_passing_run_is_promoted_and_no_noise_is_lost(moecheck, run, baseline):
    assert run("--backend", "eager") == 0 and contents(USUAL) == contents(baseline())
    shown = moecheck("accept", "run", "--dry-run")
    assert shown.code == 0 and "noise is kept" in shown.out and contents(USUAL) == contents(baseline())
    assert moecheck("accept", "run", "--json").json["accepted"] is True

    old, new, accepted = map(read_snapshot, (baseline(), USUAL, Path("run")))
    assert (new.manifest.role, new.manifest.ran.backend) == ("baseline", "eager")
    assert new.measurements["replay"].header.noise == old.measurements["replay"].header.noise != {}
    assert contents(USUAL)["replay.safetensors"] == contents("run")["replay.safetensors"]
    assert new.manifest.accepted[0]["run"]["created"] == accepted.manifest.created


def test_a_run_that_lacks_a_check_of_the_baselines_needs_force_and_that_check_is_kept(moecheck, run, with_golden):
    assert run() == 0
    for how in ([], ["--as-noise"]):
        refused = moecheck("accept", "run", *how)
        assert refused.code == 2 and "it lacks the baseline's golden" in refused.err
    assert contents(USUAL) == contents(with_golden)
    assert moecheck("accept", "run", *FORCE).code == 0
    assert contents(USUAL)["golden.jsonl"] == contents(with_golden)["golden.jsonl"]


def test_a_failed_run_needs_force_and_a_reason_and_the_first_baseline_stays(moecheck, run, scaled, baseline):
    for factor in (1.1, 1.2):
        before = contents(USUAL)
        assert run(*scaled(factor)) == 1
        refused = moecheck("accept", "run")
        assert refused.code == 2 and "it fails replay" in refused.err and "What changes" in refused.out
        assert moecheck("accept", "run", "--force").code == 2 and contents(USUAL) == before
        assert (moecheck("accept", "run", *FORCE).code, run(*scaled(factor))) == (0, 0)
    assert [entry["reason"] for entry in read_snapshot(USUAL).manifest.accepted] == [FORCE[-1]] * 2
    assert contents(f"{USUAL}.first") == contents(baseline())


def test_a_fault_injected_run_needs_force_even_if_it_passes(moecheck, run):
    assert run("--inject", "scale:factor=1.0000001") == 0
    assert "a fault was injected" in moecheck("accept", "run").err


def test_an_unfinished_check_never_replaces_a_finished_one(moecheck, run, with_golden):
    assert run("--only", "replay,golden", "--inject", "scale:factor=1.5,tokens=6") == 1
    assert "did not finish golden" in moecheck("accept", "run").err
    assert moecheck("accept", "run", *FORCE, "--json").json["changes"]["golden"].startswith("kept")
    assert contents(USUAL)["golden.jsonl"] == contents(with_golden)["golden.jsonl"]


def test_no_reason_lets_in_nan_or_another_precision(moecheck, run):
    run("--inject", "nan-expert", "--keep-going")
    assert "NaN" in moecheck("accept", "run", *FORCE).err
    run("--quant", "int8", "--baseline", USUAL, "--only", "replay,audit")
    assert "of that precision" in moecheck("accept", "run", "--baseline", USUAL, *FORCE).err
    assert moecheck("accept", "run", "--json").json["baseline"].endswith("float32-int8")


@pytest.mark.slow
def test_one_backend_can_have_a_baseline_of_its_own(moecheck, run, scaled, baseline):
    run(*scaled(1.1))
    assert moecheck("accept", "run", "--backend-only", *FORCE).code == 0
    assert (run(*scaled(1.1)), run("--backend", "eager"), run(*scaled(1))) == (0, 0, 1)
    assert contents(USUAL) == contents(baseline())


def test_a_run_replaces_the_baseline_that_judged_it(moecheck, run, baseline, tmp_path_factory):
    elsewhere = shutil.copytree(baseline(), tmp_path_factory.mktemp("elsewhere") / "mine")
    run("--baseline", elsewhere)
    assert moecheck("accept", "run").code == 0
    assert read_snapshot(elsewhere).manifest.accepted and contents(USUAL) == contents(baseline())
    shutil.rmtree(elsewhere)
    assert "Name one with --baseline" in moecheck("accept", "run").err


@pytest.mark.slow
def test_as_noise_widens_the_limits_and_keeps_the_measurements(moecheck, run, scaled, with_golden):
    both = ["--only", "replay,golden"]
    assert run(*scaled(1.001), *both) == 1
    assert "noise widens" in moecheck("accept", "--as-noise", "run").out
    assert contents(USUAL)["replay.safetensors"] == contents(with_golden)["replay.safetensors"]
    assert run("--backend", "eager", *both) == 0 and moecheck("accept", "--as-noise", "run").code == 0
    assert (run(*scaled(1.001), *both), run(*scaled(1.5), *both)) == (0, 1)
    refused = moecheck("accept", "--as-noise", "run")
    assert refused.code == 2 and "too far to be noise" in refused.err


@pytest.mark.slow
def test_a_run_with_a_limit_does_not_shrink_a_task(moecheck, recipe):
    task = {"data": "builtin", "limit": 4, "shots": 0, "max_tokens": 3}
    path = recipe(checks=["replay", "gsm8k"], tasks={"gsm8k": task})
    assert (moecheck("record", path).code, moecheck("run", path, "--limit", 2, "--out", "run").code) == (0, 0)
    assert moecheck("accept", "run", "--json").json["changes"]["gsm8k"] == "2 items replaced, 2 others kept"
    assert len(read_snapshot(USUAL).measurements["gsm8k"].records) == 4
