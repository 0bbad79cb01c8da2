"""What a server says of itself, through its endpoints and its log."""

from dataclasses import dataclass, field


@dataclass
class Facts:
    """None: it does not say. Formats are in its own spelling, and "none" means that it says: not quantized."""

    model: str | None = None
    name: str | None = None  # what a request must call the model
    version: str | None = None
    context_length: int | None = None
    slots: int | None = None  # requests that it can decode together
    kv_cache_tokens: int | None = None
    dtype: str | None = None
    quant: str | None = None
    activations: str | None = None
    presumed_activations: str | None = None  # what follows from other facts, and so stays unverified
    kv_cache: str | None = None
    device: str | None = None
    tp: int | None = None
    ep: int | None = None
    speculative: str | None = None
    backends: list[str] = field(default_factory=list)  # seen to run
    backend_setting: str | None = None  # what it resolved the flag to, which it may still depart from in silence
    backend_doubt: str | None = None  # why `backends` may not be the whole truth, as a sentence
    expert_formats: list[str] = field(default_factory=list)  # of the weights that its MoE kernels were built for
    lines: list[str] = field(default_factory=list)  # of the log, as evidence
    notes: list[str] = field(default_factory=list)
