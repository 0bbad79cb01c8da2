"""What ran, by a server's agent. It outranks the log."""

from collections import defaultdict
from collections.abc import Mapping

from moecheck.engines.server.agent.description import LayerFacts
from moecheck.engines.server.dialect import Dialect
from moecheck.engines.server.facts import Facts
from moecheck.store.ran import Kernel


def kernels_that_ran(layers: Mapping[int, LayerFacts]) -> list[Kernel]:
    numbers = defaultdict(list)
    for number, layer in layers.items():
        for from_tokens, name in layer.kernels:
            numbers[name, layer.weights, layer.activations, from_tokens].append(number)
    return [
        Kernel(name=name, weights=weights, activations=activations, from_tokens=from_tokens, layers=listed)
        for (name, weights, activations, from_tokens), listed in numbers.items()
    ]


def read_kernels(layers: Mapping[int, LayerFacts], dialect: Dialect, facts: Facts) -> None:
    """Layers that a checkpoint leaves unquantized choose a backend of their own, and that is no fallback."""
    quantized = [layer for layer in layers.values() if layer.weights]
    _read_backends(quantized or list(layers.values()), dialect, facts)
    if not facts.expert_formats:
        facts.expert_formats = sorted({layer.weights or "none" for layer in layers.values()})
    stored = dialect.stored
    if activations := [layer.activations for layer in layers.values() if layer.activations]:
        facts.activations = facts.activations or activations[0]
    elif stored.activations:
        facts.notes.append(
            f"The checkpoint has {stored.activations} activations, and the experts' kernel leaves them unquantized."
        )
    elif stored.quant != "none":
        facts.activations = facts.activations or "none"


def _read_backends(layers: list[LayerFacts], dialect: Dialect, facts: Facts) -> None:
    """Where a layer has a kernel for each size, it is enough that one of them is the backend that was asked for."""
    asked, seen = dialect.target.backend or "", []
    for layer in layers:
        backends = [dialect.backend_of_kernel(name) for _, name in layer.kernels]
        known = [backend for backend in backends if backend]
        if len(known) < len(backends):
            return
        seen.append(next((backend for backend in known if dialect.is_backend(asked, backend)), known[-1]))
    # The log's spelling stays where it agrees, since stored baselines go by it.
    spellings = {name: logged for name in seen for logged in facts.backends if _is_same(name, logged)}
    facts.backends, facts.backend_doubt = [spellings.get(name, name) for name in seen], None


def _is_same(backend: str, logged: str) -> bool:
    """The log may add the name of a variant."""
    return set(backend.lower().split("_")) <= set(logged.lower().replace("_", " ").split())
