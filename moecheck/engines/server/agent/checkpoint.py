"""The checkpoint that a server runs, as the oracle reads it. With --layers, the server starts on a cut-down copy."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from moecheck.causes import Cause
from moecheck.config.target import SeededTarget, Target
from moecheck.engines.auditing import NONE_QUANTIZED, RANDOM_WEIGHTS
from moecheck.engines.model_files import ModelFiles, local_folder
from moecheck.engines.server.connection import Connection
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.ran import Ran
from moecheck.supervision.scratch import scratch_folder

if TYPE_CHECKING:  # these import torch, which a server without an agent does not need
    from moecheck.architectures import MoeSpec
    from moecheck.engines.server.agent.seeding import SeededModel
    from moecheck.formats.experts import StoredExperts


class ServedCheckpoint:
    def __init__(self, target: Target, connection: Connection, lifetime: ExitStack) -> None:
        self._target, self._connection, self._lifetime = target, connection, lifetime
        self.numbers: Sequence[int] = ()  # of --layers
        self.cut_weights: list[Path] = []  # the files of those layers alone, which the server starts on
        self.keeps_cut_weights = False
        self._only_ignored_layers = False  # the checkpoint quantizes experts, but none of --layers
        self._seeded_experts: list[StoredExperts] = []

    def layer_to_seed(self) -> int:
        quantized = self._seeded.first_quantized_layer
        return self._seeded.usual_layers[0] if quantized is None else quantized

    def keep_only(self, layers: Sequence[int]) -> None:
        """Before the server starts."""
        self.numbers = sorted(layers)
        if self._target.url:
            return
        from moecheck.agent_client.memory import share_for_server

        folder, is_seeded = self._temporary_folder(), isinstance(self._target, SeededTarget)
        if is_seeded:
            with progress("writing random weights"):
                self._seeded_experts = self._seeded.write(self.numbers, folder)
            stored, quantizes_any = self._seeded_experts, self._seeded.first_quantized_layer is not None
        else:
            from moecheck.formats.cutting import write_layers

            files = ModelFiles(self._target.model, self._target.revision, self._target.architecture)
            checkpoint, stored = files.checkpoint()
            write_layers(checkpoint, stored, self.numbers, files.path, folder, files.spec.cut)
            quantizes_any = any(layer.has_scheme for layer in stored)
        kept = [layer for layer in stored if layer.number in self.numbers]
        self._only_ignored_layers = quantizes_any and not any(layer.has_scheme for layer in kept)
        self.cut_weights = list(folder.glob("*.safetensors"))
        weight_bytes = sum(path.stat().st_size for path in self.cut_weights)
        share = share_for_server(weight_bytes)
        self._connection.start_on(folder, is_seeded, share, is_traced=self.keeps_cut_weights)

    def number_of(self, servers_number: int) -> int | None:
        """A cut-down copy counts its layers from 0."""
        if not self.cut_weights:
            return servers_number
        return dict(enumerate(self.numbers)).get(servers_number)

    def delete_cut_weights(self) -> None:
        """Once the server has loaded them, since only a trace reads them again. Gigabytes take seconds."""
        if self.keeps_cut_weights:
            return
        background = self._lifetime.enter_context(ThreadPoolExecutor(1))
        for path in self.cut_weights:
            background.submit(path.unlink)

    def noted_in(self, ran: Ran) -> Ran:
        if self._only_ignored_layers and self._target.quant == "none":
            mismatches = [mismatch for mismatch in ran.mismatches if mismatch.cause != Cause.LEFT_UNQUANTIZED]
            ran = ran.model_copy(update={"mismatches": mismatches, "notes": [*ran.notes, NONE_QUANTIZED]})
        return ran.model_copy(update={"notes": [*ran.notes, RANDOM_WEIGHTS]}) if self._seeded_experts else ran

    @cached_property
    def layers(self) -> list["StoredExperts"]:
        if self._seeded_experts:
            return self._seeded_experts
        files = self._connection.dialect.files
        if not (files and _is_here(files.name, files.revision)):
            raise Unsupported("the checkpoint's safetensors files are not on this machine")
        return files.checkpoint()[1]

    @property
    def spec(self) -> "MoeSpec":
        if self._seeded_experts:
            return self._seeded.spec
        assert self._connection.dialect.files
        return self._connection.dialect.files.spec

    def drafters_layers(self, own_checkpoint: str | None) -> tuple[list["StoredExperts"], "MoeSpec"]:
        from moecheck.formats.experts import find_drafting_experts

        if own_checkpoint is None:
            return find_drafting_experts(self.layers), self.spec
        if not _is_here(own_checkpoint, None):
            raise Unsupported("the drafter's safetensors files are not on this machine")
        files = ModelFiles(own_checkpoint, None)
        _, layers = files.checkpoint()
        return find_drafting_experts(layers) or layers, files.known_spec or self.spec

    def as_target(self) -> Target:
        """The model that the server has loaded."""
        files = self._connection.dialect.files
        assert files
        alike = self._target.model_dump(include={"architecture", "trust_remote_code"})
        if self.cut_weights:
            return Target(model=str(self.cut_weights[0].parent), device="cpu", **alike)
        return Target(model=files.name, revision=files.revision, device="cpu", **alike)

    @cached_property
    def _seeded(self) -> "SeededModel":
        from moecheck.engines.server.agent.seeding import SeededModel

        return SeededModel(self._target, self._temporary_folder())

    def _temporary_folder(self) -> Path:
        return self._lifetime.enter_context(scratch_folder("layers"))


def _is_here(model: str, revision: str | None) -> bool:
    folder = local_folder(model, revision)
    return bool(folder and any(folder.glob("*.safetensors")))
