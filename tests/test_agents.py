"""The audit inside a server, through a stand-in that loads an agent as vLLM does."""

import socket
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import checkpoints
import httpx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from marks import slow_cases
from safetensors.torch import load_file
from serving import STAND_IN, WITHOUT_SERVING, journal, survivors, target, wait_for

from moecheck.agent_client.transport import CPU, Ranks
from moecheck.agents.wire import DTYPES, Channel
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import ScoreRequest
from moecheck.engines.server.process import free_port

QUICK = {"golden": {"batch_sizes": [2], "max_tokens": 2}}


@pytest.fixture
def served(moecheck, recipe, model):
    def run(command, *flags, agent="healthy", server=None, **fields):
        env = {"AGENT": agent, "GLOO_SOCKET_IFNAME": "lo"} if agent else {}
        fields = QUICK | ({} if command == "selftest" else {"checks": WITHOUT_SERVING}) | fields
        path = recipe(target=target("vllm", model(), env, {"agent": True} | (server or {})), **fields)
        return moecheck(command, path, "--json", *flags)

    return run


@pytest.fixture
def running(model, moecheck, monkeypatch, tmp_path):
    """Starts a server as a user would, with or without the agent's folder. Gives its URL and that folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    port, processes = free_port(), []
    url, folder = f"http://127.0.0.1:{port}", tmp_path / f"moecheck/agent-{port}"

    def is_up():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def stop():
        while processes:
            processes[-1].kill()
            processes.pop().wait()

    def start(has_agent):
        stop()
        env = {"OMP_NUM_THREADS": "1"} | ({"AGENT": "healthy", "PYTHONPATH": str(folder)} if has_agent else {})
        flags = ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
        command = [sys.executable, STAND_IN, "vllm", model(), *flags]
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
        wait_for(is_up)
        return url, folder

    yield start
    stop()


def only_finding(result):
    (finding,) = (finding for check in result.json["checks"] for finding in check["findings"])
    return finding


@given(st.sampled_from(list(DTYPES)), st.lists(st.integers(0, 300), min_size=1, max_size=2), st.text())
def test_a_message_arrives_bit_for_bit(dtype, shape, text):
    size = torch.Size(shape).numel() * DTYPES[dtype].itemsize
    raw = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensor = raw.view(DTYPES[dtype]).view(shape).transpose(0, -1) if size else torch.empty(shape, dtype=DTYPES[dtype])
    first, second = map(Channel, socket.socketpair())
    with closing(first), closing(second):
        sender = threading.Thread(target=first.send, args=({"text": text}, {"a": tensor, "b": tensor}))
        sender.start()
        fields, tensors = second.receive(CPU)
        sender.join()
    assert fields == {"text": text} and (tensors["b"].dtype, tensors["b"].shape) == (tensor.dtype, tensor.shape)
    assert not size or torch.equal(tensors["b"].view(-1).view(torch.uint8), tensor.flatten().view(torch.uint8))


def test_a_message_that_is_cut_off_is_not_taken():
    first, second = map(Channel, socket.socketpair())
    first.socket.sendall(b'{"tensors": {"a": ["float32", [4]]}}\n' + bytes(15))
    first.close()
    with closing(second), pytest.raises(EOFError):
        second.receive(CPU)


@pytest.mark.parametrize(
    ("flags", "fields", "is_traced"),
    [
        ((), {"tasks": {"gsm8k": None}}, True),
        ((), {"checks": ["audit", "replay", "golden"]}, False),
        (("--only", "audit"), {}, False),
        ((), {"server": {"agent": False}}, False),
    ],
)
def test_a_server_is_traced_unless_its_checks_are_named(moecheck, recipe, model, flags, fields, is_traced):
    fields = dict(fields)
    path = recipe(target=target("vllm", model(), {}, {"agent": True} | fields.pop("server", {})), **fields)
    result = moecheck("run", path, "--dry-run", *flags)
    assert result.code == 0 and ("trace" in result.out.splitlines()[-1]) == is_traced


@pytest.mark.slow
def test_a_trace_that_the_recipe_names_and_the_server_cannot_give_is_no_pass(served):
    assert served("run", "--no-baseline", checks=["trace", "golden"]).code == 125


def test_one_start_serves_the_audit_and_then_the_other_checks(served, baseline):
    result = served("run", "--baseline", baseline(), "--backend", "triton", golden={})
    audit, ran = result.check("audit"), result.json["target"]["ran"]
    assert [(check["name"], check["status"]) for check in result.json["checks"]] == [
        ("audit", "pass"),
        ("replay", "pass"),
        ("golden", "pass"),
    ]
    assert (audit["metrics"]["layers"], audit["metrics"]["largest_call"]) == (3, 600) and audit["metrics"]["real_rows"]
    assert "router" in audit["metrics"]["parts"] and "replays no captured graphs" in " ".join(audit["notes"])
    assert [(kernel["name"], kernel["from_tokens"], kernel["layers"]) for kernel in ran["kernels"]] == [
        ("TritonExperts", 1, [0, 1, 2]),
        ("CutlassExpertsFp8", 77, [0, 1, 2]),
    ]
    assert len(journal("pids")) == 1 and not survivors()


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ("wrong at the handover", "scaled x1.01"),
        *slow_cases(("raises", "kernel raises"), ("loses a row", "kernel raises")),
    ],
)
def test_a_kernel_that_is_wrong_at_one_size(served, agent, cause):
    result = served("audit", agent=agent)
    finding = only_finding(result)
    assert (result.code, finding["cause"], finding["layers"], finding["token_counts"]) == (1, cause, [1], [77])
    assert Path(result.json["snapshot"], "server.log").exists()


def test_a_kernel_that_kills_its_worker_fails(served):
    result = served("audit", agent="dies")
    assert (result.code, only_finding(result)["layers"], only_finding(result)["token_counts"]) == (1, [1], [77])
    assert only_finding(result)["cause"] == "crash"


def test_a_worker_that_is_killed_from_outside_gives_no_verdict(served):
    result = served("audit", agent="is killed")
    assert result.code == 125 and "from outside" in result.out


@pytest.mark.slow
def test_a_kernel_that_hangs_gives_no_verdict(served):
    result = served("audit", agent="hangs", server={"request_timeout": 3})
    assert result.code == 125 and "request_timeout" in result.out and not survivors()


@pytest.mark.parametrize(
    ("agent", "reason"),
    [
        (None, "did not load it"),
        *slow_cases(
            ("moecheck's own", "No module named 'vllm'"),
            ("finds no layers", "no experts in layer 0-2"),
            ("misses a layer", "no experts in layer 2"),
            ("has a rank elsewhere", "only 1 of its 2 ranks"),
            ("of a later protocol", "protocol 3"),
        ),
    ],
)
def test_an_agent_that_does_not_work_is_never_a_pass_and_stops_no_other_check(served, agent, reason):
    alone, among_others = served("audit", agent=agent), served("run", "--no-baseline", agent=agent)
    assert alone.code == 125 and reason in alone.out and "vllm 0.32.0" in alone.out
    summary = among_others.check("audit")["summary"]
    assert (among_others.code, among_others.check("golden")["status"]) == (125, "pass")
    assert reason in summary and "--only" in summary


def test_a_refused_set_up_has_no_verdict_unless_the_audit_is_left_out(served, moecheck, baseline):
    flags, checks = ["--baseline", baseline(), "--out", "run"], ["audit", "replay"]
    refused = served("run", *flags, agent="unsupported", checks=checks)
    assert refused.code == 125 and "has --moe-dp-size" in refused.check("audit")["summary"]
    not_taken = moecheck("accept", "run", "--dry-run")
    assert "no verdict on audit" in not_taken.out + not_taken.err
    assert served("run", *flags, agent=None, server={"agent": False}, checks=checks).code == 0
    assert moecheck("diff", baseline(), "run").out.splitlines()[-1].startswith("PASS (not checked: audit)")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"agent": "unsupported"}, "has --moe-dp-size"),
        ({"agent": "quantizes at load"}, "int3"),
        ({"agent": None, "server": {"agent": False}}, "target.server.agent"),
    ],
)
def test_a_server_that_cannot_be_audited_is_refused(served, options, reason):
    result = served("audit", **options)
    assert result.code == 2 and reason in result.err


@pytest.mark.slow
def test_the_output_is_taken_after_the_reduction(served):
    assert served("audit", "--tp", "2").code == 0
    finding = only_finding(served("audit", "--tp", "2", agent="reduces twice"))
    assert (finding["cause"], finding["layers"]) == ("wrong routed scale", [0, 1, 2])
    assert "one all-reduce too many over 2 ranks" in finding["message"]


@pytest.mark.slow
def test_a_fault_goes_into_the_live_weights_of_the_rank_that_has_them(served, baseline):
    flags = ["--baseline", baseline(), "--only", "audit,replay", "--tp", "2"]
    result = served("run", *flags, "--inject", "dead-expert:layer=1,expert=3")
    (finding,) = result.check("audit")["findings"]
    assert (finding["layers"], finding["experts"], result.check("replay")["status"]) == ([1], [3], "fail")


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "audit_only"), [("healthy", False), ("has copies of its weights", True)])
def test_selftest_says_which_faults_only_the_audit_could_meet(served, agent, audit_only):
    result = served("selftest", "--faults", "double-allreduce,gate-up-swapped,dead-expert", agent=agent)
    changes = {change["name"].partition(":")[0]: change for change in result.json["changes"]}
    assert result.code == 0 and all("audit" in change["seen_by"] for change in changes.values())
    assert changes["gate-up-swapped"]["audit_only"] and changes["double-allreduce"]["audit_only"] == audit_only
    assert ("replay" in changes["double-allreduce"]["seen_by"]) != audit_only
    assert not any("messages" in body for body in journal("request"))  # `serving` is no part of it


def test_layers_keep_their_numbers_in_a_server_of_those_layers_alone(served, model):
    result = served("audit", "--layers", "2", "--inject", "scale:layer=2,expert=5,factor=1.03")
    assert (only_finding(result)["layers"], only_finding(result)["experts"]) == ([2], [5])
    assert result.json["target"]["ran"]["kernels"][0]["layers"] == [2]
    assert served("audit", "--layers", "7").code == 2


def quantized_but_for(plain, source, preset):
    ignore = [key.removesuffix(".weight") for key in load_file(source / "model.safetensors") if plain in key]
    folder = Path("mixed").resolve()
    checkpoints.quantize(source, folder, preset, plain, ignore)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plain", "flags", "code"), [("layers.2.", [], 0), ("layers.2.", ["--quant", "int4"], 1), ("layers.", [], 1)]
)
def test_a_layer_that_a_quantized_checkpoint_leaves_out_may_run_unquantized(served, model, plain, flags, code):
    result = served("audit", "--model", quantized_but_for(plain, model(), "FP8_DYNAMIC"), "--layers", "2", *flags)
    assert (result.code, result.check("audit")["status"]) == (code, "pass")
    assert result.causes("ran") == ["left unquantized"] if code else "no quantized kernel was audited" in result.out


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "is_said"), [("FP8_DYNAMIC", True), ("W8A16", False)])
def test_a_kernel_that_leaves_the_checkpoints_activations_unquantized_is_noted(served, model, preset, is_said):
    folder = quantized_but_for("layers.2.", model(hidden_size=128, intermediate_size=128), preset)
    result = served("audit", "--model", folder, "--layers", "2")
    assert result.code == 0 and ("the experts' kernel leaves them unquantized" in result.out) == is_said


def test_the_folder_is_private_and_goes_with_the_run(model, moecheck):
    engine = open_engine(Target(**target("vllm", model(), {"AGENT": "healthy"})))
    with closing(engine):
        engine.prepare_audit()
        (path,) = engine._connection.agent_folder.sockets()
        assert path.is_socket() and path.parent.stat().st_mode & 0o777 == 0o700
    assert not path.parent.exists()


@pytest.mark.slow
def test_the_copy_of_some_layers_is_deleted_once_the_server_has_loaded_it(model, moecheck):
    with closing(open_engine(Target(**target("vllm", model(), {"AGENT": "healthy"})))) as engine:
        engine.keep_only([1])
        (folder,) = (Path(word) for word in engine.dry_run().split() if "moecheck-layers-" in word)
        assert any(folder.glob("*.safetensors"))
        engine.prepare_audit()
        wait_for(lambda: not any(folder.glob("*.safetensors")))
        assert engine.ran().moe_layers == [1]


@pytest.mark.slow
def test_a_running_server(moecheck, running, model):
    url, folder = running(has_agent=False)
    flags = ["--engine", "vllm", "--url", url, "--json"]
    refused = moecheck("run", *flags, "--no-baseline", "--allow-garbled").check("audit")
    assert refused["status"] == "error" and f"PYTHONPATH=$XDG_CACHE_HOME/moecheck/{folder.name}" in refused["summary"]

    running(has_agent=True)
    passed = moecheck("audit", *flags)
    ran = passed.json["target"]["ran"]
    assert (passed.code, ran["dtype"]) == (0, "float32") and "dtype" not in ran["unverified"]
    # Others may be using this server, so no fault goes into its weights.
    injected = moecheck("audit", *flags, "--inject", "dead-expert:layer=0,expert=1")
    assert injected.code == 1 and "not in the server" in injected.out

    with closing(open_engine(Target(engine="vllm", url=url, model=str(model())))) as engine:

        def answers():
            return engine.score([ScoreRequest(list(range(50)))], 1)[0].logprobs.chosen.tolist()

        before, ranks = answers(), Ranks(list(folder.glob("*.sock")), 60)
        ranks.ask(ranks.all, "scale", layer=0, experts=list(range(8)), factor=0.0)
        assert answers() != before
        ranks.ask(ranks.all, "pause")
        ranks.close()  # as when moecheck is killed
        assert answers() == before

    running(has_agent=False)  # its folder still has the last one's socket
    assert moecheck("audit", *flags).code == 2
    folder.chmod(0o755)
    assert "open to other users" in moecheck("audit", *flags).out
