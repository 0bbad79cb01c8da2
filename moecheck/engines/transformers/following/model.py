"""transformers' model, of which one module at a time has weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moecheck.agents.model import patched
from moecheck.engines.transformers.checkpoint import Checkpoint
from moecheck.engines.transformers.following import attention
from moecheck.engines.transformers.layers import find_moe_layers
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import Unsupported

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a decoder layer, after its rows


class BlockStub(nn.Module):
    """In the place of a MoE block."""

    output: Tensor | None = None  # None: zeros

    def __init__(self, returns_pair: bool) -> None:
        super().__init__()
        self._returns_pair = returns_pair
        self._last_input = 0  # its address

    def was_given(self, rows: Tensor) -> bool:
        return rows.data_ptr() == self._last_input

    def forward(self, hidden_states: Tensor, *_: Any, **named: Any) -> Any:
        self._last_input = hidden_states.data_ptr()
        output = torch.zeros_like(hidden_states) if self.output is None else self.output
        return (output, None) if self._returns_pair else output


class HollowModel:
    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self.checkpoint, self._model, self._device = Checkpoint(source), source.skeleton.eval(), device
        moe_layers = find_moe_layers(self._model)
        if not moe_layers:
            raise Unsupported("transformers has this model's experts in a form that is not known here")
        self._layers_path = moe_layers[0].path.partition(f".{moe_layers[0].number}.")[0]
        depth = self._model.config.get_text_config().num_hidden_layers
        self.layers = list(self._model.get_submodule(self._layers_path))[:depth]
        self._decoder = self._model.get_submodule(self._layers_path.rpartition(".")[0])
        if not (norms := norms_of(self._decoder)):
            raise Unsupported("the model has no final norm")
        self.final_norm = norms[-1]
        self.stubs: dict[int, BlockStub] = {}
        for layer in moe_layers:
            if layer.block in self.layers:
                raise Unsupported("its layers have their experts in no block of their own")
            self.stubs[layer.number] = BlockStub(returns_pair=_returns_pair(layer.block))
            self._model.set_submodule(layer.path.rpartition(".")[0], self.stubs[layer.number])
        self._paths = {module: path for path, module in self._model.named_modules()}
        attention.use_in(self._model)
        self._make_tables()

    def path_of(self, module: nn.Module) -> str:
        return self._paths[module]

    @contextmanager
    def loaded(self, module: nn.Module, weights_of: nn.Module | None = None) -> Iterator[None]:
        """In fp32. `weights_of` has the same shapes, and lends it those of the checkpoint."""
        blank, path = module.state_dict(), self._paths[weights_of or module]
        stored = self.checkpoint.read_under(path, list(blank))
        if wrong := [name for name, like in blank.items() if name not in stored or stored[name].shape != like.shape]:
            raise Unsupported(f"the checkpoint has nothing for transformers' {path}.{wrong[0]}")
        dtypes = {name: torch.float32 if like.is_floating_point() else like.dtype for name, like in blank.items()}
        module.load_state_dict({name: stored[name].to(self._device, dtypes[name]) for name in blank}, assign=True)
        try:
            yield
        finally:
            module.load_state_dict(blank, assign=True)

    def embed(self, batches: list[Tensor]) -> list[tuple[Tensor, list[Arguments]]]:
        """For each batch of tokens [B, T]: the first layer's rows, and what the model hands each layer beside them."""
        found = []
        with self.loaded(self._model.get_input_embeddings()):
            for tokens in batches:
                with self._without_layers() as calls, patched(self.final_norm, "forward", lambda rows: rows):
                    self._decoder(input_ids=tokens.to(self._device), use_cache=False)
                found.append((calls[0][0], [arguments for _, arguments in calls]))
        return found

    def logits(self, normed: Tensor) -> Tensor:
        """By the model's own forward pass, which may scale or cap them. The head must be loaded."""
        rows = normed.to(self._device)[None]
        with self._without_layers(), patched(self.final_norm, "forward", lambda _: rows):
            return self._model(inputs_embeds=rows, use_cache=False).logits[0]

    def with_head(self) -> Any:
        is_tied = self._model.config.get_text_config().tie_word_embeddings
        return self.loaded(self._model.get_output_embeddings(), self._model.get_input_embeddings() if is_tied else None)

    @contextmanager
    def _without_layers(self) -> Iterator[list[tuple[Tensor, Arguments]]]:
        calls: list[tuple[Tensor, Arguments]] = []

        def pass_on(hidden_states: Tensor, *others: Any, **named: Any) -> Tensor:
            calls.append((hidden_states, (others, named)))
            return hidden_states

        with ExitStack() as undo:
            for layer in self.layers:
                undo.enter_context(patched(layer, "forward", pass_on))
            yield calls

    def _make_tables(self) -> None:
        """Buffers that no checkpoint holds, such as the rotary frequencies, as transformers' loader makes them."""
        for module in self._model.modules():
            if not module._non_persistent_buffers_set:
                continue
            for name in module._non_persistent_buffers_set:
                if (buffer := getattr(module, name)) is not None:
                    setattr(module, name, torch.empty_like(buffer, device=self._device))
            self._model._init_weights(module)


def norms_of(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if "Norm" in type(child).__name__]


def _returns_pair(block: Any) -> bool:
    """Some give their router's scores too."""
    rows = torch.zeros(1, 1, block.experts.config.hidden_size, device="meta")
    with patched(block.experts, "forward", _unchanged):
        try:
            return isinstance(block(rows), tuple)
        except (NotImplementedError, RuntimeError, TypeError):  # it needs values, or more than rows
            return False


def _unchanged(hidden_states: Tensor, *_: Any, **named: Any) -> Tensor:
    return hidden_states
