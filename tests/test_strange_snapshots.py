"""A snapshot that was damaged or made up is named as such. It never passes, and never reaches outside its folder."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_bad_input import refused

from moecheck.checks.registry import read_snapshot
from moecheck.errors import UsageError
from moecheck.store.encoding import checksum, encode_manifest
from moecheck.store.folder import write_baseline, write_snapshot

VERSION_1 = Path(__file__).with_name("snapshot_v1")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def edit_manifest(folder, change, encode=encode_manifest):
    fields = json.loads((folder / "manifest.json").read_bytes())
    change(fields)
    (folder / "manifest.json").write_bytes(encode(fields))


def by_hand(fields):
    return json.dumps(fields, indent=4, sort_keys=True).encode()


def test_version_1_opens_and_is_judged(moecheck):
    checks = moecheck("diff", VERSION_1, VERSION_1, "--json").json["checks"]
    assert [(check["name"], check["status"]) for check in checks] == [
        (name, "pass") for name in ("audit", "replay", "golden", "gsm8k")
    ]


def test_version_1_is_judged_on_every_metric(moecheck, tmp_path):
    for name, flexible in (("old", 1.0), ("new", 0.0)):
        snapshot = read_snapshot(VERSION_1)
        task = snapshot.measurements["gsm8k"]
        task.records[0]["scores"]["exact_match,flexible-extract"] = flexible
        task.records = [task.records[0] | {"id": str(n)} for n in range(30)]
        task.header.protocol.items, task.header.about["in_order"] = dict.fromkeys(map(str, range(30)), ""), 30
        write_snapshot(snapshot, tmp_path / name)
    assert moecheck("diff", "old", "new", "--json").causes("gsm8k") == ["score fell"]
    assert moecheck("diff", "new", "old").code == 0


def test_two_checks_never_share_a_file(moecheck, copy):
    snapshot = read_snapshot(copy)
    snapshot.measurements |= dict.fromkeys(("a.b", "a_b"), snapshot.measurements["gsm8k"])
    with pytest.raises(UsageError, match="share a file"):
        write_snapshot(snapshot, copy)
    edit_manifest(copy, lambda m: m["checks"].update(dict.fromkeys(("a.b", "a_b"), m["checks"]["gsm8k"])))
    refused(moecheck("diff", copy, copy, "--json"), "one file")


def test_a_manifest_that_was_laid_out_anew_or_has_later_fields_opens(copy):
    edit_manifest(copy, lambda fields: fields.update(added_later=[1, 2]))
    edit_manifest(copy, lambda _: None, by_hand)
    assert read_snapshot(copy).manifest.checks == read_snapshot(VERSION_1).manifest.checks


def test_what_ran_keeps_its_keys_and_those_of_a_later_release(moecheck, copy, tmp_path):
    later = {"added_later": [1], "mismatches": [{"message": "Another.", "cause": "new", "added_later": None}]}
    edit_manifest(copy, lambda fields: fields["ran"].update(later))
    write_snapshot(read_snapshot(copy), tmp_path / "again")
    stored = json.loads((VERSION_1 / "manifest.json").read_bytes())["ran"]
    assert moecheck("diff", VERSION_1, "again", "--json").json["target"]["ran"] == stored | later


@pytest.mark.parametrize("wrong", [{"model": 7}, {"experts": "8"}, {"unverified": "dtype"}, {"mismatches": [{}]}])
def test_wrong_types_in_what_ran(moecheck, copy, wrong):
    edit_manifest(copy, lambda fields: fields["ran"].update(wrong))
    refused(moecheck("diff", VERSION_1, copy, "--json"), "damaged", f"'ran.{next(iter(wrong))}")


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["checks"]["replay"]["noise"].update(mean_kl=0.5),
        lambda fields: fields["checks"]["gsm8k"]["gate"].update(allowed_drop=1.0),
        lambda fields: fields["checks"].pop("golden"),
        lambda fields: fields["ran"].update(dtype="bfloat16"),
        lambda fields: fields.pop("checksum"),
        lambda fields: fields.update(format_version="1"),
    ],
)
def test_an_edited_manifest(moecheck, copy, change):
    edit_manifest(copy, change, by_hand)
    refused(moecheck("diff", copy, VERSION_1, "--json"), "manifest.json", "edited")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "damaged"),
        (b"[]", "damaged"),
        (b"\xff\x00\xfe", "damaged"),
        (b"[" * 10**5, "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\r\n", "git lfs pull"),
    ],
    ids=range(5),
)
def test_something_else_in_the_manifests_place(moecheck, copy, content, phrase):
    (copy / "manifest.json").write_bytes(content)
    refused(moecheck("diff", VERSION_1, copy, "--json"), phrase)


def lose_an_item(snapshot):
    del snapshot.measurements["gsm8k"].records[0]


def overflow(snapshot):
    arrays = snapshot.measurements["replay"].arrays
    arrays |= {name: np.full_like(array, 1e30) for name, array in arrays.items() if name.endswith("/top")}


def add_a_number_as_a_record(snapshot):
    snapshot.manifest.role = "run"  # whose records are written as they are
    snapshot.measurements["audit"].records.append(7)


def shorten(snapshot):
    arrays = snapshot.measurements["replay"].arrays
    arrays |= {name: array[:1] for name, array in arrays.items()}


@pytest.mark.parametrize(
    "change",
    [
        lose_an_item,
        overflow,
        shorten,
        lambda snapshot: snapshot.measurements["gsm8k"].records.append(snapshot.measurements["gsm8k"].records[0]),
        lambda snapshot: snapshot.measurements["gsm8k"].records[0].update(scores="all"),
        lambda snapshot: snapshot.measurements["gsm8k"].header.gate.update(allowed_drop=math.nan),
        lambda snapshot: snapshot.measurements["gsm8k"].header.gate.update(gated=[], directions={}),
        lambda snapshot: snapshot.measurements["gsm8k"].header.gate.update(gated=["exact_match,strict-match"]),
        lambda snapshot: snapshot.measurements["golden"].records.pop(),
        lambda snapshot: snapshot.measurements["golden"].arrays.popitem(),
        lambda snapshot: snapshot.measurements["replay"].records.clear(),
        lambda snapshot: snapshot.measurements["replay"].header.noise.update(mean_kl=math.inf),
        lambda snapshot: snapshot.measurements["replay"].header.noise.update(layers={}),
        lambda snapshot: snapshot.measurements["golden"].header.gate.clear(),
        lambda snapshot: setattr(snapshot.measurements["replay"].header, "kind", "audit"),
        add_a_number_as_a_record,
        lambda snapshot: snapshot.measurements["audit"].header.about.clear(),
        lambda snapshot: setattr(snapshot.manifest, "false_alarm_budget", 0.0),
    ],
)
def test_contents_that_do_not_fit_though_the_checksums_do(moecheck, copy, change):
    snapshot = read_snapshot(copy)
    change(snapshot)
    write_snapshot(snapshot, copy)
    refused(moecheck("diff", copy, VERSION_1, "--json"), "damaged")
    refused(moecheck("diff", VERSION_1, copy, "--json"), "damaged")


def test_a_pickle_in_the_place_of_arrays_is_not_run(moecheck, copy, tmp_path):
    pickle = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    (copy / "replay.safetensors").write_bytes(pickle)
    edit_manifest(copy, lambda m: m["files"].update({"replay.safetensors": checksum("replay.safetensors", pickle)}))
    refused(moecheck("diff", copy, copy, "--json"), "damaged")
    assert not (tmp_path / "ran").exists()


def test_a_pipe_in_a_files_place_is_not_waited_for(moecheck, copy):
    (copy / "golden.jsonl").unlink()
    os.mkfifo(copy / "golden.jsonl")
    refused(moecheck("diff", copy, copy, "--json"), "not a plain file")


@pytest.mark.parametrize("link", ["golden.jsonl", "old.txt", ".moecheck-next", ".moecheck-draft"])
def test_replacing_a_strangers_snapshot_touches_nothing_outside_it(copy, tmp_path, link):
    outside = shutil.copytree(VERSION_1, tmp_path / "outside")
    (copy / link).unlink(missing_ok=True)
    (copy / link).symlink_to(outside if link.startswith(".") else outside / "gsm8k.jsonl")
    names = ["../outside/audit.jsonl", str(outside / "replay.jsonl"), "old.txt"]
    edit_manifest(copy, lambda fields: fields["files"].update(dict.fromkeys(names, "")))
    if link != ".moecheck-next":
        with pytest.raises(UsageError, match="outside its folder"):
            read_snapshot(copy)
    write_baseline(read_snapshot(VERSION_1), copy, replace=True)
    assert not any(path.is_symlink() for path in copy.iterdir())
    assert {p.name: p.read_bytes() for p in outside.iterdir()} == {p.name: p.read_bytes() for p in VERSION_1.iterdir()}


def test_a_snapshot_of_links_opens_and_reading_writes_nothing(tmp_path):
    folder = tmp_path / "links"
    folder.mkdir()
    for path in VERSION_1.iterdir():
        (folder / path.name).symlink_to(path)
    os.utime(folder, ns=(0, 0))
    assert read_snapshot(folder).manifest == read_snapshot(VERSION_1).manifest
    assert folder.stat().st_mtime_ns == 0


def test_only_a_snapshots_own_files_are_replaced(copy, tmp_path):
    snapshot = read_snapshot(copy)
    for name in (".DS_Store", ".gitattributes"):
        (copy / name).write_text("mine")
    (copy / "manifest.json").write_bytes((copy / "manifest.json").read_bytes()[:99])
    del snapshot.measurements["replay"]
    write_baseline(snapshot, copy, replace=True)
    assert (copy / ".gitattributes").read_text() == "mine" and not list(copy.glob("replay.*"))

    (copy / "notes.md").touch()
    with pytest.raises(UsageError, match="holds notes.md"):
        write_baseline(snapshot, copy, replace=True)

    data = tmp_path / "data"
    data.mkdir()
    (data / "manifest.json").write_text('{"files": ["train.jsonl"]}')
    (data / "train.jsonl").touch()
    with pytest.raises(UsageError, match="not a snapshot"):
        write_baseline(snapshot, data, replace=True)
