"""moecheck compare, its statistics, and replay on the user's own text."""

import json

import checkpoints
import numpy as np
import pytest
from markdown_it import MarkdownIt

from moecheck.cli import invoke
from moecheck.compare.ranking import Samples, block_means, rank


@pytest.fixture(scope="module")
def editions(model, tmp_path_factory):
    """Two quantized checkpoints, and the runs of one comparison."""
    folder = tmp_path_factory.mktemp("editions")
    checkpoints.quantize(model("qwen3_moe"), folder / "fine", "W8A8")
    checkpoints.quantize(model("qwen3_moe"), folder / "coarse", "NVFP4A16")
    arguments = [model("qwen3_moe"), folder / "coarse", folder / "fine", "--limit", 3, "--out", folder / "runs"]
    assert invoke(["compare", *map(str, arguments)]) == 0
    return folder


def runs(editions, *names):
    return [editions / "runs" / name for name in names or ("qwen3_moe", "coarse", "fine")]


def test_it_says_how_much_worse_and_which_is_better(moecheck, editions):
    document = moecheck("compare", *runs(editions), "--json").json
    measures = {measure["name"]: measure for measure in document["measures"]}
    coarse, fine = measures["top-20 KL"]["candidates"]
    assert fine["interval"][0] < fine["value"] < fine["interval"][1] < coarse["interval"][0]
    (contest,) = measures["top-20 KL"]["contests"]
    assert (contest["better"], contest["is_significant"]) == (1, True)
    assert not measures["gsm8k strict-match"]["contests"][0]["is_significant"]
    assert [side["worst_by"] for side in document["candidates"]] == ["weights", "weights"]
    assert document["candidates"][1]["ran"]["activations"] == "int8"

    gated = moecheck("diff", *runs(editions, "qwen3_moe", "coarse"), "--json").check("replay")["metrics"]
    figures = [measures[name]["candidates"][0]["value"] for name in ("top-20 KL", "same top token", "perplexity ratio")]
    assert figures == pytest.approx(
        [gated[key] for key in ("mean_kl", "top_token_agreement", "perplexity_ratio")], rel=1e-4
    )


def test_one_table_on_a_terminal_and_in_markdown_where_names_stay_text(moecheck, editions, tmp_path):
    odd = tmp_path / "a|<b>[x](y)"
    odd.symlink_to(runs(editions, "fine")[0])
    assert "worst experts" in moecheck("compare", *runs(editions)).out
    page = MarkdownIt("gfm-like", {"linkify": False}).render(
        moecheck("compare", *runs(editions), odd, "--markdown").out
    )
    assert page.count("<table>") == 1 and page.count("<th>") == 6 and "a|&lt;b&gt;[x](y)" in page


def test_a_run_without_a_checkpoint_is_ranked_by_its_outputs(moecheck, editions, model):
    flags = ["--only", "replay", "--no-baseline", "--inject", "dead-expert:layer=2,expert=3", "--out", "broken"]
    moecheck("run", "--model", model("qwen3_moe"), *flags)
    result = moecheck("compare", *runs(editions, "qwen3_moe"), "broken", "--json")
    (side,) = result.json["candidates"]
    assert (side["worst_by"], side["worst_experts"][0]["layer"], side["worst_experts"][0]["expert"]) == (
        "outputs",
        2,
        3,
    )
    assert "Left out, since not every side has finished it: gsm8k." in result.json["notes"]


def test_a_damaged_candidate_fails(moecheck, editions, model, tmp_path):
    with checkpoints.edited(editions / "fine", tmp_path / "damaged") as tensors:
        tensors["model.layers.1.mlp.experts.2.up_proj.weight_scale"] *= 1.3
    result = moecheck("compare", model("qwen3_moe"), "damaged", "--only", "replay")
    assert result.code == 1 and "FAIL damaged: Layer 1, expert 2" in result.out and "top-20 KL" in result.out


def test_what_cannot_be_compared_is_refused(moecheck, editions, baseline, tmp_path):
    (original,) = runs(editions, "qwen3_moe")
    for sides, words in (([original], "twice"), ([tmp_path], "no model"), ([baseline()], "of another model")):
        result = moecheck("compare", original, *sides)
        assert result.code == 2 and words in result.err and "measuring" not in result.err


def test_intervals_hold_and_equal_candidates_seldom_differ_though_neighbouring_tokens_are_alike():
    random, covered, alarms = np.random.default_rng(0), 0, 0
    for _ in range(400):
        texts = [[np.repeat(random.normal(1, 0.2, 25), 8) for _ in range(6)] for _ in range(3)]
        blocks = [block_means(side) for side in texts]
        (measure,) = rank([Samples("KL", False, [means for means, _ in blocks], weights=blocks[0][1])])
        low, high = measure.candidates[0].interval
        covered += low < 1 < high
        alarms += any(contest.is_significant for contest in measure.contests)
    assert 0.91 < covered / 400 < 0.98 and alarms / 400 < 0.07


@pytest.mark.parametrize("name", ["own.txt", "own.jsonl"])
def test_replay_on_the_users_own_text(moecheck, recipe, tmp_path, name):
    text = "Fjords, quartz and jam. " * 200
    (tmp_path / name).write_text(text if name == "own.txt" else json.dumps({"text": text}) + "\n")
    path = recipe(checks=["replay"], replay={"probes": "none", "text_file": name, "max_text_tokens": 1500})
    assert moecheck("record", path, "--json").check("replay")["metrics"]["tokens"] == 1500 - 1
    assert moecheck("run", path).code == 0
    assert moecheck("run", path, "--inject", "double-allreduce").code == 1

    (tmp_path / name).write_text(" " if name == "own.txt" else '{"text": ""}')
    result = moecheck("run", path)
    assert result.code == 2 and "holds no text" in result.err
