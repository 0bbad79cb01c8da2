"""Scoring the probes, and for a baseline also how far rounding alone moves those scores."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from moecheck.checks.probes import TOP_K, Probe, probe_batches, requests, short_window, widest_window
from moecheck.checks.protocol import LONG_PROBE, TEXT_WINDOW
from moecheck.checks.replay import long_probe
from moecheck.checks.replay.scores import SHORT_CONTEXT, UNSTEADY, Comparison, noise_between
from moecheck.compare.divergence import to_arrays
from moecheck.compare.limits import NOISE_MULTIPLE, Scale, as_dithered
from moecheck.compare.precision import arithmetic
from moecheck.config.recipe import Recipe
from moecheck.engines.protocol import Dithering, Engine, scoring_unsupported_reason
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest

AFTER_LOAD = "replay-after-load"
MAX_DITHERS = 4
MAX_UNSTEADY_SHARE = 0.05


class ReplayPlan:
    """After load, the probes are scored again: some faults appear only once a server has had traffic."""

    def __init__(self, recipe: Recipe, engine: Engine, after_load: bool = False) -> None:
        if unsupported_reason := scoring_unsupported_reason(engine):
            raise Unsupported(unsupported_reason)
        self._recipe, self._engine = recipe, engine
        settings = {"tokenizer": engine.tokenizer.fingerprint, "probes": recipe.replay.probes, "top_k": TOP_K}
        ran = engine.ran()
        self.header = CheckHeader(
            kind="replay",
            protocol=CheckProtocol(settings=settings),
            gate={"max_mean_kl": recipe.replay.max_mean_kl},
            about={"layers": ran.moe_layers or None, "experts": ran.experts or None},
            repeats="replay" if after_load else None,
        )
        self._choose_probes(widest_window(engine), long_probe.is_due(recipe.replay, engine))

    def follow(self, baseline: CheckHeader) -> None:
        engine = self._engine
        window = min(baseline.about.get(TEXT_WINDOW, short_window(engine)), widest_window(engine))
        has_long_probe = LONG_PROBE in baseline.protocol.items
        if has_long_probe and not long_probe.fits(engine):
            self.header.about[SHORT_CONTEXT] = engine.context_length
            has_long_probe = False
        self._choose_probes(window, has_long_probe)

    def measure(self, into: Measurement) -> Iterator[None]:
        """It is judged only as a whole: one batch may hold all the tokens that rounding moves far."""
        self._score_all("replay", into)
        into.header.complete = True
        yield

    def measure_noise(self, measured: Measurement) -> None:
        if self.header.repeats:
            return
        if isinstance(self._engine, Dithering) and self._engine.can_dither():
            measured.header.noise = self._response_to_rounding(self._engine, measured)
        with self._engine.varied() as how:
            again = self._score_again()
        measured.header.noise = {"how": how, **noise_between(measured, again), **measured.header.noise}

    def _choose_probes(self, window: int, has_long_probe: bool) -> None:
        self._batches = probe_batches(self._recipe, self._engine, window)
        if has_long_probe:
            self._batches.append([long_probe.make(self._engine)])
        self.header.protocol.items = {probe.id: digest(probe.tokens) for batch in self._batches for probe in batch}
        self.header.about[TEXT_WINDOW] = window

    def _response_to_rounding(self, engine: Dithering, measured: Measurement) -> dict[str, Any]:
        """Dither until no new unsteady token turns up. Each is judged as a run would be, by those known before it."""
        far = Scale(arithmetic(self._engine.ran())).floor("tail_kl").value / NOISE_MULTIPLE
        unsteady: dict[str, list[int]] = {}
        kls = []
        for seed in range(MAX_DITHERS):
            with engine.dithered(seed):
                comparison = Comparison(measured, self._score_again(), {UNSTEADY: unsteady})
            kls.append(comparison.kl)
            known, unsteady = unsteady, _worst_places(comparison.places, np.max(kls, axis=0), far)
            if unsteady == known:
                break
        response = as_dithered(comparison.gated())
        return response | {UNSTEADY: unsteady} if response else {}

    def _score_again(self) -> Measurement:
        again = Measurement(self.header)
        self._score_all("replay, again", again)
        return again

    def _score_all(self, title: str, into: Measurement) -> None:
        with progress(title, sum(len(probe.tokens) for batch in self._batches for probe in batch)) as advance:
            for batch in self._batches:
                self._score(batch, into)
                advance(sum(len(probe.tokens) for probe in batch))

    def _score(self, batch: list[Probe], into: Measurement) -> None:
        decode = self._engine.tokenizer.decode
        for probe, scores in zip(batch, self._engine.score(requests(batch), TOP_K, trace=True), strict=True):
            likeliest = [decode([token]) for token in scores.logprobs.top_ids[:, 0].tolist()]
            start = probe.first - 1  # of the tokens that are stored: the first one's logits are the first scores
            tokens = [decode([token]) for token in probe.tokens[start:]]
            into.records.append({"id": probe.id, "start": start, "tokens": tokens, "likeliest": likeliest})
            into.arrays |= to_arrays(probe.id, scores.logprobs)
            if scores.trace:
                into.arrays |= {f"{probe.id}/{name}": array for name, array in vars(scores.trace).items()}


def _worst_places(places: list[tuple[str, int]], kl: np.ndarray, far: float) -> dict[str, list[int]]:
    """By probe, the positions with a KL over `far`. Of too many, the worst."""
    bound = max(far, np.quantile(kl, 1 - MAX_UNSTEADY_SHARE))
    positions = defaultdict(list)
    for index in np.flatnonzero(kl > bound):
        id, position = places[index]
        positions[id].append(position)
    return dict(positions)
