"""What ran, by a server's agent. It outranks the log."""

from collections import defaultdict
from collections.abc import Sequence

from moecheck.agent_client.description import LayerFacts
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.facts import Facts
from moecheck.store.ran import Kernel


def kernels_that_ran(layers: Sequence[tuple[int, LayerFacts]]) -> list[Kernel]:
    numbers: dict[tuple, set[int]] = defaultdict(set)
    for number, layer in layers:
        for from_tokens, name in layer.kernels:
            numbers[name, layer.weights, layer.activations, from_tokens, layer.distribution].add(number)
    fields = ("name", "weights", "activations", "from_tokens", "distribution")
    return [Kernel(**dict(zip(fields, key, strict=True)), layers=sorted(own)) for key, own in numbers.items()]


def deciding(layers: Sequence[LayerFacts]) -> list[LayerFacts]:
    """A drafter and unquantized layers choose a backend of their own, and that is no fallback."""
    own = [layer for layer in layers if not layer.is_drafter]
    return [layer for layer in own if layer.weights] or own


def read_kernels(layers: Sequence[LayerFacts], dialect: Dialect, facts: Facts) -> None:
    layers = [layer for layer in layers if not layer.is_drafter]
    _read_backends(deciding(layers), dialect, facts)
    if not facts.expert_formats:
        facts.expert_formats = sorted({layer.weights or "none" for layer in layers})
    stored = dialect.stored
    if activations := [layer.activations for layer in layers if layer.activations]:
        facts.activations = facts.activations or activations[0]
    elif stored.activations:
        facts.notes.append(
            f"The checkpoint has {stored.activations} activations, and the experts' kernel leaves them unquantized."
        )
    elif stored.quant != "none":
        facts.activations = facts.activations or "none"


def _read_backends(layers: list[LayerFacts], dialect: Dialect, facts: Facts) -> None:
    """Where a layer has a kernel for each size, it is enough that one of them is the backend that was asked for."""
    asked, is_unknown = dialect.target.backend or "", False
    seen: list[str] = []
    for layer in layers:
        backends = [_backend(name, layer.distribution, dialect) for _, name in layer.kernels]
        known = [backend for backend in backends if backend]
        if len(known) < len(backends):  # a class of a newer release, which only the log can name
            seen += facts.backends
            is_unknown = True
            continue
        seen.append(next((backend for backend in known if dialect.is_backend(asked, backend)), known[-1]))
    # The log's spelling stays where it agrees, since stored baselines go by it.
    spellings = {name: logged for name in seen for logged in facts.backends if _is_same(name, logged)}
    spellings |= {name: name for name in facts.backends}
    facts.backends = [spellings.get(name, name) for name in seen]
    if not is_unknown:
        facts.backend_doubt = None


def _backend(kernel: str, distribution: str | None, dialect: Dialect) -> str | None:
    """A plugin's class is none of the engine's backends, whatever it is called and whatever the log says."""
    if distribution in (None, dialect.target.engine):
        return dialect.backend_of_kernel(kernel)
    return kernel


def _is_same(backend: str, logged: str) -> bool:
    """The log may add the name of a variant."""
    return set(backend.lower().split("_")) <= set(logged.lower().replace("_", " ").split())
