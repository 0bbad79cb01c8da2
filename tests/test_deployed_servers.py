"""Whole runs on stand-in servers with load balancing, a drafter, replicas, a second node or a vendor's kernel."""

import io
import json
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
from marks import slow_cases
from safetensors.torch import load_file, save_file
from serving import STAND_IN, statuses, target, wait_for
from threaded_ranks import FAULTY_EXPERT

from moecheck.agent_client.transport import Ranks
from moecheck.agents import relay
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import ScoreRequest
from moecheck.engines.server.process import free_port

SMALL = {"audit": {"max_tokens": 33}, "golden": {"batch_sizes": [2], "max_tokens": 2}}
BALANCED = {"data_ranks": 2, "redundant": [2, 3], "rebalance_interval": 200}
DRAFTERS = {"deepseek": "model.layers.3.block_sparse_moe", "qwen": "mtp.layers.0.block_sparse_moe"}
STORES_LIMIT = 2**23  # bytes in one value
GOLDEN_ALONE = ("run", "--only", "golden", "--no-baseline")


@pytest.fixture
def served(moecheck, recipe, model):
    def run(env, *words, folder=None, **server):
        stated = target("vllm", folder or model(), {"GLOO_SOCKET_IFNAME": "lo"} | env, {"agent": True} | server)
        command, *flags = words or ["audit"]
        return moecheck(command, recipe(target=stated, **SMALL), "--json", *flags)

    return run


def deployed(**fields):
    return {"DEPLOYMENT": json.dumps(fields)}


def only_finding(result):
    (finding,) = (finding for check in result.json["checks"] for finding in check["findings"])
    assert result.code == 1
    return finding


def notes_of_audit(result):
    return " ".join(result.check("audit")["notes"])


@pytest.mark.slow
def test_a_healthy_server_passes_before_and_after_a_rebalancing(served):
    result = served(deployed(**BALANCED))
    assert result.code == 0 and "before and after a rebalancing" in notes_of_audit(result)


@pytest.mark.slow
def test_a_fault_that_a_rebalancing_brings_is_placed_and_dated(served):
    finding = only_finding(served(deployed(**BALANCED, fault="moved expert")))
    assert (finding["layers"], finding["experts"], finding["ranks"]) == ([1], [0], [1])
    assert finding["conditions"] == ["after a rebalancing"] and "after a rebalancing" in finding["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"fault": "never rebalances"}, "moved no expert in 400 steps"), ({"rebalance_interval": 10**5}, "100,000 steps")],
)
def test_a_server_that_does_not_rebalance_passes_with_a_gap(served, fields, reason):
    result = served(deployed(**BALANCED | fields))
    assert result.code == 0 and reason in notes_of_audit(result) and "before and after" not in notes_of_audit(result)


@pytest.fixture
def with_drafter(model, tmp_path):
    """Its weights are like no layer's, so that it cannot pass as one of them."""

    def save(block):
        folder = shutil.copytree(model(), tmp_path / "drafting")
        tensors, first = load_file(folder / "model.safetensors"), "model.layers.0.block_sparse_moe"
        own = {key.replace(first, block): tensor.flip(1) for key, tensor in tensors.items() if key.startswith(first)}
        save_file(tensors | own, folder / "model.safetensors", {"format": "pt"})
        return folder

    return save


@pytest.mark.slow
@pytest.mark.parametrize("block", DRAFTERS.values(), ids=DRAFTERS)
def test_a_healthy_drafter_is_audited_as_one_more_layer(served, with_drafter, block):
    result = served(deployed(drafter=block), folder=with_drafter(block))
    assert (result.code, result.check("audit")["metrics"]["layers"]) == (0, 4)


@pytest.mark.parametrize(
    ("style", "layer", "whose"), [("qwen", 3, "drafter"), *slow_cases(("deepseek", 3, "drafter"), ("qwen", 0, None))]
)
def test_a_finding_says_whether_its_layer_is_the_drafters(served, with_drafter, style, layer, whose):
    env = deployed(drafter=DRAFTERS[style], fault="expert", faulty_rank=0, faulty_layer=layer)
    finding = only_finding(served(env, folder=with_drafter(DRAFTERS[style])))
    assert (finding["layers"], finding["experts"], finding.get("model")) == ([layer], [FAULTY_EXPERT], whose)


@pytest.mark.slow
def test_a_drafters_own_kernel_is_no_fallback(served, with_drafter):
    env, folder = deployed(drafter=DRAFTERS["qwen"]), with_drafter(DRAFTERS["qwen"])
    result = served(env, *GOLDEN_ALONE, "--backend", "triton", folder=folder, kernels=["TritonExperts"])
    assert result.code == 0
    assert [kernel["layers"] for kernel in result.json["target"]["ran"]["kernels"]] == [[0, 1, 2], [3]]


@pytest.mark.slow
@pytest.mark.parametrize("block", DRAFTERS.values(), ids=DRAFTERS)
def test_a_drafter_that_the_server_does_not_run_is_left_out(served, with_drafter, block):
    result = served(deployed(), folder=with_drafter(block))
    assert (result.code, result.check("audit")["metrics"]["layers"]) == (0, 3)


@pytest.mark.slow
def test_a_drafter_whose_experts_are_not_found_in_the_checkpoint_is_no_pass_and_is_named(served):
    result = served(deployed(drafter="model.layers.2.block_sparse_moe"))
    assert (
        result.code in (2, 125) and "drafter" in result.out + result.err and "KeyError" not in result.out + result.err
    )


@pytest.fixture
def replicas(moecheck, model, monkeypatch, tmp_path):
    """Starts a server for each environment, behind one URL at which they take turns. Gives the audit's result."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    processes, urls = [], []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self._pass_on(client.get(urls[0] + self.path))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self._pass_on(client.post(next(turns) + self.path, content=body))

        def _pass_on(self, reply):
            self.send_response(reply.status_code)
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *arguments):
            pass

    def is_up(url):
        assert all(process.poll() is None for process in processes)
        try:
            return client.get(f"{url}/health").is_success
        except httpx.TransportError:
            return False

    def start(env):
        urls.append(f"http://127.0.0.1:{(port := free_port())}")
        flags = ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
        env = env | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(tmp_path / f"moecheck/agent-{proxy.server_port}")}
        command = [sys.executable, STAND_IN, "vllm", model(), *flags]
        processes.append(running.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)))
        running.callback(processes[-1].kill)

    def audit(*envs):
        flags = ["--engine", "vllm", "--url", f"http://127.0.0.1:{proxy.server_port}"]
        assert moecheck("agent", *flags).code == 0
        for env in envs:
            start(env)
        wait_for(lambda: all(map(is_up, urls)))
        Path("small.json").write_text(json.dumps(SMALL))
        return moecheck("audit", "small.json", *flags, "--json")

    with ExitStack() as running:
        client, turns = running.enter_context(httpx.Client(trust_env=False, timeout=60)), cycle(urls)
        proxy = running.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Proxy))
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        running.callback(proxy.shutdown)
        audit.processes = processes
        yield audit


@pytest.mark.slow
def test_healthy_replicas_behind_one_url_pass(replicas):
    result = replicas(deployed(tp=2, name="a"), deployed(tp=2, name="b"))
    assert result.code == 0 and len(result.json["target"]["ran"]["server"]["devices"]) == 4


@pytest.mark.slow
def test_a_faulty_replica_is_named_by_its_rank_and_its_process(replicas):
    result = replicas(deployed(name="a"), deployed(name="b", fault="expert", faulty_rank=0), deployed(name="c"))
    assert (only_finding(result)["experts"], only_finding(result)["ranks"]) == ([FAULTY_EXPERT], [1])
    assert f"rank 1 (process {replicas.processes[1].pid})" in " ".join(result.json["target"]["ran"]["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 2])
def test_a_replica_without_an_agent_is_no_pass(replicas, place):
    envs = [deployed(name="a"), deployed(name="b")]
    result = replicas(*envs[:place], {}, *envs[place:])
    assert result.code == 2 and "only some replicas" in result.err


@pytest.mark.slow
def test_a_fault_on_another_node_is_placed_on_its_rank(served):
    flags = ["--tp", "2", "--inject", "scale:layer=1,expert=3,factor=1.03"]
    finding = only_finding(served({"AGENT": "on two nodes"}, "audit", *flags))
    assert (finding["layers"], finding["experts"], finding["ranks"]) == ([1], [3], [1])


@pytest.mark.slow
def test_another_node_takes_large_messages_and_outlives_its_clients(model, moecheck):
    env = {"AGENT": "on two nodes", "GLOO_SOCKET_IFNAME": "lo"}
    with closing(open_engine(Target(**target("vllm", model(), env, {"request_timeout": 30}, tp=2)))) as engine:

        def answers():
            return engine.score([ScoreRequest(list(range(50)))], 1)[0].logprobs.chosen.tolist()

        before, ranks, folder = answers(), engine.agent.ranks, engine._connection.agent_folder
        assert len(list(folder.path.glob("node/*.sock"))) == 1 and len(folder.sockets()) == 2
        assert len({rank.description.replica_id for rank in ranks.all}) == 1

        rows = torch.randn(40_000, 64, generator=torch.Generator().manual_seed(0))  # 10 MB
        fields = {"layer": 0, "row_counts": [len(rows)]}
        with ranks.paused():
            (_, near), (_, far) = ranks.ask(ranks.all, "block", {"hidden_states": rows}, **fields)
        assert far["output"].any() and torch.equal(near["output"], far["output"])

        ranks.ask(ranks.all, "scale", layer=0, experts=[1, 3, 5, 7], factor=0.0)
        assert answers() != before
        ranks.ask(ranks.all, "pause")
        for rank in ranks.all:  # as when moecheck is killed, with a reply on its way
            rank.channel.send({"operation": "router", **fields}, {"hidden_states": rows})
        ranks.close()
        assert answers() == before
        with closing(Ranks(folder.sockets(), timeout=30)) as again:
            assert [rank.description.rank for rank in again.all] == [0, 1] and again.steps() > 0


def test_the_relay_keeps_each_value_under_the_stores_limit_however_fast_the_bytes_come():
    message, values = bytes(2 * STORES_LIMIT), []
    relay._send(SimpleNamespace(recv=io.BytesIO(message).read), SimpleNamespace(put=values.append))
    assert max(map(len, values)) < STORES_LIMIT and values[-1] == relay.END
    assert sum(len(value) - len(relay.DATA) for value in values[:-1]) == len(message)


def test_a_kernel_may_be_required_by_its_class_or_by_its_name_on_the_device(served, monkeypatch):
    monkeypatch.setenv("VLLM_INHERITED", "an-inherited-value")
    monkeypatch.setenv("UNRELATED", "1")
    env = {"AGENT": "healthy", "VENDOR_SWITCH": "a-stated-value"}
    result = served(env, *GOLDEN_ALONE, kernels=["tritonexperts", "moe_gemm"])
    ran = result.json["target"]["ran"]
    assert result.code == 0 and all("tiled_moe_gemm" in kernel["device_kernels"] for kernel in ran["kernels"])
    assert {"VLLM_INHERITED", "VENDOR_SWITCH"} <= set(ran["server"]["variables"]) and "-value" not in json.dumps(ran)
    assert "UNRELATED" not in ran["server"]["variables"]
    assert ran["server"]["libraries"]["torch"] == torch.__version__


@pytest.mark.slow
def test_a_required_kernel_that_does_not_run_fails_a_server_whose_numbers_are_right(served):
    result = served({"AGENT": "healthy"}, kernels=["moe_gemm", "deep_gemm"])
    assert only_finding(result)["cause"] == "kernel did not run" and statuses(result)["audit"] == "pass"
    assert "'deep_gemm' in its name ran, in the experts of TritonExperts" in only_finding(result)["message"]


@pytest.mark.slow
def test_a_rank_that_falls_back_from_a_required_kernel_is_named(served):
    result = served({"AGENT": "falls back on a rank"}, "audit", "--tp", "2", kernels=["moe_gemm"])
    assert "ran on rank 1," in only_finding(result)["message"]


@pytest.mark.parametrize("env", [{}, *slow_cases({"AGENT": "finds no layers"}, {"AGENT": "unsupported"})])
def test_a_required_kernel_has_no_verdict_if_the_agent_cannot_see_it(served, env):
    result = served(env, *GOLDEN_ALONE, kernels=["moe_gemm"])
    assert result.code == 125 and "moe_gemm" in result.out + result.err


@pytest.mark.parametrize(
    "stated",
    [
        {"engine": "vllm", "server": {"agent": False, "kernels": ["moe_gemm"]}},
        {"engine": "trtllm", "server": {"kernels": ["moe_gemm"]}},
        {"engine": "transformers", "server": {"kernels": ["moe_gemm"]}},
        {"engine": "vllm", "server": {"kernels": [""]}},
    ],
)
def test_a_kernel_cannot_be_required_without_an_agent_or_a_name(moecheck, recipe, model, stated):
    result = moecheck("run", recipe(target={"model": str(model()), **stated}), "--dry-run")
    assert result.code == 2 and "server" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "causes"), [("triton", ["backend fell back"]), (None, [])])
def test_a_plugins_class_outweighs_the_log_even_under_a_stock_name(served, backend, causes):
    result = served({"AGENT": "of a plugin"}, "audit", *["--backend", backend] * bool(backend))
    found = [finding["cause"] for check in result.json["checks"] for finding in check["findings"]]
    assert (result.code, found) == (len(causes), causes)
    assert {kernel["distribution"] for kernel in result.json["target"]["ran"]["kernels"]} == {"vendors-plugin"}


@pytest.mark.slow
def test_a_plugin_that_only_one_rank_has_is_not_hidden_by_the_first(served):
    result = served({"AGENT": "has a plugin on a rank"}, *GOLDEN_ALONE, "--tp", "2", "--backend", "triton")
    distributions = {kernel["distribution"] for kernel in result.json["target"]["ran"]["kernels"]}
    assert (result.code, distributions) == (1, {None, "vendors-plugin"})
