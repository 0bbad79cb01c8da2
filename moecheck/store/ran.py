"""What ran, as an engine reports it and as the manifest and the verdict keep it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer


class Reported(BaseModel):
    """Its JSON has the keys that it was given and no others, those of a later release included."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow")

    @model_serializer(mode="wrap")
    def _given_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


class Mismatch(Reported):
    """Something else ran than was asked for."""

    message: str
    cause: str


class Kernel(Reported):
    """Of some layers' routed experts, as a server's agent found it. A format of None is not quantized."""

    name: str
    layers: list[int]
    weights: str | None
    activations: str | None
    from_tokens: int  # it runs calls of this size, and up to the next kernel's
    distribution: str | None = None  # that has its class
    device_kernels: list[str] = []  # that the profiler saw in calls of these layers' experts. Empty: not profiled


class ServerEnvironment(Reported):
    """A server's own, as its agent found it. Where its ranks differ, a value lists each one's."""

    libraries: dict[str, str] = {}  # versions, by distribution; also "python"
    plugins: dict[str, str] = {}  # likewise, of those that have an entry point of the engine's
    devices: list[str] = []  # their names, one for each rank
    driver: str | None = None
    variables: list[str] = []  # names alone, since a value may be secret


class Ran(Reported):
    """From evidence, and not from the request. An engine leaves out what it cannot tell."""

    engine: str | None = None
    engine_version: str | None = None
    endpoints: list[str] = []  # of a server that was sent text, and no token ids

    model: str = ""
    revision: str | None = None  # a hub model's commit
    architecture: str | None = None
    moe_layers: list[int] = []
    experts: int = 0
    hidden_size: int | None = None
    dtype: str | None = None
    tf32: bool | None = None  # in float32, whether the audit found the experts' products in TF32
    device: str | None = None
    loader: str | None = None

    backend: str | None = None
    backend_file: str | None = None  # that a user's kernel was imported from
    calls: int | None = None  # that reached the backend
    layers_reached: int = 0
    layers_bypassed: list[int] = []
    delegates_to: list[str] = []
    fell_back_to: str | None = None
    kernels: list[Kernel] = []

    quant: str = "none"
    activations: str | None = None
    dense_activations: str | None = None  # simulated outside the routed experts; the coarsest, if there are several
    kv_cache: str | None = None
    quantization: str | None = None  # "real" or "simulated"
    quantized_at_load: bool | None = None  # by a server, and not in the checkpoint
    layers_unquantized: list[int] = []

    tp: int = 1
    ep: int = 1
    speculative: str | None = None
    server: ServerEnvironment | None = None

    evidence: list[str] = []  # lines of a server's log
    unverified: list[str] = []
    mismatches: list[Mismatch] = []
    notes: list[str] = []

    def without_calls(self) -> "Ran":
        return Ran.model_validate(self.model_dump(exclude={"calls"}))
