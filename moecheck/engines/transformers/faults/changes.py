"""What `selftest` does to a loaded model: harmless changes, and each fault where it is hard to see."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from moecheck.engines.auditing import Change
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.dispatch import CallLog
from moecheck.engines.transformers.faults.catalogue import FAULTS
from moecheck.engines.transformers.faults.harmless import KERNEL_CHANGES
from moecheck.engines.transformers.faults.injection import Injection
from moecheck.engines.transformers.variation import Variation

OTHER_BACKEND, OTHER_SHAPE = "other backend", "other batch shape"


def list_changes(deployment: Deployment, rare_layer: int, rare_expert: int) -> list[Change]:
    layer = next(layer for layer in deployment.skeleton if layer.number == rare_layer)
    changes = [Change(name, "harmless", harmless=True) for name in (OTHER_BACKEND, OTHER_SHAPE, *KERNEL_CHANGES)]
    for name, fault in FAULTS.items():
        options = fault.selftest.format(layer=rare_layer, expert=rare_expert)
        spec = f"{name}:{options}" if options else name
        changes.append(Change(spec, fault.kind, harmless=False, obstacle=fault.obstacle(layer, deployment)))
    return changes


@contextmanager
def making(change: Change, deployment: Deployment, variation: Variation) -> Iterator[Injection | None]:
    """Yields the injection, if the change is a fault."""
    injection = None
    dispatcher, model, layers = deployment.dispatcher, deployment.model, deployment.layers
    with dispatcher.swapped(log=CallLog()), ExitStack() as stack:
        stack.callback(deployment.inspect_formats, layers)
        if change.name == OTHER_BACKEND:
            stack.enter_context(variation.other_backend())
        elif change.name == OTHER_SHAPE:
            stack.enter_context(variation.other_shape())
        elif change.harmless:
            stack.enter_context(dispatcher.swapped(kernel=KERNEL_CHANGES[change.name](dispatcher.kernel)))
        else:
            injection = Injection(change.name, deployment)
            stack.enter_context(injection.applied(model, layers, undo=True))
        deployment.inspect_formats(layers)
        yield injection
