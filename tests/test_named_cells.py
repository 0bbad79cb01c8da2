"""matrix.cells, and the command that runs a cell alone."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from serving import STAND_IN, journal, target

from moecheck.config.loading import load_recipe, parse_recipe
from moecheck.errors import UsageError
from moecheck.nightly.cells import plan_cells
from moecheck.store.history import read_history

RECIPE = """
target:
  model: org/moe
  engine: vllm
  server: {args: [--shared], env: {SHARED: 1, SWITCH: 0}}
matrix:
  engine: [transformers, vllm]
  overrides:
    - where: {engine: transformers}
      target: {server: {}}
    - where: {tp: 2}
      target: {server: {command: [other], env: {HF_TOKEN: hunter22}}}
  include: [{engine: vllm, tp: 2}]
  cells:
    0.30:
    plugin: {quant: fp8, timeout: 60, server: {command: [new, serve], args: [--own], env: {SWITCH: 1}}}
"""


@pytest.fixture
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(RECIPE)
    return lambda **flags: plan_cells(load_recipe("r.yaml"), flags, ["run", "r.yaml"])


def test_a_named_cell_adds_to_the_target(cells):
    *_, stock, plugin = cells()
    assert (stock.name, plugin.name) == ("0.30 org/moe vllm default none", "plugin org/moe vllm default fp8")
    assert stock.recipe.target.server == load_recipe("r.yaml").target.server
    server = plugin.recipe.target.server
    assert (server.command, server.args) == (["new", "serve"], ["--shared", "--own"])
    assert (server.env, plugin.allowance.timeout) == ({"SHARED": "1", "SWITCH": "1"}, 60)


@pytest.mark.parametrize("flags", [{}, {"dtype": "bf16", "server_args": ["--extra 1"], "server_env": ["SWITCH=2"]}])
def test_a_cells_command_starts_the_same_server(moecheck, cells, flags):
    served = [cell for cell in cells(**flags) if cell.axes["engine"] == "vllm"]
    assert len(served) == 4
    for cell in served:
        whole = {"target": cell.recipe.target.model_dump(exclude_defaults=True)}
        Path("whole.yaml").write_text(yaml.safe_dump(whole))
        alone, expected = moecheck(*cell.command, "--dry-run"), moecheck("run", "whole.yaml", "--dry-run")
        assert alone.code == 0 and "hunter22" not in " ".join(cell.command)
        assert re.sub(r"--port \d+", "", alone.out) == re.sub(r"--port \d+", "", expected.out)


def test_a_servers_flags_go_to_the_cells_that_start_one(cells):
    for cell in cells(server_args=["--extra"]):
        is_served = cell.axes["engine"] == "vllm"
        assert ("--extra" in cell.recipe.target.server.args) == ("--extra" in cell.command) == is_served
    with pytest.raises(UsageError, match="no cell starts one"):
        cells(engine="transformers", server_env=["A=1"])


def test_a_flag_overrides_the_cell_that_is_picked(moecheck, cells):
    picked = moecheck("run", "r.yaml", "--cell", "org/moe vllm default none tp2", "--quant", "fp8", "--dry-run")
    assert " other org/moe" in picked.out and "--quantization fp8" in picked.out
    assert "Did you mean 'plugin'" in moecheck("run", "r.yaml", "--cell", "plugn").err
    assert "this recipe has none" in moecheck("audit", "--cell", "plugin").err


def test_a_cells_paths_start_from_the_recipe(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "r.yaml").write_text("matrix: {cells: {env: {model: weights}}}")
    (cell,) = plan_cells(load_recipe(str(tmp_path / "r.yaml")), {}, [])
    assert cell.recipe.target.model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("named", "phrase"),
    [
        *(({name: {}}, "folder's name") for name in ("../up", "a b", "-x", "<b>", "a\n", "", "x" * 41)),
        ({"new": {}, "New": {}}, "only in case"),
        ({"new": {"trust_remote_code": True}}, "--trust-remote-code"),
        ({"new": {"sever": {}}}, "Did you mean 'server'"),
    ],
)
def test_a_wrong_cell_is_refused(named, phrase):
    with pytest.raises(UsageError, match=phrase):
        parse_recipe({"matrix": {"cells": named}})


def test_a_night_compares_a_switch_against_one_baseline(moecheck, recipe, model):
    plugin = {"server": {"command": [sys.executable, "-u", str(STAND_IN), "vllm"], "env": {"ROUTED_SCALE": "2"}}}
    matrix = {"cells": {"stock": None, "with-plugin": plugin}}
    path = recipe(target=target("vllm", model()), checks=["replay"], matrix=matrix)
    night = moecheck("nightly", path.name, "--history", "h", "--record-missing", "--server-arg", "--max-num-seqs 4")
    stock, broken = read_history(Path("h"))
    assert (night.code, len(journal("pids"))) == (1, 3)
    assert [(each.name, each.status) for each in (stock, broken)] == [("stock", "pass"), ("with-plugin", "fail")]
    assert moecheck(*shlex.split(broken.command)[1:], "--out", "r").code == 1
    assert "'max_num_seqs': 4" in Path("r/server.log").read_text()
    assert moecheck("report", "h", "--out", "r.md", "--out", "r.html").code == 0
    rows = re.findall(r"<tr><th>(\S+) · default</th>\s*<td><a class=\"(\w+)", Path("r.html").read_text())
    assert rows == [("stock", "pass"), ("with-plugin", "fail")] and broken.command in Path("r.md").read_text()
