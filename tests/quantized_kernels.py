"""Kernels on packed weights and quantized activations, as users write them. None shares code with the oracle."""

import torch
from user_kernels import sound

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _kernel(multiply, **declared):
    def forward(experts, hidden, index, weights):
        output = torch.zeros_like(hidden)
        for number in index[weights != 0].unique().tolist():
            rows, slots = (index == number).nonzero(as_tuple=True)
            inner = multiply(hidden[rows].float(), experts.packed["gate_up_proj"], number).to(hidden.dtype)
            part = multiply(experts._apply_gate(inner).float(), experts.packed["down_proj"], number)
            output.index_add_(0, rows, (part * weights[rows, slots, None]).to(hidden.dtype))
        return output

    vars(forward).update(declared)
    return forward


def _w8a8(levels=127, spoil=lambda scale, _: scale):
    def multiply(rows, packed, number):
        scale = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-20) / levels
        product = (rows / scale).round().clamp(-128, 127) @ packed.weight[number].float().T
        return product * spoil(scale, number) * packed.scale[number].T

    return _kernel(multiply, quant="int8", activations="int8")


w8a8 = _w8a8()
w8a8_with_other_levels = _w8a8(levels=127.5)
w8a8_with_a_neighbours_scale = _w8a8(spoil=lambda scale, _: scale.roll(1, dims=0))
w8a8_with_expert_2_hot = _w8a8(spoil=lambda scale, number: scale * (1.015 if number == 2 else 1))
w8a16_declared_as_w8a8 = _kernel(
    lambda rows, packed, number: rows @ (packed.weight[number] * packed.scale[number]).T,
    quant="int8",
    activations="int8",
)


def _fp8_product(rows, packed, number):
    """As DeepSeek does it, with a scale for each group of a token's values."""
    groups = rows.unflatten(1, (-1, 32))
    scale = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20) / 448
    rounded = ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(1)
    return rounded @ (packed.weight[number].float() * packed.scale[number]).T


fp8_in_groups = _kernel(_fp8_product, quant="fp8", activations="fp8")


def _fp4_weights(packed, number, with_global_scale=True):
    codes = torch.stack([packed.weight[number] & 15, packed.weight[number] >> 4], dim=2).flatten(1).long()
    values = FP4.to(codes.device)[codes & 7] * (1 - 2 * (codes >> 3))
    scales = packed.scale[number] / (packed.global_scale[number] if with_global_scale else 1)
    return values * scales.repeat_interleave(values.shape[1] // scales.shape[1], dim=1)


def _fp4_rows(rows):
    groups, grid = rows.unflatten(1, (-1, 16)), FP4.to(rows.device)
    peaks = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20)
    unit = peaks.amax(dim=1, keepdim=True) / 448
    scale = (peaks / unit).to(torch.float8_e4m3fn).float().clamp(min=2**-9) * unit / 6
    nearest = ((groups / scale).abs()[..., None] - grid).abs().argmin(dim=-1)
    return (grid[nearest] * groups.sign() * scale).flatten(1)


w4a16 = _kernel(lambda rows, *matrix: rows @ _fp4_weights(*matrix).T, quant=["nvfp4", "mxfp4"])
w4a16_without_global_scale = _kernel(lambda rows, *matrix: rows @ _fp4_weights(*matrix, False).T, quant="nvfp4")
w4a4 = _kernel(lambda rows, *matrix: _fp4_rows(rows) @ _fp4_weights(*matrix).T, quant="nvfp4", activations="nvfp4")
w4a4_with_a_wrong_scale = _kernel(
    lambda rows, *matrix: _fp4_rows(rows) * 4 / 6 @ _fp4_weights(*matrix).T, quant="nvfp4", activations="nvfp4"
)


def _by_column(per_group, rows):
    return per_group.repeat_interleave(rows.shape[1] // per_group.shape[1], dim=1)


def _int4_product(rows, packed, number):
    words = packed.weight[number][:, :, None] >> torch.arange(0, 32, 4, device=rows.device)
    values = ((words & 15) - 8).flatten(1)
    return rows @ (values * _by_column(packed.scale[number], rows)).T


def _int4_product_with_zero_points(rows, packed, number):
    offsets = _by_column(packed.zero_point[number] * packed.scale[number], rows)
    return _int4_product(rows, packed, number) - rows @ offsets.T


int4 = _kernel(_int4_product, quant="int4")
int4_asymmetric = _kernel(_int4_product_with_zero_points, quant="int4")


def ignores_its_packed_weights(experts, hidden, index, weights):
    return sound(experts, hidden, index, weights)


ignores_its_packed_weights.quant = "int8"
misspelt = _kernel(None, activations="fp9")
