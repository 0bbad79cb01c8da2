"""From a target to its engine: in this process, or on ranks."""

import sys

from moecheck.config.target import Target
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.protocol import Engine
from moecheck.engines.transformers.backends import find_backend, is_transformers
from moecheck.engines.transformers.engine import LocalEngine
from moecheck.engines.transformers.ranks.layout import rank_count
from moecheck.engines.transformers.source import ModelSource
from moecheck.engines.transformers.stand_in import StandInSource, has_stand_in
from moecheck.engines.transformers.validation import refuse_server_settings


def open_engine(target: Target) -> Engine:
    refuse_server_settings(target)
    if rank_count(target) == 1:
        return LocalEngine(target, ModelSource(target))
    from moecheck.engines.transformers.ranks.proxy import open_ranks

    return open_ranks(target)


def open_layers(target: Target) -> Engine:
    """Without transformers, if nothing else would import it: that takes longer than a small layer's audit."""
    refuse_server_settings(target)
    needs_more = target.inject or target.speculative or target.trust_remote_code or target.quant != "none"
    if needs_more or rank_count(target) > 1 or not target.backend or is_transformers(target.backend):
        return open_engine(target)
    if not has_stand_in(ModelFiles(target.model, target.revision).config):
        return open_engine(target)
    backend = find_backend(target.backend)
    if backend.takes_logits or "transformers" in sys.modules:
        return LocalEngine(target, ModelSource(target), backend)
    return LocalEngine(target, StandInSource(target), backend)
