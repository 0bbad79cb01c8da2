"""Engines run a model. They take and return plain data, so that checks need neither torch nor a network."""

from importlib import import_module

from moecheck.config.target import Target
from moecheck.engines.protocol import Engine
from moecheck.errors import unknown_name

# Imported on demand: each module has `open_engine(target)`.
ENGINES = {
    "transformers": "moecheck.engines.transformers.opening",
    "vllm": "moecheck.engines.server.vllm",
    "sglang": "moecheck.engines.server.sglang",
    "trtllm": "moecheck.engines.server.trtllm",
    "llamacpp": "moecheck.engines.server.llamacpp",
    "openai": "moecheck.engines.server.openai",
}


def open_engine(target: Target) -> Engine:
    """Check the target and return an engine that loads its weights, or starts its server, at first need."""
    if target.engine not in ENGINES:
        raise unknown_name("engine", target.engine, ENGINES)
    return import_module(ENGINES[target.engine]).open_engine(target)
