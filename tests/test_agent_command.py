"""`moecheck agent`: the folder for a server that is not up yet, and the test of an agent that is."""

from dataclasses import replace
from importlib.metadata import distributions
from itertools import count
from pathlib import Path

import pytest
import torch
from threaded_ranks import Layer

from moecheck.agent_client import conformance
from moecheck.agents.session import Session
from moecheck.engines.server.process import free_port

RULES = 8


@pytest.mark.parametrize(("engine", "group"), [("vllm", "vllm.general_plugins"), ("sglang", "sglang.srt.plugins")])
def test_the_folder_is_a_private_plugin_that_can_be_written_again(moecheck, engine, group):
    results, folder = [moecheck("agent", "--engine", engine, "--out", "a node") for _ in range(2)], Path("a node")
    assert [result.code for result in results] == [0, 0] and f"PYTHONPATH='{folder.absolute()}'" in results[0].out
    ((entry,),) = (each.entry_points for each in distributions(path=[str(folder)]))
    assert (entry.group, entry.attr) == (group, "load") and folder.stat().st_mode & 0o777 == 0o700
    assert (folder / f"{entry.module.replace('.', '/')}.py").is_file()


def test_the_folder_for_a_url_is_written_before_any_server_is_up(moecheck, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    port = free_port()
    url, folder = f"http://127.0.0.1:{port}/v1", tmp_path / f"moecheck/agent-{port}"
    result = moecheck("agent", "--engine", "vllm", "--url", url)
    assert result.code == 0 and f"PYTHONPATH={folder}\n" in result.out and (folder / "moecheck_agent").is_dir()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--engine vllm",
        "--out node",
        "--engine trtllm --out node",
        "--engine vllm --out node --url http://127.0.0.1:1",
        "--engine vllm --url nonsense",
        "--engine vllm --url http://127.0.0.1:port",
        "--engine vllm --out node --test node",
        "--test node",
    ],
)
def test_bad_flags_are_refused_and_write_nothing(moecheck, monkeypatch, tmp_path, flags):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    result = moecheck("agent", *flags.split())
    assert result.code == 2 and result.err and not any(tmp_path.iterdir())


def test_an_empty_folder_is_made_private_and_one_with_other_files_is_left_alone(moecheck):
    for name in ("empty", "used"):
        Path(name).mkdir()
        Path(name).chmod(0o755)
    Path("used/file").touch()
    codes = [moecheck("agent", "--engine", "vllm", "--out", place).code for place in ("empty", "used", "used/file")]
    assert codes == [0, 2, 2] and [Path(name).stat().st_mode & 0o777 for name in ("empty", "used")] == [0o700, 0o755]
    assert [path.name for path in Path("used").iterdir()] == ["file"]


@pytest.fixture
def broken_rules(moecheck, deploy, monkeypatch):
    monkeypatch.setattr(conformance, "SECONDS_PAUSED", 0)

    def run(**fields):
        deploy(**fields)
        result = moecheck("agent", "--test", deploy.folder)
        broken = [line for line in result.out.splitlines() if not line.startswith("ok")]
        assert result.code == bool(broken) and len(result.out.splitlines()) == RULES
        return "\n".join(broken)

    return run


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tp": 2},
        {"tp": 2, "has_shards": True},
        {"data_ranks": 2, "redundant": (1, 2)},
        {"data_ranks": 2, "tp": 2, "is_sequence_parallel": True},
    ],
    ids=str,
)
def test_a_sound_agent_keeps_every_rule(broken_rules, layout):
    assert not broken_rules(**layout)


class HidingItsRouting(Layer):
    def intercepted(self, interceptor):
        return super().intercepted(lambda call, run: interceptor({"hidden_states": call["hidden_states"]}, run))


class MixingRows(Layer):
    def run_experts(self, call):
        return super().run_experts(call).cumsum(dim=0)


class IgnoringWeights(Layer):
    def run_experts(self, call):
        return super().run_experts(call | {"topk_weights": torch.ones_like(call["topk_weights"])})


class GivingZeros(Layer):
    def run_experts(self, call):
        return torch.zeros_like(call["hidden_states"])


class ClaimingReducedExperts(Layer):
    facts = property(lambda self: replace(self._facts, experts_are_reduced=True))


class DenyingAReducedBlock(Layer):
    facts = property(lambda self: replace(self._facts, block_is_reduced=False))


class HidingItsFirstExpert(Layer):
    def held_experts(self):
        return [physical_id for physical_id in super().held_experts() if physical_id != 0]


class HidingItsLastExpert(Layer):
    def held_experts(self):
        return [physical_id for physical_id in super().held_experts() if physical_id != 7]


class ScalingCopies(Layer):
    def output_factors(self, physical_id):
        return [factor.clone() for factor in super().output_factors(physical_id)]


@pytest.mark.parametrize(
    ("layer_class", "words"),
    [
        (HidingItsRouting, "gives the routing that the experts take: it gave []"),
        (MixingRows, "a row's output changed with its place"),
        (IgnoringWeights, "half the weights did not give half the output"),
        (GivingZeros, "gave zeros or NaN"),
        (ClaimingReducedExperts, "that of `experts` is not as described"),
        (DenyingAReducedBlock, "that of `block` is not as described"),
        (HidingItsFirstExpert, "no rank holds physical expert 0"),
        (HidingItsLastExpert, "no rank holds physical expert 7"),
        (ScalingCopies, "a factor of 2 did not double it"),
    ],
)
def test_a_mistake_in_an_agents_layer_breaks_its_rule(broken_rules, layer_class, words):
    assert words in broken_rules(layer_class=layer_class, tp=2)


def test_an_agent_whose_steps_go_on_in_a_pause_breaks_its_rule(broken_rules, monkeypatch):
    steps = count()
    monkeypatch.setattr(Session, "pause", lambda _: ({"steps": next(steps)}, {}))
    assert "its count of steps went on" in broken_rules()


def test_an_agent_that_swallows_errors_breaks_its_rule(broken_rules, monkeypatch):
    def hiding(*arguments):
        reply = answer(*arguments)
        return ({}, {}) if "error" in reply[0] else reply

    answer = Session.answer
    monkeypatch.setattr(Session, "answer", hiding)
    assert "got no error" in broken_rules()


def test_an_agent_that_keeps_a_scale_after_its_socket_closes_breaks_its_rule(broken_rules, monkeypatch):
    ended = []  # or collecting a session would undo its changes
    monkeypatch.setattr(Session, "end", lambda session: (session.resume(), ended.append(session)))
    assert "it stayed scaled" in broken_rules()


def test_an_agent_without_layers_fails_at_once(moecheck, deploy):
    deploy().layers[0].clear()
    result = moecheck("agent", "--test", deploy.folder)
    assert result.code == 1 and result.out.startswith("FAIL  `describe` gives the layers")
