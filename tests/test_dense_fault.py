"""One wrong kernel under every dense matrix, of which the audit sees only the shared experts."""

import pytest
import torch
from tapped_model import TappedModel

from moecheck.checks.audit import AuditPlan
from moecheck.checks.judging import judge
from moecheck.config.loading import parse_recipe
from moecheck.pipeline import runner
from moecheck.reports.advice import lead


class WithSharedApart(TappedModel):
    """As vLLM's tap, which gets the shared expert's output beside the routed experts'."""

    def _tap(self, site, rows, output=None):
        if output is None:
            super()._tap(site, rows)
            return
        shared = self.layers[site].block.shared_experts(rows)
        parts = {"shared": shared.flatten(0, -2), "output": (output - shared).flatten(0, -2)}
        self._taps[0].around(site, rows.flatten(0, -2), lambda: None, lambda _: parts)


def spoil(network, part):
    for name, module in network.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and part in name:
            module.register_forward_hook(lambda _, given, output: output + 0.1 * output.flip(-1))


@pytest.mark.parametrize(("part", "is_every_layer"), [("", True), ("shared_experts", False)])
def test_the_verdict_tells_every_dense_layer_from_the_shared_experts(engine, model, part, is_every_layer):
    local, server = engine("glm4_moe"), WithSharedApart(model("glm4_moe"))
    spoil(local.model, part)
    spoil(server.network, part)
    recipe = parse_recipe({"checks": ["audit"], "audit": {"max_tokens": 16}})
    verdict = judge(None, runner.measure(recipe, local, {"audit": AuditPlan(recipe, local)}, None))
    assert "every dense layer looks the same" in verdict.checks[0].findings[0].message

    verdict.checks.append(server.traced())
    cause = dict(lead(verdict))["Cause"]
    assert ("in the dense layers" in cause) == is_every_layer
    assert ("wrong shared expert" in cause) != is_every_layer
