import json
import shutil
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moecheck.checks.registry import read_snapshot
from moecheck.config.files import SHIPPED
from moecheck.store.folder import write_snapshot
from moecheck.store.snapshot import CheckHeader, Manifest, Measurement, Snapshot

BASELINES = sorted(path.parent for path in SHIPPED.glob("baselines/**/manifest.json"))


@given(
    texts=st.lists(st.text() | st.sampled_from(["\u2028", "\r\n", "\x85", "\x00", "a\ud800"])),
    name=st.text(min_size=1, max_size=30),
)
def test_any_text_and_any_checks_name_come_back(tmp_path_factory, texts, name):
    folder = tmp_path_factory.mktemp("round") / "trip"
    arrays = {"a/b": np.arange(6, dtype=np.float32).reshape(2, 3).T}
    records = [{"reply": text} for text in texts]
    write_snapshot(Snapshot(Manifest(), {name: Measurement(CheckHeader(kind="task"), records, arrays)}), folder)
    stored = read_snapshot(folder).measurements[name]
    assert stored.records == records
    assert (stored.arrays["a/b"] == arrays["a/b"]).all()
    assert [path.name for path in folder.parent.iterdir()] == ["trip"]


def test_a_checkout_with_crlf_still_opens(moecheck, baseline, tmp_path):
    for path in shutil.copytree(baseline(), tmp_path / "copy").glob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert moecheck("diff", "copy", baseline()).code == 0


def test_a_snapshot_holds_no_absolute_path_and_no_data_set_text(moecheck, recipe, kernel, tmp_path):
    (tmp_path / "news.jsonl").write_text(
        json.dumps({"article": "A private article.", "highlights": "A private summary."})
    )
    path = recipe(tasks={"rouge": {"data": str(tmp_path / "news.jsonl"), "max_tokens": 3}})
    assert (
        moecheck(
            "run", path, "--backend", kernel("expert_5_dead"), "--no-baseline", "--keep-going", "--out", "out"
        ).code
        == 1
    )
    stored = b"".join(file.read_bytes() for file in (tmp_path / "out").iterdir())
    for private in (str(tmp_path.parent), kernel("expert_5_dead"), "A private"):
        assert private.encode() not in stored


def test_granites_four_baselines_ship():
    assert [folder.name for folder in BASELINES] == ["float32-fp8", "float32-int8", "float32-none", "float32-nvfp4"]


@pytest.mark.parametrize("folder", BASELINES, ids=lambda folder: folder.name)
def test_a_shipped_baseline_is_small_and_whole(moecheck, folder):
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1_000_000
    statuses = {check["name"]: check["status"] for check in moecheck("diff", folder, folder, "--json").json["checks"]}
    assert statuses == dict.fromkeys(["audit", "replay", "golden", "gsm8k", "rouge"], "pass")


@pytest.mark.parametrize(("baseline", "run"), list(permutations(BASELINES, 2)), ids=lambda folder: folder.name)
def test_granites_formats_pass_for_each_other_with_room_to_spare(moecheck, baseline, run):
    result = moecheck("diff", baseline, run, "--json")
    replay, golden = (result.check(name) for name in ("replay", "golden"))
    assert (replay["status"], golden["status"]) == ("pass", "pass")
    assert all(replay["metrics"][name] < limit["value"] / 2 for name, limit in replay["metrics"]["limits"].items())
