"""The agents inside real servers. `make test-engines` runs these on each of `vllm` and `sglang` that is on PATH.

MOECHECK_TEST_VLLM_ARGS and MOECHECK_TEST_SGLANG_ARGS hold further flags for them, such as a share of the GPU.
"""

import os
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import tiny
import torch

from moecheck.agent_client.transport import Refusal
from moecheck.auditor.report import Change
from moecheck.causes import Cause
from moecheck.checks.judging import judge
from moecheck.config.recipe import Recipe, TraceSettings
from moecheck.config.target import ServerSettings, Target
from moecheck.engines import open_engine
from moecheck.pipeline import runner
from moecheck.pipeline.planning import plan_checks

pytestmark = pytest.mark.engines

# GLM's block has all the parts: a biased router, a routed scale and a shared expert. These widths suit GPU kernels.
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
ROUTED_SCALE, LAYER, EXPERT = 2.5, 2, 5
DATA_PARALLEL = {
    "vllm": "--data-parallel-size 2 --enable-expert-parallel",
    "sglang": "--tp-size 2 --attn-dp-size 2 --ep-size 2",
}
RAISING_SIZE = 1237  # of no call that the audit or the server makes
PLUGINS = Path(__file__).with_name("vllm_plugins")


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def program(request):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not on PATH")
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("glm")
    return tiny.save("glm4_moe", path, **SHAPE, routed_scaling_factor=ROUTED_SCALE, first_k_dense_replace=0)


class Server:
    """A running server, and the baseline that was recorded on it."""

    def __init__(self, engine, recipe):
        self.engine, self._recipe, self._plans = engine, recipe, plan_checks(recipe, engine, by_name=True)
        self.baseline, self.recorded = runner.record(recipe, engine, self._plans)

    def run(self):
        verdict = judge(self.baseline, runner.measure(self._recipe, self.engine, self._plans, self.baseline))
        return {check.name: check for check in verdict.checks}

    def run_with(self, fault):
        with self.engine.changed(Change(fault, "", harmless=False)):
            return self.run()


def recipe_for(program, folder, checks, args="", env=None, **fields):
    args = shlex.split(f"{os.environ.get(f'MOECHECK_TEST_{program.upper()}_ARGS', '')} {args}")
    dtype = "bf16" if torch.cuda.is_available() else "fp32"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PLUGINS)]))
    server = ServerSettings(args=args, env={"PYTHONPATH": path} | (env or {}))
    target = Target(engine=program, model=str(folder), dtype=dtype, server=server, **fields)
    return Recipe(target=target, checks=checks, allow_garbled=True)


def require_two_ranks():
    """MOECHECK_TEST_RANKS says that the programs can put several ranks on one GPU."""
    if torch.cuda.device_count() == 1 and not os.environ.get("MOECHECK_TEST_RANKS"):
        pytest.skip("two ranks need two GPUs")


@pytest.fixture(scope="module")
def server(program, folder):
    recipe = recipe_for(program, folder, ["audit", "replay", "golden"], env={"RAISING_SIZE": str(RAISING_SIZE)})
    with closing(open_engine(recipe.target)) as engine:
        yield Server(engine, recipe)


def test_a_healthy_server_passes_with_every_part_of_its_blocks_audited(server):
    assert server.recorded.outcome == "pass", server.recorded.as_json()
    audit = server.recorded.checks[0].metrics
    assert audit["layers"] == 3 and {"router", "routed scale", "shared expert"} <= set(audit["parts"])


def test_record_measures_the_response_to_rounding_and_leaves_the_weights_as_they_were(server):
    assert all("dithered" in server.baseline.measurements[name].header.noise for name in ("replay", "golden"))
    checks = server.run()
    assert {check.status for check in checks.values()} == {"pass"} and checks["replay"].metrics["identical"]


def test_a_dead_expert_is_named_and_reaches_the_servers_own_steps(server):
    checks = server.run_with(f"dead-expert:layer={LAYER},expert={EXPERT}")
    (finding,) = checks["audit"].findings
    assert (finding.layers, finding.experts, finding.cause) == ([LAYER], [EXPERT], "expert dead")
    assert checks["replay"].status == "fail"


def test_a_routed_scale_that_is_applied_twice_is_named(server):
    (finding,) = server.run_with(f"routed-scale:layer={LAYER},factor={ROUTED_SCALE}")["audit"].findings
    assert finding.layers == [LAYER] and "applied twice" in finding.message


def test_a_kernel_that_raises_beside_a_shared_expert_leaves_vllm_usable(program, server):
    if program != "vllm":
        pytest.skip("only vLLM keeps the shared expert's output between calls")
    ranks = server.engine.agent.ranks
    rows = torch.ones(RAISING_SIZE, SHAPE["hidden_size"], dtype=getattr(torch, ranks.all[0].description.dtype))
    with ranks.paused(), pytest.raises(Refusal, match="no such tile"):
        ranks.ask(ranks.all, "block", {"hidden_states": rows}, layer=LAYER, row_counts=[RAISING_SIZE])
    assert server.run()["replay"].metrics["identical"]


def test_two_ranks_pass_and_a_fault_in_their_weights_is_named(program, folder):
    require_two_ranks()
    recipe = recipe_for(program, folder, ["audit"], tp=2)
    with closing(open_engine(recipe.target)) as engine:
        server = Server(engine, recipe)
        assert server.recorded.outcome == "pass", server.recorded.as_json()
        assert "shared expert" in server.recorded.checks[0].metrics["parts"]
        (finding,) = server.run_with(f"scale:layer={LAYER},expert={EXPERT},factor=1.03")["audit"].findings
    assert (finding.layers, finding.experts) == ([LAYER], [EXPERT])


@pytest.fixture(scope="module")
def tapped(program, folder):
    recipe = recipe_for(program, folder, ["trace"]).model_copy(update={"trace": TraceSettings(max_position=600)})
    with closing(open_engine(recipe.target)) as engine:
        yield Server(engine, recipe)


def test_a_healthy_server_passes_its_trace_in_every_part(tapped):
    assert tapped.recorded.outcome == "pass", tapped.recorded.as_json()
    assert set(tapped.recorded.checks[0].metrics["claims"]) == {"attention", "block", "head"}


@pytest.mark.parametrize(("fault", "source"), [("attention-scale", "attention"), ("norm-scale", "norm")])
def test_the_trace_places_a_fault_outside_the_block(tapped, fault, source):
    (finding,) = tapped.run_with(f"{fault}:layer={LAYER},factor=1.1")["trace"].findings
    assert (finding.layers, finding.source) == ([LAYER], source)
    assert finding.factor == pytest.approx(1.1, abs=0.02)


def test_data_parallelism_passes_and_a_fault_is_placed_on_its_rank(program, folder):
    require_two_ranks()
    if program != "vllm" and not torch.cuda.is_available():
        pytest.skip("SGLang's data parallelism needs a GPU")
    recipe = recipe_for(program, folder, ["audit"], DATA_PARALLEL[program])
    with closing(open_engine(recipe.target)) as engine:
        server = Server(engine, recipe)
        assert server.recorded.outcome == "pass", server.recorded.as_json()
        assert [rank.description.data_rank for rank in engine.agent.ranks.all] == [0, 1]
        (finding,) = server.run_with(f"scale:layer={LAYER},expert={EXPERT},factor=1.03")["audit"].findings
    assert (finding.layers, finding.experts, finding.ranks) == ([LAYER], [EXPERT], [1])


def test_a_wrong_expert_map_is_named_with_its_rank(program, folder):
    if program != "vllm" or torch.cuda.is_available():
        pytest.skip("the plugin spoils the map of vLLM's CPU build")
    recipe = recipe_for(program, folder, ["audit"], env={"WRONG_MAP": "1"}, ep=2)
    with closing(open_engine(recipe.target)) as engine:
        verdict = judge(None, runner.measure(recipe, engine, plan_checks(recipe, engine, by_name=True), None))
    (finding,) = verdict.checks[0].findings
    assert (finding.cause, finding.layers, finding.ranks) == (Cause.WRONG_EXPERT_MAP, [0, 1, 2], [1])


def test_a_plugins_own_operator_is_audited_from_inside_its_own_steps(program, tmp_path):
    if program != "vllm":
        pytest.skip("the plugin is vLLM's")
    folder = tiny.save("qwen3_moe", tmp_path, **SHAPE)
    recipe = recipe_for(program, folder, ["audit", "replay"], "--enforce-eager", {"OWN_OPERATOR": "1"})
    with closing(open_engine(recipe.target)) as engine:
        server = Server(engine, recipe)
        assert server.recorded.outcome == "pass", server.recorded.as_json()
        assert "routed scale" in server.recorded.checks[0].metrics["parts"]
        ran = engine.ran()
        checks = server.run_with(f"scale:layer={LAYER},expert={EXPERT},factor=1.03")
    assert [(kernel.name, kernel.distribution) for kernel in ran.kernels] == [("DenseMoEMethod", "test-plugins")]
    assert ran.server.plugins["test-plugins"] == "0" and "OWN_OPERATOR" in ran.server.variables
    (finding,) = checks["audit"].findings
    assert (finding.layers, finding.experts) == ([LAYER], [EXPERT])
