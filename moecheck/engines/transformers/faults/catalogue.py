"""Every fault that `--inject` knows, by the kinds that public bug reports show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.faults import in_block, in_drafter, in_kernel, in_weights
from moecheck.engines.transformers.layers import MoeLayer

Site = Literal["dispatch", "kernel", "weights", "router", "shared expert", "drafter"]


@dataclass(frozen=True)
class Need:
    is_met: Callable[[MoeLayer, Deployment], Any]
    otherwise: str


def _clamps(layer: MoeLayer, _: Deployment | None = None) -> bool:
    return bool(getattr(layer.experts, "limit", None) or getattr(layer.experts, "swiglu_limit", None))


QUANTIZED = Need(lambda _, run: run.form, "needs --quant")
AT_LOAD = Need(lambda _, run: not run.source.compression, "the checkpoint has no unquantized weights")
NVFP4 = Need(lambda _, run: run.form and run.form.name == "nvfp4", "needs --quant nvfp4")
DENSE = Need(lambda _, run: not run.backend.quant, "the backend reads packed weights, which it leaves alone")
PACKED = Need(lambda _, run: run.backend.quant, "the backend reads no packed weights")
ROW_SCALES = Need(lambda _, run: run.form and run.form.name != "fp8-block", "neighbouring rows share their scales")
ACTIVATIONS = Need(lambda _, run: run.backend.activations, "the backend quantizes no activations")
DRAFTER = Need(lambda _, run: run.target.speculative, "needs --speculative")
GATED = Need(lambda layer, _: layer.experts.has_gate, "the experts have no gate")
CLAMPED = Need(_clamps, "the activation has no clamp")
ROUTER = Need(lambda layer, _: in_block.find_router(layer), "the router is not a module of its own")
SHARED = Need(lambda layer, _: in_block.find_shared_expert(layer), "there is no shared expert")
FLOAT32 = Need(lambda layer, _: layer.experts.down_proj.dtype == torch.float32, "needs --dtype float32")
CAN_OVERFLOW = Need(
    lambda layer, _: layer.experts.down_proj.dtype != torch.float16 and not _clamps(layer),
    "the activations are clamped or in fp16 already",
)


@dataclass(frozen=True)
class Fault:
    kind: str
    site: Site
    action: Any
    defaults: str = ""  # options, as on the command line
    needs: tuple[Need, ...] = ()
    # Options that `selftest` adds, to try the fault where it is hard to see. {layer} and {expert} are a rare pair.
    selftest: str = ""

    def obstacle(self, layer: MoeLayer, deployment: Deployment) -> str | None:
        needs = (*self.needs, DENSE) if self.site == "weights" else self.needs
        return next((need.otherwise for need in needs if not need.is_met(layer, deployment)), None)


ONE_LAYER, ONE_EXPERT = "layer={layer}", "layer={layer},expert={expert}"

FAULTS = {
    "fallback": Fault("something else ran", "dispatch", None, selftest=ONE_LAYER),
    "unquantized": Fault(
        "something else ran", "weights", in_weights.leave_unquantized, "", (QUANTIZED, AT_LOAD), ONE_LAYER
    ),
    "unquantized-activations": Fault(
        "something else ran", "kernel", in_kernel.leave_activations_unquantized, "", (ACTIVATIONS,), ONE_LAYER
    ),
    "wrong-scoring": Fault("wrong routing function", "router", in_block.wrong_scoring, "", (ROUTER,), ONE_LAYER),
    "renormalise": Fault("wrong routing function", "router", in_block.flip_renormalisation, "", (ROUTER,), ONE_LAYER),
    "drop-last-slot": Fault("wrong routing function", "kernel", in_kernel.drop_last_slot, selftest=ONE_LAYER),
    "wrong-at-counts": Fault("some token counts", "kernel", in_kernel.shift_columns, "tokens=3-4"),
    "zero-small-batch": Fault("some token counts", "kernel", in_kernel.zero, "tokens=1-32"),
    "chunk-dropped": Fault("some token counts", "kernel", in_kernel.drop_past_chunk),
    "crowded-expert": Fault("some token counts", "kernel", in_kernel.cap_expert_rows),
    "double-allreduce": Fault("cross-rank reduction", "kernel", in_kernel.reduce_again, "factor=2"),
    "missing-allreduce": Fault("cross-rank reduction", "kernel", in_kernel.keep_one_shard, selftest=ONE_LAYER),
    "double-shared": Fault("cross-rank reduction", "shared expert", in_block.scale_output, "factor=2", (SHARED,)),
    "shared-scale": Fault("quantization scale", "weights", in_weights.share_scale, "", (QUANTIZED, GATED), ONE_EXPERT),
    "shifted-scales": Fault("quantization scale", "weights", in_weights.shift_scales, "", (QUANTIZED,), ONE_EXPERT),
    "dropped-global-scale": Fault(
        "quantization scale", "weights", in_weights.drop_global_scale, "", (NVFP4,), ONE_EXPERT
    ),
    "shifted-packed-scales": Fault(
        "quantization scale", "kernel", in_kernel.shift_packed_scales, "", (PACKED, ROW_SCALES), ONE_EXPERT
    ),
    "routed-scale": Fault("routed scaling", "kernel", in_kernel.scale, "factor=2.5", selftest=ONE_LAYER),
    "scale": Fault("routed scaling", "kernel", in_kernel.scale, "factor=1.03", selftest=ONE_EXPERT),
    "stale-rows": Fault("stale buffer or race", "kernel", in_kernel.stale_last_row),
    "race": Fault("stale buffer or race", "kernel", in_kernel.race, "p=0.05"),
    "router-bf16": Fault("router in low precision", "router", in_block.round_logits, "", (ROUTER, FLOAT32)),
    "wrong-activation": Fault("activation", "kernel", in_kernel.wrong_activation, "", (GATED,), ONE_LAYER),
    "no-clamp": Fault("activation", "kernel", in_kernel.drop_clamp, "", (GATED, CLAMPED)),
    "dead-expert": Fault("scale zero or infinite", "kernel", in_kernel.zero, "expert=0", selftest=ONE_EXPERT),
    "nan-expert": Fault("scale zero or infinite", "kernel", in_kernel.not_a_number, "expert=0", selftest=ONE_EXPERT),
    "zero-scale": Fault("scale zero or infinite", "weights", in_weights.zero_scale, "expert=0", selftest=ONE_EXPERT),
    "infinite-scale": Fault("scale zero or infinite", "weights", in_weights.infinite_scale, "expert=0", (), ONE_EXPERT),
    "expert-map": Fault("expert map", "kernel", in_kernel.wrong_expert_map, selftest=ONE_LAYER),
    "swapped-experts": Fault("expert map", "weights", in_weights.swap_with_next, "expert=0", selftest=ONE_EXPERT),
    "shared-weight": Fault("shared expert", "shared expert", in_block.scale_output, "factor=0.4", (SHARED,), ONE_LAYER),
    "gate-up-swapped": Fault("gate, up or layout", "kernel", in_kernel.swap_gate_and_up, "", (GATED,), ONE_LAYER),
    "wrong-layout": Fault("gate, up or layout", "kernel", in_kernel.wrong_layout, "", (GATED,), ONE_LAYER),
    "weight-on-input": Fault("router weight misplaced", "kernel", in_kernel.weight_on_input, selftest=ONE_LAYER),
    "fp16-overflow": Fault("fp16 overflow", "kernel", in_kernel.cast_to_half, "", (GATED, CAN_OVERFLOW), ONE_LAYER),
    "wrong-drafts": Fault("drafter", "drafter", in_drafter.wrong_drafts, "", (DRAFTER,)),
}
