"""From a target to its engine: in this process, or on ranks."""

from moecheck.config.target import Target
from moecheck.engines.protocol import Engine
from moecheck.engines.transformers.engine import LocalEngine
from moecheck.engines.transformers.ranks.layout import rank_count
from moecheck.engines.transformers.source import ModelSource
from moecheck.engines.transformers.validation import refuse_server_settings


def open_engine(target: Target) -> Engine:
    refuse_server_settings(target)
    if rank_count(target) == 1:
        return LocalEngine(target, ModelSource(target))
    from moecheck.engines.transformers.ranks.proxy import open_ranks

    return open_ranks(target)
