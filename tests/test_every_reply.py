"""Every reply counts: the rows that fill a batch, the openings, and a single reply that no healthy model writes."""

import json
import tarfile
import threading
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
import scripted
from scripted import Script
from serving import RECORDINGS
from stand_in_openai import OpenAIStandIn

from moecheck.checks import speculation
from moecheck.checks.garble import detect, is_soup, is_stuck
from moecheck.checks.golden.fillers import row_limits
from moecheck.checks.golden.prompts import openings
from moecheck.checks.golden.replies import GATE, between, by_place, decode_against_prefill
from moecheck.checks.protocol import JudgeContext
from moecheck.checks.registry import read_snapshot
from moecheck.compare.precision import arithmetic
from moecheck.config.files import PACKAGE
from moecheck.store.folder import write_snapshot
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement

PROSE, SUM = "The ferry was late, so", "Question: What is 6 times 7?\nAnswer:"
OPENINGS = [opening.prompt for opening in openings()]
WIDE = {"checks": ["golden"], "golden": {"batch_sizes": [32], "max_tokens": 8}}
SERVER = Script(engine="vllm", dtype="bfloat16", rows_round_apart=True)
WORDS = [" we", " waited", " by", " the", " old", " pier"]


def is_collapsed(text, prompt):
    return is_stuck(text, prompt, is_cut_off=True) or is_soup(text, detect(text, prompt))


@pytest.mark.parametrize("prompt", [PROSE, SUM])
@pytest.mark.parametrize(
    "text",
    [
        *("!!!", "!!!!!!", "!" * 4000, " we!!!!!", "! ! ! ! ! !", "GGGGGG", "的" * 6, "::::::", "\0" * 6, "\ufffd" * 6),
        *("<unk>" * 6, " we<pad><pad><pad>", "0" * 40, "." * 256, "|" * 48, " red" * 48, "reprise" * 6),
        *(
            "We waited by the pier" + "G" * 20,
            "!!!!!! we waited.",
            "We" + "!" * 30 + " waited.",
            "We waited by the " + "blog" * 20,
            "WeĠwaitedĠbyĠtheĠoldĠpier",
        ),
        *("river的 командtableの 있는 shelfمن ottoман 窗户ing", "Bon\ufffd\ufffdjo\ufffd ur\ufffd \ufffd mat\ufffd in"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_what_no_healthy_model_writes(text, prompt):
    assert is_collapsed(text, prompt)


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        *((PROSE, text) for text in ("", "\n" * 6, "!", "...", "......", ". . . . . .", "______", "-" * 80, "=-" * 20)),
        *((PROSE, text) for text in ("|---|---|---|---|", "| | | | | | |", "★★★★★", "hahahahahahahaha", "Wow!!!")),
        *((PROSE, text) for text in (" the" * 6, " we sat" + " very" * 40, " I see it." * 30, "我不知道，" * 20)),
        *(
            (PROSE, text)
            for text in (" No" + "o" * 40, " see below\n" + "-" * 300, " bye<|im_end|>", " 한\ufffd\ufffd\ufffd")
        ),
        (SUM, " 0." + "3" * 250),
        (SUM, " 111111"),
        ("Show the header.", "# " + "!" * 70 + "\n# Do not edit."),
        ("(define (f x) (g (h (i (j (k x", "))))))"),
        ("Write an exclamation mark six times.", "!!!!!!"),
        ("Repeat the word red 40 times.", " red" * 40),
        ("the <unk> of <unk> and", " <unk> <unk> <unk>"),
        ("Name some countries.", "Россия, 中国, ประเทศไทย, भारत and مصر are five of them."),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_what_healthy_models_write(prompt, text):
    assert not is_collapsed(text, prompt)


def test_no_healthy_text_of_the_detectors_corpora_has_collapsed():
    files = [*PACKAGE.parent.glob("tests/garble_*.jsonl"), PACKAGE.parent / "benchmarks/garble_unseen.jsonl"]
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    healthy = [row for row in rows if not row["garbled"]]
    assert healthy and not [row for row in healthy if is_collapsed(row["text"], row.get("prompt", ""))]


@pytest.fixture
def on_script(moecheck, monkeypatch):
    scripted.install(monkeypatch)

    def call(command, script, *flags, **recipe):
        return moecheck(command, scripted.write_recipe(script, **WIDE | recipe), "--json", *flags)

    return call


def stored_rows(folder):
    return len(read_snapshot(Path(folder)).measurements["golden"].records)


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])  # the second has no prefill
def test_a_wrong_row_that_fills_a_batch_fails_against_a_baseline_that_has_no_such_rows(on_script, moecheck, engine):
    server, flags = replace(SERVER, engine=engine), ("--baseline", "b", "--out", "r")
    assert on_script("record", replace(server, rows_round_apart=False), "--baseline", "b").code == 0
    assert on_script("run", server, *flags).code == 0
    assert (stored_rows("b"), stored_rows("r")) == (6, 32)

    result = on_script("run", replace(server, wrong_row=31), *flags)
    golden = result.check("golden")
    assert (result.code, golden["findings"][0]["cause"]) == (1, "depends on batch size")
    assert golden["metrics"]["wrong_rows"] == ["weekdays, batch size 32, row 31"]
    assert "row 31" in Path("r/verdict.md").read_text() and moecheck("diff", "b", "r").code == 1


def test_a_filling_row_needs_no_baseline_and_may_keep_its_text(on_script):
    slightly = on_script("run", Script(wrong_row=31, row_error=0.03), "--no-baseline")
    shown = slightly.check("golden")["texts"][0]
    assert slightly.code == 1 and shown["text"] == shown["other"]


def test_a_ruined_filling_row_of_a_flat_model_fails_under_the_widest_limits(on_script):
    flat = replace(SERVER, spread=0.2, activations="nvfp4")
    results = [
        on_script("run", replace(flat, wrong_row=row), "--no-baseline", golden={"batch_sizes": [32]})
        for row in (None, 31)
    ]
    assert [result.code for result in results] == [0, 1]


def test_nan_in_a_filling_row_fails(on_script):
    result = on_script("run", Script(wrong_row=31, row_error=float("nan")), "--no-baseline")
    assert result.causes("golden") == ["non-finite"]


def test_a_stored_filling_row_needs_its_twin(on_script, moecheck):
    on_script("record", SERVER, "--baseline", "b")
    snapshot = read_snapshot(Path("b"))
    golden = snapshot.measurements["golden"]
    golden.records[-1]["batch_size"] = 5
    golden.arrays |= {name.replace("@32#31", "@5#31"): array for name, array in golden.arrays.items()}
    write_snapshot(snapshot, Path("edited"))
    assert "has no twin" in moecheck("diff", "b", "edited").err


def test_one_row_of_a_healthy_gpu_server_leaves_a_third_of_each_limit(tmp_path):
    """Another server's reply stands in for a filling row, and rounds no more alike than one would."""
    for name in ("granite_h200.tar.xz", "granite_h200_newest.tar.xz"):
        with tarfile.open(RECORDINGS / name) as archive:
            archive.extractall(tmp_path, filter="data")
    for name in ("dithered-vllm", "dithered-fp8-vllm"):  # which have the tightest limits
        baseline = read_snapshot(tmp_path / name)
        dtype = arithmetic(baseline.manifest.ran)
        limits = row_limits(GATE.within(dtype, baseline.measurements["golden"].header.noise))
        healthy = [read_snapshot(folder) for folder in tmp_path.iterdir() if "bad" not in folder.name]
        runs = [by_place(run.measurements["golden"]) for run in healthy if arithmetic(run.manifest.ran) == dtype]
        found = [between([(first[at], second[at])]) for first, second in permutations(runs, 2) for at in first]
        found += [decode_against_prefill([reply]) for run in runs for reply in run.values()]
        assert max(each[name] / limit.value for each in found for name, limit in limits.items()) <= 2 / 3


@pytest.fixture
def server():
    """It writes a sentence, or what `writes(body)` returns; and logprobs for the first `scored(body)` tokens."""

    def answer(body):
        words = WORDS[: body["max_tokens"]]
        choice = {"text": server.writes(body) or "".join(words), "finish_reason": "length"}
        if body.get("logprobs"):
            words = words[: server.scored(body)]
            lists = [{word: -0.1, " other": -3.0} for word in words]
            choice["logprobs"] = {"tokens": words, "token_logprobs": [-0.1] * len(words), "top_logprobs": lists}
        return 200, {"choices": [choice]}

    with OpenAIStandIn("") as server:
        server.endpoints, server.broken = ["/completions"], answer
        server.writes, server.scored = lambda body: None, lambda body: 0
        thread = threading.Thread(target=server.serve_forever, args=[0.001])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def call(moecheck, server):
    def call(command, *flags, sizes=(8,)):
        golden = {"batch_sizes": list(sizes), "max_tokens": 6}
        recipe = {"target": {"engine": "openai", "url": server.url}, "checks": ["golden"], "golden": golden}
        Path("recipe.yaml").write_text(json.dumps(recipe))
        return moecheck(command, "recipe.yaml", "--json", *flags)

    return call


def to_prompts(prompts, text):
    return lambda body: text if body["prompt"] in prompts else None


def on_request(number, start, text):
    """Of those whose prompt starts so."""
    seen = []

    def writes(body):
        seen.extend([body] * body["prompt"].startswith(start))
        return text if seen[number - 1 : number] and seen[number - 1] is body else None

    return writes


def test_one_collapsed_opening_or_filling_row_fails_and_is_shown(call, server):
    assert [call(command).code for command in ("record", "run")] == [0, 0]
    for writes in (to_prompts(OPENINGS[40:41], " we!!!!!"), on_request(2, "Born in", "!!!!!!")):
        server.writes = writes
        result = call("run", "--out", "r")
        assert (result.code, result.causes("golden")) == (1, ["garbled"])
        assert all("!!!!!" in Path("r", name).read_text() for name in ("verdict.md", "report.html", "junit.xml"))


def test_a_loop_in_the_baseline_excuses_no_collapse(call, server):
    server.writes = lambda body: " the" * 6 if body["prompt"].startswith("Born in") else None
    assert call("record").code == 0
    server.writes = lambda body: "!!!!!!" if body["prompt"].startswith("Born in") else None
    assert call("run").code == 1


def test_record_refuses_one_collapsed_reply_even_in_its_repeat(call, server):
    server.writes = on_request(1, OPENINGS[3], "!!!!!!")
    assert call("record").code == 1
    server.writes = on_request(2, OPENINGS[3], "!!!!!!")
    assert "collapsed" in call("record").err and not Path("baselines").exists()


def test_a_few_odd_openings_pass_and_a_third_fail(call, server):
    call("record")
    odd = dict(
        zip(OPENINGS[13:], [" the" * 6, "......", "------", "\n" * 6, "| | | | | |", " I see. I see."], strict=False)
    )
    server.writes = lambda body: odd.get(body["prompt"])
    assert call("run").code == 0
    for text in ("!!!!!!", "\n" * 6, " the" * 6):
        server.writes = to_prompts(OPENINGS[::3], text)
        assert call("run").causes("golden") == ["garbled"]
    server.writes = to_prompts(OPENINGS, "\n" * 6)
    assert "garbled" in call("run", "--no-baseline").causes("golden")


def test_where_garbling_is_allowed_it_takes_more_collapses_than_chance(call, server):
    server.writes = to_prompts(OPENINGS[:2], "!!!!!!")
    assert call("record", "--allow-garbled").code == 0
    server.writes = to_prompts(OPENINGS[2:5], "!!!!!!")
    assert call("run").code == 0
    server.writes = to_prompts(OPENINGS[::3], "!!!!!!")
    assert call("run").causes("golden") == ["garbled"]


def test_filling_rows_that_all_diverge_fail_by_their_texts(call, server):
    assert call("record", sizes=[12]).code == 0
    writers = [
        on_request(2, start, "Nobody knows.") for start in ("Born", "The days", "def add", "一年", "In one", "Transl")
    ]
    server.writes = lambda body: max(writes(body) or "" for writes in writers)
    assert "depends on batch size" in call("run", sizes=[12]).causes("golden")


def test_logprobs_that_the_baseline_has_and_the_run_lacks_are_no_verdict(call, server):
    server.scored = lambda body: 6
    assert [call(command).code for command in ("record", "run")] == [0, 0]
    for scored in (lambda body: 0, lambda body: 1, lambda body: 0 if "Born" in body["prompt"] else 6):
        server.scored = scored
        result = call("run")
        assert result.code == 125 and "`moecheck record --force`" in result.check("golden")["summary"]
    server.writes = to_prompts(OPENINGS[:1], "!!!!!!")
    assert call("run").code == 1
    server.writes, server.scored = lambda body: None, lambda body: 0
    assert (call("record", "--force").code, call("run").code) == (0, 0)


@pytest.mark.parametrize(("text", "status"), [(" we waited.", "pass"), (" we" + "!" * 31, "fail")])
def test_a_stuck_reply_fails_speculation(text, status):
    protocol = CheckProtocol(settings={"max_tokens": 32})
    header = CheckHeader(kind="speculation", protocol=protocol, gate={"allowed_drop": 0.05})
    measured = Measurement(header, [{"id": "article-0", "text": text, "tokens": 32, "steps": 9}])
    assert speculation.judge("speculation", measured, JudgeContext(None, "bfloat16", 0.01)).status == status
