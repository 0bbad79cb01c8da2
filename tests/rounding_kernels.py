"""Correct kernels that round in different ways, as users write them. None shares code with the oracle."""

import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def kernel(multiply, weight_early=False, shuffled=False, store=None, **declared):
    """`multiply` takes rows [n, in] and a matrix [in, out], and gives the product in the rows' dtype or in fp32.

    `store` rounds the first product, which then stays in fp32 before and after.
    """

    def project(experts, name, number, rows, bias_share=1):
        matrix = getattr(experts, name)[number]
        product = multiply(rows, matrix if experts.is_transposed else matrix.T)
        return product + bias_share * getattr(experts, f"{name}_bias")[number] if experts.has_bias else product

    def forward(experts, hidden_states, topk_ids, topk_weights):
        output, dtype = torch.zeros_like(hidden_states), hidden_states.dtype
        numbers = topk_ids.unique()
        for number in (numbers[torch.randperm(len(numbers))] if shuffled else numbers).tolist():
            rows, slots = (topk_ids == number).nonzero(as_tuple=True)
            if store:
                inner = experts._apply_gate(
                    store(project(experts, "gate_up_proj", number, hidden_states[rows].float()))
                )
            else:
                inner = experts._apply_gate(project(experts, "gate_up_proj", number, hidden_states[rows])).to(dtype)
            weights = topk_weights[rows, slots, None]
            if weight_early:
                part = project(experts, "down_proj", number, (inner * weights).to(dtype), weights)
            else:
                part = project(experts, "down_proj", number, inner) * weights
            output.index_add_(0, rows, part.to(dtype))
        return output

    vars(forward).update(declared)
    return forward


def exact(rows, matrix):
    return (rows.float() @ matrix.float()).to(rows.dtype)


def partial_sums(terms):
    def multiply(rows, matrix):
        total = 0
        for pieces in zip(rows.split(terms(len(matrix)), dim=1), matrix.split(terms(len(matrix))), strict=True):
            total = total + exact(*pieces)
        return total

    return multiply


def in_tf32(rows, matrix):
    def cut(values):
        return (values.float().contiguous().view(torch.int32) >> 13 << 13).view(torch.float32)

    return (cut(rows) @ cut(matrix)).to(rows.dtype)


def to_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_int8(values):
    return values.round().clamp(-127, 127)


def to_fp4(values):
    grid = FP4.to(values.device)
    return grid[torch.bucketize(values.abs().contiguous(), (grid[1:] + grid[:-1]) / 2)] * values.sign()


def quantized(nearest, choose_scale, group=None):
    """`choose_scale` takes the groups' largest values, [n, groups, 1]."""

    def multiply(rows, matrix):
        groups = rows.float().unflatten(1, (-1, min(group or len(matrix), len(matrix))))
        scale = choose_scale(groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20))
        return ((nearest(groups / scale) * scale).flatten(1) @ matrix.float()).to(rows.dtype)

    return multiply


def with_zero_point(rows, matrix):
    low, high = rows.float().amin(dim=1, keepdim=True).clamp(max=0), rows.float().amax(dim=1, keepdim=True).clamp(min=0)
    scale = (high - low).clamp(min=1e-20) / 255
    zero = (-128 - low / scale).round()
    return (((rows / scale + zero).round().clamp(-128, 127) - zero) * scale @ matrix.float()).to(rows.dtype)


def activating_apart(group):
    """As TRT-LLM's block fp8 kernel: the activation reads gate and up from a buffer in fp8."""

    def store(product):
        groups = product.unflatten(1, (-1, min(group, product.shape[1])))
        scale = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20) / 448
        return (to_fp8(groups / scale) * scale).flatten(1)

    return kernel(quantized(to_fp8, lambda peaks: peaks / 448, group), store=store, activations="fp8")


def nvfp4_scale(peaks):
    unit = peaks.amax(dim=1, keepdim=True) / 448 / 6
    return to_fp8(peaks / 6 / unit).clamp(min=2**-9) * unit


plain = kernel(exact)
fp32_inside = kernel(lambda rows, matrix: rows.float() @ matrix.float())
weight_before_down = kernel(exact, weight_early=True)
atomics = kernel(exact, shuffled=True)
split_k = kernel(partial_sums(lambda width: width // 4))
sums_of_64 = kernel(partial_sums(lambda _: 64))
sums_of_16 = kernel(partial_sums(lambda _: 16))
tf32 = kernel(in_tf32)
fp8_token = kernel(quantized(to_fp8, lambda peaks: peaks / 448), activations="fp8")
fp8_token_weight_early = kernel(quantized(to_fp8, lambda peaks: peaks / 448), weight_early=True, activations="fp8")
fp8_group = kernel(quantized(to_fp8, lambda peaks: peaks / 448, 128), activations="fp8")
fp8_product = activating_apart(128)
fp8_power_of_two = kernel(quantized(to_fp8, lambda peaks: (peaks / 448).log2().ceil().exp2(), 128), activations="fp8")
fp8_tensor = kernel(quantized(to_fp8, lambda peaks: peaks.max() / 448), activations="fp8")
fp8_with_a_margin = kernel(quantized(to_fp8, lambda peaks: peaks / 300), activations="fp8")
int8_token = kernel(quantized(to_int8, lambda peaks: peaks / 127), activations="int8")
int8_group = kernel(quantized(to_int8, lambda peaks: peaks / 127, 32), activations="int8")
int8_tensor = kernel(quantized(to_int8, lambda peaks: peaks.max() / 127), activations="int8")
int8_zero_point = kernel(with_zero_point, activations="int8")
nvfp4 = kernel(quantized(to_fp4, nvfp4_scale, 16), activations="nvfp4")
mxfp4 = kernel(quantized(to_fp4, lambda peaks: (peaks.log2().floor() - 2).exp2(), 32), activations="mxfp4")

NAMES = [name for name, value in list(globals().items()) if getattr(value, "__name__", "") == "forward"]
