"""A server's tapped rows in one file, so that they can be judged again with no server."""

import json
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from unittest.mock import patch

from safetensors import safe_open
from safetensors.torch import save_file

from moecheck.agent_client.description import Description
from moecheck.agent_client.model import LiveModel
from moecheck.agent_client.transport import CPU, Rank, Ranks
from moecheck.agents.tap import HEAD
from moecheck.checks import trace
from moecheck.config.target import Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.transformers.following.follower import Follower
from moecheck.engines.transformers.following.precision import Precision
from moecheck.store.snapshot import CheckHeader, Measurement
from moecheck.tracer.recording import Recording, RowFacts, Tapped, TappedSequence, Written
from moecheck.tracer.trace import Tracer

PLAIN_FIELDS = ("graph_sizes", "max_requests", "max_position", "has_nan_reply")


@contextmanager
def saving_taps(engine, path):
    """Of each trace that this engine makes meanwhile."""
    record = engine.tracing.record_taps

    def saving(*arguments):
        recording = record(*arguments)
        save(path, recording, engine.agent.ranks.all[0].description)
        return recording

    with patch.object(engine.tracing, "record_taps", saving):
        yield


def save(path, recording, description):
    groups = {"facts": recording.facts, "written": recording.written}
    groups |= {str(site): recording.read(site) for site in [*(layer.number for layer in description.layers), HEAD]}
    tensors = {f"{group}.{name}": part for group, parts in groups.items() for name, part in vars(parts).items()}
    fields = {name: getattr(recording, name) for name in PLAIN_FIELDS}
    fields["sequences"] = [asdict(sequence) for sequence in recording.sequences]
    metadata = {"recording": json.dumps(fields), "description": description.model_dump_json(exclude={"gpu"})}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items() if tensor is not None}, path, metadata)


def load(path):
    """The recording, and the description of the server's first rank."""
    file = safe_open(path, "pt")
    keys, fields = file.keys(), json.loads(file.metadata()["recording"])

    def group(name):
        return {key.partition(".")[2]: file.get_tensor(key).clone() for key in keys if key.startswith(f"{name}.")}

    fields["sequences"] = [TappedSequence(**sequence) for sequence in fields["sequences"]]
    facts, written = RowFacts(**group("facts")), Written(**group("written"))
    recording = Recording(facts, written=written, read=lambda site: Tapped(**group(site)), **fields)
    return recording, Description(gpu=None, **json.loads(file.metadata()["description"]))


def judged(model, recording, description, **precision):
    """The check's result."""
    ranks = Ranks([], timeout=1)
    ranks.all = [Rank(None, description)]
    facts = {layer.number: layer for layer in description.layers}
    files = ModelFiles(str(model), None)
    live = LiveModel(ranks, facts, (files.checkpoint()[1], files.spec), ())
    layers = [layer.for_trace() for layer in live.layers.values()]
    follower = partial(Follower, Target(model=str(model)), Precision(layers[0].spec.dtype, **precision), CPU)
    tracer, measured = Tracer(layers, recording, follower), Measurement(CheckHeader(kind="trace"))
    for _ in tracer.run():
        pass
    trace.store(tracer.report, measured)
    trace.validate(measured)
    return trace.judge("trace", measured, None)


def changed(recording, site, change):
    """`change` takes that site's Tapped, and gives some of its fields anew."""

    def read(asked):
        tapped = recording.read(asked)
        return replace(tapped, **change(tapped)) if asked == site else tapped

    return replace(recording, read=read)
