"""Telling apart two conversions at load whose difference is far under the noise of fp8 activations."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from rounding_kernels import to_fp8

from moecheck.auditor.model import ACTIVATIONS, Activation, Matrix, StoredLayer
from moecheck.auditor.protocol import LayerSpec
from moecheck.auditor.settling import settle

EXPERTS, HIDDEN, WIDTH = 64, 256, 128


@pytest.mark.parametrize("conversion", ["as stored", "one scale"])
@pytest.mark.parametrize("seed", range(4))
def test_gate_and_up_whose_scales_are_nearly_equal(conversion, seed):
    @cache
    def expert(number, conversion):
        generator = torch.Generator().manual_seed(100 * seed + number)
        gate, up, down = to_fp8(100 * torch.randn(3, WIDTH, HIDDEN, generator=generator)) / 1600
        # Quantized again to the gate's scale, which is up to 3% larger, up keeps its codes.
        larger = 1 + 0.03 * torch.rand(1, generator=generator) if conversion == "one scale" else 1
        return Matrix(torch.cat([gate, up * larger])), Matrix(down.T)

    def run_experts(call):
        outputs = []
        for row, number in zip(call.hidden_states, call.topk_ids[:, 0].tolist(), strict=True):
            first, second = expert(number, conversion)
            gate, up = (first.weight @ to_fp8(row)).chunk(2)
            outputs.append(second.weight @ to_fp8(F.silu(gate) * up))
        return torch.stack(outputs)

    spec = LayerSpec(0, EXPERTS, 2, HIDDEN, torch.float32, torch.device("cpu"))
    layer = SimpleNamespace(spec=spec, real_calls=list, run_experts=run_experts)
    readers = {name: [lambda number, name=name: expert(number, name)] for name in ("as stored", "one scale")}
    stored = StoredLayer(readers["as stored"][0], Activation(ACTIVATIONS["SiLU"]))
    assert settle(layer, stored, readers, 1.0, False).conversion == conversion
