"""Stored names and layouts differ by architecture; transformers' conversion tables say how."""

from collections import defaultdict
from copy import deepcopy

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import UsageError


class Conversion:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        conversions = get_model_conversion_mapping(source.skeleton)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converter_of = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        # By a module's name for a tensor: the stored keys that it is made of, each with its converter's pattern.
        self.parts_of: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        state, prefix = source.skeleton.state_dict(), source.skeleton.base_model_prefix
        for key in sorted(source.stored.keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            self.parts_of[name].append((key, pattern))

    def assemble(self, name: str) -> dict[str, Tensor]:
        source, parts = self._source, self.parts_of[name]
        key, pattern = parts[0]
        if pattern is None:
            return {name: source.stored.tensor(key)}
        converter = deepcopy(self._converter_of[pattern])
        for key, pattern in parts:
            converter.add_tensor(name, key, pattern, source.stored.tensor(key))
        try:
            converted = converter.convert(name, model=source.skeleton, config=source.config)
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"The parts of {name} in {source.name} do not fit. Fetch it again.") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}
