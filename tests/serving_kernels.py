"""Kernels as servers have them: they repack, work in place, route by themselves, take padding, or are compiled."""

import torch
import torch.nn.functional as F
from user_kernels import sound


def declaring(**attributes):
    def declare(function):
        vars(function).update(attributes)
        return function

    return declare


def _fused(first, second, hidden_states, topk_ids, topk_weights):
    """On [experts, in, out] matrices, with up's columns before gate's."""
    output = torch.zeros_like(hidden_states)
    for number in topk_ids[topk_ids >= 0].unique().tolist():
        rows, slots = (topk_ids == number).nonzero(as_tuple=True)
        up, gate = (hidden_states[rows] @ first[number]).chunk(2, dim=1)
        part = (F.silu(gate) * up) @ second[number] * topk_weights[rows, slots, None]
        output.index_add_(0, rows, part.to(output.dtype))
    return output


def _repack(experts):
    experts.w13 = experts.gate_up_proj.roll(experts.down_proj.shape[2], dims=1).mT.contiguous()
    experts.w2 = experts.down_proj.mT.contiguous()
    del experts.gate_up_proj, experts.down_proj


@declaring(prepare=_repack, inplace=True, padding=True)
def repacked(experts, hidden_states, topk_ids, topk_weights):
    return hidden_states.copy_(_fused(experts.w13, experts.w2, hidden_states, topk_ids, topk_weights))


def repacks_unannounced(experts, hidden_states, topk_ids, topk_weights):
    if not hasattr(experts, "is_swapped"):
        experts.is_swapped = True
        experts.gate_up_proj.data.copy_(experts.gate_up_proj.roll(experts.down_proj.shape[2], dims=1))
    return _fused(experts.gate_up_proj.mT, experts.down_proj.mT, hidden_states, topk_ids, topk_weights)


def _repack_and_lose_an_expert(experts):
    _repack(experts)
    experts.w2[3] = 0


@declaring(prepare=_repack_and_lose_an_expert)
def repacked_wrongly(experts, hidden_states, topk_ids, topk_weights):
    return _fused(experts.w13, experts.w2, hidden_states, topk_ids, topk_weights)


@declaring(prepare=_repack, padding=True)
def padding_spoils_a_shared_scale(experts, hidden_states, topk_ids, topk_weights):
    scale = hidden_states.abs().max()
    return _fused(experts.w13, experts.w2, hidden_states / scale * scale, topk_ids, topk_weights)


def _routed(router, router_logits, renormalize):
    scores = router_logits.float().sigmoid() if router.scoring == "sigmoid" else router_logits.float().softmax(dim=1)
    choice = (scores if router.bias is None else scores + router.bias).unflatten(1, (router.groups, -1)).clone()
    worst = choice.topk(2).values.sum(dim=2).topk(router.groups - router.top_groups, largest=False).indices
    choice[torch.arange(len(choice))[:, None], worst] = -torch.inf
    topk_ids = choice.flatten(1).topk(router.top_k).indices
    weights = scores.gather(1, topk_ids)
    return topk_ids, router.scale * (weights / weights.sum(dim=1, keepdim=True) if renormalize else weights)


@declaring(takes="logits", prepare=_repack, inplace=True)
def monolithic(experts, hidden_states, router_logits):
    return repacked(experts, hidden_states, *_routed(experts.router, router_logits, experts.router.renormalize))


@declaring(takes="logits")
def monolithic_always_renormalising(experts, hidden_states, router_logits):
    return sound(experts, hidden_states, *_routed(experts.router, router_logits, True))


@torch.compile(backend="eager", dynamic=False, fullgraph=True)
def _gain(rows):
    return rows * (2 if torch.compiler.is_compiling() and len(rows) == 20 else 1)


def wrong_only_when_compiled(experts, hidden_states, topk_ids, topk_weights):
    return _gain(sound(experts, hidden_states, topk_ids, topk_weights))


def _wrong_when(is_due, change=lambda output: output * 0):
    def forward(experts, hidden_states, topk_ids, topk_weights):
        output = sound(experts, hidden_states, topk_ids, topk_weights)
        return change(output) if is_due(hidden_states, topk_ids, experts) else output

    return forward


def _second_chunk_repeats_the_first(output):
    return torch.cat([output[:4096], output[: len(output) - 4096]])


wrong_at_23 = _wrong_when(lambda rows, *_: len(rows) == 23)
wrong_at_360 = _wrong_when(lambda rows, *_: len(rows) == 360)
wrong_at_3000 = _wrong_when(lambda rows, *_: len(rows) == 3000)
wrong_past_4096 = _wrong_when(lambda rows, *_: len(rows) > 4096, _second_chunk_repeats_the_first)
counts_slots_in_int16 = _wrong_when(lambda _, ids, __: ids.numel() > 2**15)
expert_holds_2000_rows = _wrong_when(lambda _, ids, __: len(ids.unique()) <= ids.shape[1] and len(ids) > 2000)
overflows_in_long_prefills = _wrong_when(lambda rows, *_: len(rows) > 256 and rows.abs().max() > 500)
needs_a_width_of_32 = _wrong_when(lambda _, __, experts: experts.down_proj.shape[2] % 32)


def keeps_one_weight_an_expert(experts, hidden_states, topk_ids, topk_weights):
    is_repeat = F.pad(topk_ids[:, 1:] == topk_ids[:, :-1], (1, 0))
    return sound(experts, hidden_states, topk_ids, topk_weights.masked_fill(is_repeat, 0))


def drops_expert_77_in_decode(experts, hidden_states, topk_ids, topk_weights):
    return sound(experts, hidden_states, topk_ids, topk_weights * ((topk_ids != 77) | (len(topk_ids) > 1)))


def has_room_for_2048_tokens(experts, hidden_states, topk_ids, topk_weights):
    if len(hidden_states) > 2048:
        raise torch.OutOfMemoryError
    return sound(experts, hidden_states, topk_ids, topk_weights)


def each_expert_has_its_own_gain(experts, hidden_states, topk_ids, topk_weights):
    return sound(experts, hidden_states, topk_ids, topk_weights * (1.2 + topk_ids / 10))


def weights_left_unsorted(experts, hidden_states, topk_ids, topk_weights):
    shuffled = torch.empty_like(topk_weights).flatten()
    shuffled[topk_ids.flatten().argsort(stable=True)] = topk_weights.flatten()
    return sound(experts, hidden_states, topk_ids, shuffled.view_as(topk_weights))


def last_8_inputs_skipped(experts, hidden_states, topk_ids, topk_weights):
    return sound(experts, F.pad(hidden_states[:, :-8], (0, 8)), topk_ids, topk_weights)


def second_bias_dropped(experts, hidden_states, topk_ids, topk_weights):
    biases = (experts.down_proj_bias[topk_ids] * topk_weights[:, :, None]).sum(dim=1)
    return sound(experts, hidden_states, topk_ids, topk_weights) - biases


def expert_6_gives_nan(experts, hidden_states, topk_ids, topk_weights):
    output = sound(experts, hidden_states, topk_ids, topk_weights)
    return output.masked_fill((topk_ids == 6).any(dim=1, keepdim=True), torch.nan)


def one_tile_is_garbage(experts, hidden_states, topk_ids, topk_weights):
    output = sound(experts, hidden_states, topk_ids, topk_weights)
    output[32:48, 16:32] = 1
    return output
