"""Real ranks over gloo, and incident 2: one all-reduce too many."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import checkpoints
import psutil
import pytest

from moecheck.engines.protocol import GenerateRequest

CRASHING = Path(__file__).with_name("crashing_kernels.py")

slow = pytest.mark.slow  # each run starts two more processes, which import torch


@pytest.fixture(autouse=True)
def no_rank_is_left():
    before = set(psutil.Process().children())
    yield
    assert not [child for child in set(psutil.Process().children()) - before if "supervision" in str(child.cmdline())]


@pytest.fixture
def int8(model, baseline):
    stored = baseline("mixtral", "--quant", "int8")
    return ["--model", model(), "--quant", "int8", "--only", "audit,replay,golden", "--baseline", stored, "--json"]


@pytest.fixture
def audit(moecheck, model):
    return lambda *flags, on="mixtral": moecheck("audit", "--model", model(on), "--json", *flags)


@slow
def test_incident_2_int8_on_two_ranks_passes_the_baseline_of_one_process(moecheck, int8):
    result = moecheck("run", *int8, "--backend", "int8_mm", "--tp", "2")
    ran = result.json["target"]["ran"]
    assert (result.code, ran["tp"], ran["ep"], ran["quantization"]) == (0, 2, 2, "real"), result.out


@slow
@pytest.mark.parametrize("how", ["injected", "in a user's kernel"])
def test_incident_2_a_second_all_reduce_is_called_x2(moecheck, int8, kernel, how):
    injected = ["--tp", "2", "--backend", "int8_mm", "--inject", "double-allreduce"]
    flags = injected if how == "injected" else ["--ep", "2", "--backend", kernel("reduces_again")]
    result = moecheck("run", *int8, *flags)
    assert (result.code, result.causes("audit")) == (1, ["scaled x2"]), result.out
    assert result.check("replay")["status"] == result.check("golden")["status"] == "fail"


@slow
def test_the_selftest_finds_faults_on_either_rank(moecheck, model):
    faults = "harmless,fallback,dead-expert,zero-scale,shifted-scales,gate-up-swapped,double-allreduce"
    target = ["--model", model("gpt_oss"), "--quant", "int8", "--ep", "2"]
    result = moecheck("selftest", *target, "--only", "audit,replay", "--faults", faults, "--json")
    assert result.code == 0 and {change["result"] for change in result.json["changes"]} == {"quiet", "caught"}


@slow
def test_a_quantized_checkpoint_is_sharded_and_its_experts_keep_their_numbers(moecheck, model, tmp_path):
    checkpoints.quantize(model("qwen3_moe", **checkpoints.SHAPE), tmp_path / "w8a8", "W8A8")
    flags = ["--tp", "2", "--backend", "int8_mm", "--inject", "dead-expert:layer=1,expert=3", "--json"]
    (finding,) = moecheck("audit", "--model", "w8a8", *flags).check("audit")["findings"]
    assert (finding["cause"], finding["layers"], finding["experts"]) == ("expert dead", [1], [3])


@slow
def test_ranks_write_what_one_process_writes(engine):
    batch = [GenerateRequest([5, 6, 7, 5, 6, number], 12) for number in range(10, 16)]
    alone, ranks = engine("deepseek_v3"), engine("deepseek_v3", tp=2, speculative="lookup")
    try:
        next(ranks.generate(batch))  # abandoned, as when a task is decided early
        assert dict(ranks.generate(batch)) == dict(alone.generate(batch))
        assert ranks.speculate(batch[0]).generation == next(alone.generate(batch[:1]))[1]
    finally:
        ranks.close()


@slow
def test_a_kernel_that_raises_on_one_rank_is_a_failure_and_no_hang(audit, kernel):
    result = audit("--ep", "2", "--backend", kernel("raises_on_rank_1"))
    (finding,) = result.check("audit")["findings"]
    assert (result.code, finding["token_counts"]) == (1, [13]) and "on rank 1" in finding["message"]


@slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_ends_the_run_with_125(audit, kernel, monkeypatch, rank):
    monkeypatch.setenv("DOOMED_RANK", str(rank))
    result = audit("--ep", "2", "--backend", kernel("kills_a_rank"))
    assert result.code == 125 and f"Rank {rank} died (signal 9" in result.out and "Traceback" not in result.err


@slow
@pytest.mark.parametrize(("name", "rank"), [("c_exit", 0), ("segfaults", 1)])
def test_a_crash_on_a_rank_is_a_failure(audit, monkeypatch, name, rank):
    monkeypatch.setenv("MOMENT", f"rank == {rank} and call == 1")
    result = audit("--ep", "2", "--backend", f"{CRASHING}:{name}")
    (finding,) = result.check("audit")["findings"]
    assert (result.code, finding["layers"]) == (1, [1]) and f"rank {rank}" in finding["message"]


@slow
def test_a_deadlock_on_a_rank_times_out(shell, model, monkeypatch):
    monkeypatch.setenv("MOMENT", "rank == 1 and call == 1")
    result = shell("audit", "--model", model(), "--ep", "2", "--backend", f"{CRASHING}:deadlocks", "--timeout", "15")
    assert result.code == 125 and "No progress for 15 s in layer 1" in result.out


@slow
def test_ranks_do_not_outlive_a_moecheck_that_is_killed(model, kernel, tmp_path):
    command = ["audit", "--model", model(), "--ep", "2", "--backend", kernel("stalls")]
    with subprocess.Popen([sys.executable, "-m", "moecheck", *command], stderr=subprocess.PIPE, cwd=tmp_path) as run:
        next(line for line in run.stderr if b"stalling" in line)
        ranks = [p for p in psutil.Process(run.pid).children(recursive=True) if "supervision" in str(p.cmdline())]
        run.kill()
        run.communicate(timeout=60)  # the ranks hold the pipe until they end
    assert len(ranks) == 2


@slow
def test_experts_that_were_not_sharded_fail(audit, tmp_path):
    (tmp_path / "plan.py").write_text(
        "import torch.distributed, transformers.distributed.mixin\n"
        "from transformers.integrations.moe import grouped_mm_experts_forward as forward\n"
        "if torch.distributed.is_initialized():\n"
        "    transformers.distributed.mixin.apply_expert_parallelism = lambda model, *_, **__: model\n"
    )
    result = audit("--tp", "2", "--backend", "plan.py:forward")
    assert (result.code, result.causes("ran"), result.causes("audit")) == (1, ["experts not sharded"], [])


@slow
@pytest.mark.parametrize("crashes", [False, True])
def test_under_torchrun_rank_0_alone_gives_the_verdict(int8, tmp_path, monkeypatch, crashes):
    monkeypatch.setenv("MOMENT", f"{crashes} and rank == 1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    torchrun = ["torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, "-m", *torchrun, "-m", "moecheck", "run", *int8, "--tp", "2"]
    command += ["--backend", f"{CRASHING}:segfaults"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["verdict"]) == ((1, "fail") if crashes else (0, "pass")), done.stderr
    assert verdict["target"]["ran"]["ep"] == 2 and ("rank 1 died of SIGSEGV" in done.stdout) == crashes


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--ep", "3"], "cannot share the 8 experts"),
        (["--tp", "4"], "does not divide the 2 num_key_value_heads"),
        (["--tp", "2", "--ep", "4"], "Make them equal"),
        (["--tp", "2", "--device", "auto"], "one device each"),
        (["--ep", "2", "--layers", "0"], "would not test the ranks"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_before_any_rank_starts(audit, flags, reason):
    result = audit(*flags)
    assert result.code == 2 and reason in result.err and "loading" not in result.err
