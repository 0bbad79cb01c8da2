"""The calls that the audit makes: real rows, with routing and sizes that real text seldom brings."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from moecheck.auditor.matmul import full_precision
from moecheck.auditor.model import Matrix, StoredLayer
from moecheck.auditor.oracle import FIRST
from moecheck.auditor.protocol import PADDING_ID, Call, LayerSpec
from moecheck.auditor.rounding import Random
from moecheck.auditor.tolerance import Case, Rows, Tolerance

MAX_LAYERS_SWEPT_IN_FULL = 4
DECODE_COUNTS = (1, 2, 3, 4)
# Every count to 64, those that servers capture as graphs, each side of a tile, and ragged prefills.
TOKEN_COUNTS = sorted({*range(1, 65), *range(72, 513, 8), 65, 127, 129, 255, 257, 511, 513, 1031, 4099, 8191})
# Kernels that count tokens times top-k in 16 bits fail from here on, and some only if the last tile is ragged.
MANY_SLOTS = 2**15 + 64
MAX_UNASKED_TOKENS = 2**15  # a server that does not chunk its prefills has no limit but its context
INT32_ELEMENTS = 2**31
WIDEST_ROW = 7168  # DeepSeek-V3's and Kimi K2's
MAX_ELEMENTS_ON_A_CPU = 2**27
MAX_CALL = 1024  # rows at a time, where the size of a call is not what is tested
CROWDS, LARGE_CALL = (300, 2053), 261
SEEDED_ROWS, VARIANT_ROWS = 256, 16
MIN_SEEDED_SIZE = 1 / 16
# The largest pre-activation: past any clamp in use, and large enough that gate * up overflows fp16.
PAST_CLAMP, PAST_FLOAT16 = 40.0, 4000.0
PERTURBATION = 0.2  # of each value of a row: enough to make it round anew, even in 4 bits
ON_LOGIT, OFF_LOGIT = 4.0, -20.0  # their sigmoids are near 1 and 0
NEAR_TIE_ROWS, NEAR_TIE_DRAWS = 256, 8192
NEAR_TIE_MARGIN = 2e-4  # of a logit: room for a fast sigmoid's error
LARGE_INPUTS = "on large inputs"


def is_round_robin(device: torch.device, layers: int) -> bool:
    """Whether each costly call goes to one layer, and not to all."""
    return device.type == "cpu" and layers > MAX_LAYERS_SWEPT_IN_FULL


def edges(spec: LayerSpec) -> list[int]:
    """Each side of a change of kernel."""
    return [count for first in spec.handovers for count in (first - 1, first)]


def token_counts(top_k: int, max_tokens: int | None, engines_limit: int | None = None) -> list[int]:
    counts = set(TOKEN_COUNTS)
    if engines_limit:
        counts.add(min(engines_limit, MAX_UNASKED_TOKENS))
    if max(TOKEN_COUNTS) * top_k < MANY_SLOTS:
        counts.add(-(-MANY_SLOTS // top_k) | 1)
    if max_tokens:
        counts = {min(count, max_tokens) for count in counts}
    return sorted(counts)


def tokens_past_int32(top_k: int, width: int) -> int:
    """A call in which a slot's offset overflows 32 bits, with some rows to spare."""
    return INT32_ELEMENTS // (top_k * width) + 64 | 1


def longest_call(spec: LayerSpec) -> int | None:
    """Past 2^31 elements, if the engine takes that. One that states no limit is tried as far as the widest model."""
    if spec.max_tokens:
        tokens = tokens_past_int32(spec.top_k, spec.hidden_size)
        return tokens if tokens <= spec.max_tokens else None
    tokens = tokens_past_int32(spec.top_k, max(spec.hidden_size, WIDEST_ROW))
    is_too_slow = spec.device.type == "cpu" and tokens * spec.top_k * spec.hidden_size > MAX_ELEMENTS_ON_A_CPU
    return None if is_too_slow else tokens


def seeded_call(spec: LayerSpec, stored: StoredLayer, random: Random) -> Call:
    """Rows of unit variance, as after a norm layer, for when no model is there to give real ones."""
    hidden_states = random.normal(SEEDED_ROWS, spec.hidden_size)
    if stored.input_peaks is not None:  # the real ones may be smaller, and the static scales made for those
        room = stored.input_peaks[:, FIRST].nanmedian() / hidden_states.abs().max()
        hidden_states = hidden_states * room.nan_to_num(1).clamp(MIN_SEEDED_SIZE, 1)
    hidden_states = hidden_states.to(spec.dtype)
    logits = random.normal(SEEDED_ROWS, spec.expert_count)
    if spec.takes_logits and stored.router:
        return Call(hidden_states, *stored.router.route(logits), logits.to(stored.router.logits_dtype))
    top_logits, topk_ids = logits.topk(spec.top_k)
    return Call(hidden_states, topk_ids, top_logits.softmax(dim=1).to(spec.dtype))


@full_precision()
def scaled_to_peak(rows: Tensor, first: Matrix, peak: float) -> Tensor:
    peaks = (rows.float() @ first.weight.float().T).abs().amax(dim=1, keepdim=True)
    return (rows.float() * peak / peaks.clamp(min=1e-6)).to(rows.dtype)


def as_routers_rows(rows: Tensor, stored: StoredLayer, random: Random) -> Tensor:
    """The experts' rows, or for latent experts wider ones that are projected to about their size."""
    if stored.router is None or stored.router.weight.shape[1] == rows.shape[1]:
        return rows
    wide = random.normal(len(rows), stored.router.weight.shape[1])
    if stored.block and stored.block.before and rows.any():
        sizes = rows.float().norm(dim=1)
        wide *= sizes[sizes > 0].median() / stored.block.before(wide).norm(dim=1).median()
    return wide.to(rows.dtype)


def as_routed(call: Call, stored: StoredLayer) -> tuple[Call, Tensor]:
    """The call with the routing that its logits lead to, if it has any, and which rows have no near-tie."""
    if call.router_logits is None or stored.router is None:
        return call, torch.ones(len(call), dtype=torch.bool, device=call.topk_ids.device)
    topk_ids, topk_weights = stored.router.route(call.router_logits)
    # A slot of no weight may go to any expert.
    decisive = topk_ids.where(topk_weights > 1e-6 * topk_weights.amax(dim=1, keepdim=True), -1)
    decisive = decisive.where(decisive >= 0, decisive.amax(dim=1, keepdim=True))
    is_clear = stored.router.must_choose(call.router_logits, torch.zeros_like(call.router_logits), topk_ids, decisive)
    return replace(call, topk_ids=topk_ids, topk_weights=topk_weights), is_clear


@dataclass(frozen=True)
class CallMaker:
    spec: LayerSpec
    stored: StoredLayer
    tolerance: Tolerance
    pool: Rows
    random: Random

    def draw(self, count: int, rows: Rows | None = None, occasion: str = "") -> Case:
        rows = rows or self.pool
        usable = _usable(rows)
        return Case(rows, usable[self.random.picks(len(usable), count)], occasion)

    def of_size(self, count: int) -> Case:
        """With every expert that the pool reaches, if there is room: a fault may be of one expert at one size."""
        case, cover = self.draw(count), self._fewest_rows_for_all_experts
        if len(cover) <= count:
            case.picks[self.random.uniform(count).argsort()[: len(cover)]] = case.picks.new_tensor(cover)
        return case

    @cached_property
    def _fewest_rows_for_all_experts(self) -> list[int]:
        usable = _usable(self.pool)
        topk_ids = self.pool.call.topk_ids[usable].long()
        is_unseen = torch.ones(self.spec.expert_count, dtype=torch.bool, device=usable.device)
        cover = []
        while (new_experts := is_unseen[topk_ids].sum(dim=1)).any():
            row = new_experts.argmax()
            cover.append(int(usable[row]))
            is_unseen[topk_ids[row]] = False
        return cover

    def router_rows(self, count: int) -> Tensor:
        """The pool's hidden states, and then changed copies: only a near-tie shows a small fault of the router."""
        rows = self.pool.call.hidden_states[self.pool.call.hidden_states.isfinite().all(dim=1)]
        rows = as_routers_rows(rows, self.stored, self.random)
        copies = rows[self.random.picks(len(rows), count)]
        copies = (copies * (1 + PERTURBATION * self.random.normal(*copies.shape))).to(rows.dtype)
        return torch.cat([rows, copies[copies.isfinite().all(dim=1)]])

    def isolated(self, experts: Tensor, rows_each: int) -> Case:
        """Each row weights one expert alone, so its error is that expert's and not one part in K of it.

        Row r * len(experts) + i is of experts[i]. The second half of the rows are twins of the first: nearly the same
        inputs, which round differently.
        """
        count, top_k = len(experts) * rows_each, self.spec.top_k
        like = self.draw(count // 2).call
        hidden_states = like.hidden_states.repeat(2, 1)
        hidden_states = hidden_states * (1 + PERTURBATION * self.random.normal(*hidden_states.shape))
        # The other slots and the expert's own are random, which tells its faults from those of a place or a neighbour.
        preference = self.random.uniform(count, self.spec.expert_count)
        topk_ids = preference.scatter(1, experts.repeat(rows_each)[:, None], 2.0).topk(top_k).indices
        topk_weights = torch.zeros_like(preference[:, :top_k])
        topk_weights[:, 0] = 0.3 + 0.5 * self.random.uniform(count)
        slots = self.random.uniform(count, top_k).argsort(dim=1)
        rows = self._forced(hidden_states, topk_ids.gather(1, slots), topk_weights.gather(1, slots))
        case = Case(rows, torch.arange(count, device=experts.device))
        # A router's bias can keep an expert out of reach of any logits.
        rows.is_judged.logical_and_(case.lead_experts == experts.repeat(rows_each))
        return case

    def covering(self) -> Case:
        """The fewest rows that use every expert, each with the same weight."""
        spec = self.spec
        count = -(-spec.expert_count // spec.top_k)
        topk_ids = torch.arange(count * spec.top_k, device=spec.device).view(count, -1) % spec.expert_count
        rows = self._forced(self.draw(count).call.hidden_states, topk_ids, torch.ones_like(topk_ids) / spec.top_k)
        return Case(rows, torch.arange(count, device=spec.device))

    def crowded(self, count: int) -> Case:
        """Every row goes to the same experts, and the others get none."""
        call = self._on_same_experts(8 * VARIANT_ROWS)
        return self.draw(count, self._rows(call), f"when one expert has {count} rows")

    def large(self, peak: float, count: int) -> Case:
        """Inputs scaled so that each row's largest pre-activation is `peak`."""
        is_exact = self.tolerance.fit.rounding.dtype == torch.float32
        if self.spec.dtype == torch.float16 or (self.stored.activation.saturates and not is_exact):
            peak = PAST_CLAMP  # far past a clamp, the rounding of a sum is wider than it, and decides the output
        call = self._on_same_experts(VARIANT_ROWS)
        first = self.tolerance.oracle.read_expert(int(call.topk_ids[0, 0]))[FIRST]
        hidden_states = scaled_to_peak(call.hidden_states, first, peak)
        return self.draw(count, self._rows(replace(call, hidden_states=hidden_states)), LARGE_INPUTS)

    def named_twice(self) -> Case:
        """As with hash routing, or with redundant experts mapped back to one."""
        call = self._on_same_experts(VARIANT_ROWS)
        topk_ids = torch.cat([call.topk_ids[:, :1], call.topk_ids[:, :-1]], dim=1)
        rows = self._rows(replace(call, topk_ids=topk_ids))
        return self.draw(VARIANT_ROWS, rows, "when a token names one expert twice")

    def near_ties(self, count: int) -> Case:
        """With logits that lead to other experts if the bias is in bf16. Under a small bias, few real rows do."""
        router, pool_logits = self.stored.router, self.pool.call.router_logits
        assert router and router.bias is not None and pool_logits is not None
        logits = pool_logits[self.draw(NEAR_TIE_DRAWS).picks]
        logits = (logits + PERTURBATION * self.random.normal(*logits.shape)).to(router.logits_dtype).to(logits.dtype)
        right, rounded = (one.route(logits)[0] for one in (router, replace(router, bias=router.bias.bfloat16())))
        is_flipped = (right.sort().values != rounded.sort().values).any(dim=1)
        is_clear = router.must_choose(logits, torch.full_like(logits, NEAR_TIE_MARGIN), right, right)
        preference = is_clear * (1 + is_flipped)
        call = replace(self.draw(count).call, router_logits=logits[preference.topk(count).indices])
        return self.draw(count, self._rows(call))

    def padded(self, count: int, padding: int) -> Case:
        """Filled up as for a captured graph: as the engine does it, or else with rows of NaN, some of them routed."""
        case = self.draw(count, occasion="with padding rows")
        filler = case.call[self.random.picks(count, padding)]
        if self.spec.marks_padding:
            filler.topk_ids[:] = PADDING_ID
            return replace(case, padding=filler)
        filler.hidden_states[:] = torch.nan
        filler.topk_ids[1::2], filler.topk_weights[1::4] = PADDING_ID, torch.nan
        if filler.router_logits is not None:
            filler.router_logits[1::2] = torch.nan
        return replace(case, padding=filler)

    def _on_same_experts(self, count: int) -> Call:
        call = self.draw(count).call
        first = call[:1].map(lambda part: part.repeat(count, 1))
        weights = call.topk_weights if call.router_logits is None else first.topk_weights
        return replace(first, hidden_states=call.hidden_states, topk_weights=weights)

    def _forced(self, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Rows:
        like, logits = self.pool.call, None
        if like.router_logits is not None:
            logits = OFF_LOGIT - 4 * self.random.uniform(len(topk_ids), self.spec.expert_count)
            logits = logits.scatter(1, topk_ids, (ON_LOGIT + topk_weights.log()).clamp(min=OFF_LOGIT)).to(
                like.router_logits
            )
        parts = hidden_states.to(like.hidden_states), topk_ids.to(like.topk_ids), topk_weights.to(like.topk_weights)
        return self._rows(Call(*parts, logits))

    def _rows(self, call: Call) -> Rows:
        return self.tolerance.rows(*as_routed(call, self.stored))


def _usable(rows: Rows) -> Tensor:
    """The positions of the rows that can be judged, or of all if there is none."""
    usable = (rows.is_judged & (rows.size > 0)).nonzero()[:, 0]
    return usable if len(usable) else torch.arange(len(rows.call), device=usable.device)
