"""An engine with no model behind it, so that a test of the whole pipeline takes milliseconds.

Its next-token logits are a fixed random table of the last token. Each precision adds its rounding, and a `Script`
says what else happens. It stands in for every engine: transformers traces its layers, and llama.cpp cannot score.
"""

import json
import zlib
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import yaml

from moecheck.engines import ENGINES
from moecheck.engines.protocol import Generation, LayerTrace, Logprobs, Scores
from moecheck.errors import KernelError, NoVerdict
from moecheck.store.ran import Ran

VOCABULARY, LAYERS, EXPERTS, EXPERTS_A_TOKEN = 256, 5, 32, 4
# The error of a logit, relative to the logits' spread.
ROUNDING = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 0.01, "int8": 0.02, "fp8": 0.03, "nvfp4": 0.1, "int4": 0.12}
CRASHES = {
    "kernel": lambda: KernelError("raised ValueError", layer=1, tokens=6),
    "server": lambda: NoVerdict("The server went away."),
    "bug": ZeroDivisionError,
}


@dataclass(frozen=True)
class Script:
    engine: str = "transformers"
    dtype: str = "float32"
    quant: str = "none"
    activations: str | None = None
    kv_cache: str | None = None
    is_checkpoint: bool = False  # the weights are stored in `quant`, and nobody passes --quant
    backend: str = "first"  # each one rounds in its own way
    spread: float = 3.0  # of the logits; 0.2 is a flat model
    error: float = 0.0  # of every logit, relative to their spread
    tail_error: float = 0.0  # in nats, of every token but the 20 likeliest
    ruined: bool = False  # no two calls have anything in common
    wrong_row: int | None = None  # of a batch that is decoded: its logits have `row_error`, relative to their spread
    row_error: float = 10.0
    rows_round_apart: bool = False  # each row of a batch rounds in its own way
    writes_nan: bool = False  # in tasks
    second_best: bool = False  # its sampler writes the second likeliest token
    spike: float = 0.0  # some tokens that are scored have their top logit lowered by this many nats
    spike_every: int = 100  # tokens, from the first on
    noisy_spike: float = 0.0  # the same, while noise is measured
    sensitivity: float = 1.0  # of the model to rounding
    unsteady_tokens: int = 0  # after each of the first so many tokens of the vocabulary, rounding decides everything
    dithers: bool = False
    device: str | None = None
    misrouted: tuple[int, ...] = ()  # layers in which a token's last expert is wrong
    misrouted_share: float = 1.0
    crash: tuple[str, str] | None = None  # in "score" or "decode", a key of CRASHES
    crash_after: int = 0  # calls that go well first
    notes: tuple[str, ...] = ()


def install(monkeypatch):
    for name in ENGINES:
        monkeypatch.setitem(ENGINES, name, __name__)


def write_recipe(script, **fields):
    """Writes the model's folder too, in the current one."""
    Path("model").mkdir(exist_ok=True)
    Path("model/script.json").write_text(json.dumps(asdict(script)))
    target = {"model": "model", "engine": script.engine, "dtype": script.dtype}
    if not script.is_checkpoint:
        target["quant"] = script.quant
    recipe = {"target": target, "checks": ["replay", "golden"], "allow_garbled": True, **fields}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    return "recipe.yaml"


def open_engine(target):
    script = Script(**json.loads(Path(target.model, "script.json").read_text()))
    return ScriptedEngine(script) if script.engine == "transformers" else ScriptedServer(script)


@lru_cache(maxsize=64)
def _normal(shape, *seed):
    return np.random.default_rng(zlib.crc32(repr(seed).encode())).standard_normal(shape, dtype=np.float32)


class Words:
    fingerprint, has_chat_template, start_token = "words", False, 0

    def encode(self, text, add_special_tokens=True):
        words = [zlib.crc32(word.encode()) % VOCABULARY for word in text.split()]
        return [self.start_token, *words] if add_special_tokens else words

    def decode(self, tokens):
        return "".join(f" w{token}" for token in tokens)

    def without_special_tokens(self, text):
        return text


class ScriptedEngine:
    tokenizer, context_length = Words(), 4096

    def __init__(self, script):
        self._script, self._backend, self._spike, self._calls = script, script.backend, script.spike, 0
        self._scored = 0

    def score(self, batch, top_k, trace=False):
        self._begin("score")
        scores = []
        for request in batch:
            tokens = np.array(request.tokens)
            before, after = tokens[request.first - 1 : -1], tokens[request.first :]
            logits = self._logits("prefill")[before]
            spiked = np.arange(-self._scored % self._script.spike_every, len(logits), self._script.spike_every)
            logits[spiked, logits[spiked].argmax(axis=1)] -= self._spike
            self._scored += len(logits)
            scores.append(Scores(_logprobs(logits, after, top_k), self._trace(before) if trace else None))
        return scores

    def decode_batch(self, batch, top_k):
        self._begin("decode")
        table = self._logits("decode")
        return [self._continue(request, self._in_row(table, row), top_k) for row, request in enumerate(batch)]

    def generate(self, requests, advance=None):
        for index, request in enumerate(requests):
            yield index, self.decode_batch([request], 1)[0]

    @contextmanager
    def varied(self):
        self._backend, self._spike = "varied", self._script.noisy_spike
        yield "another backend"
        self._backend = self._script.backend

    def can_dither(self):
        return self._script.dithers

    @contextmanager
    def dithered(self, seed):
        self._backend = f"dithered {seed}"
        yield
        self._backend = self._script.backend

    def ran(self):
        stated = ("device", "engine", "backend", "dtype", "quant", "activations", "kv_cache")
        shape = {"model": "model", "moe_layers": list(range(LAYERS)), "experts": EXPERTS}
        return Ran(**shape, **{name: getattr(self._script, name) for name in stated}, notes=list(self._script.notes))

    def close(self):
        pass

    def _begin(self, step):
        self._calls += 1
        if self._script.crash and self._script.crash[0] == step and self._calls > self._script.crash_after:
            raise CRASHES[self._script.crash[1]]()

    def _rounded(self, name, shape, path="prefill"):
        """Quantized weights are the same wherever one quantizer made them. All else rounds anew."""
        script = self._script
        quantizer = "checkpoint" if script.is_checkpoint else script.engine
        table = _normal(shape, name) + ROUNDING.get(script.quant, 0) * _normal(shape, name, script.quant, quantizer)
        anew = max(ROUNDING.get(part, 0) for part in (script.dtype, script.activations, script.kv_cache))
        noise = _normal(shape, name, script.engine, self._backend, path)
        rounded = table + script.sensitivity * anew * noise
        if name == "logits" and path == "prefill":
            rounded[1 : 1 + script.unsteady_tokens] = noise[1 : 1 + script.unsteady_tokens]
        return rounded

    def _logits(self, path):
        script, shape = self._script, (VOCABULARY, VOCABULARY)
        if script.ruined:
            return script.spread * _normal(shape, "ruined", self._calls)
        logits = self._rounded("logits", shape, path) + script.error * _normal(shape, "error")
        logits *= script.spread / np.hypot(1, script.error)
        if script.tail_error:
            # The tail's values change places, so that no top-20 list changes.
            rows, tail = np.arange(VOCABULARY)[:, None], np.argsort(-logits)[:, 20:]
            places = np.argsort(-logits[rows, tail] + script.tail_error * _normal(tail.shape, "tail"))
            logits[rows, tail] = np.take_along_axis(logits[rows, tail], places, axis=1)
        return logits

    def _in_row(self, table, row):
        script = self._script
        if row == script.wrong_row:
            return (table + script.row_error * script.spread * _normal(table.shape, "row")) / np.hypot(
                1, script.row_error
            )
        return self._logits(f"row {row}") if script.rows_round_apart else table

    def _continue(self, request, table, top_k):
        path = [request.prompt[-1]]
        for _ in range(request.max_tokens):
            path.append(int(table[path[-1]].argsort()[-2 if self._script.second_best else -1]))
        logprobs = _logprobs(table[path[:-1]], np.array(path[1:]), top_k)
        return Generation(path[1:], self.tokenizer.decode(path[1:]), "length", not self._script.writes_nan, logprobs)

    def _trace(self, tokens):
        ranked = np.argsort(-self._rounded("router", (VOCABULARY, LAYERS, EXPERTS))[tokens])
        routing = ranked[:, :, :EXPERTS_A_TOKEN].copy()
        wrong = tokens < self._script.misrouted_share * VOCABULARY
        for layer in self._script.misrouted:
            routing[wrong, layer, -1] = ranked[wrong, layer, EXPERTS_A_TOKEN:].min(axis=1)
        weights = np.ones((len(tokens), LAYERS, 2), np.float16)
        sketch = self._rounded("sketch", (VOCABULARY, LAYERS, 4))[tokens]
        return LayerTrace(np.sort(routing).astype(np.uint8), weights, sketch.astype(np.float16))


class ScriptedServer(ScriptedEngine):
    def start(self):
        pass

    def scoring_unsupported_reason(self):
        return "this server cannot score a text" if self._script.engine == "llamacpp" else None

    def logs(self):
        return {}

    def dry_run(self):
        return ""

    def _trace(self, tokens):
        return None


def _logprobs(logits, chosen, top_k):
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    ids = np.argsort(-logprobs)[:, :top_k]
    top = np.take_along_axis(logprobs, ids, axis=1).astype(np.float32)
    return Logprobs(ids.astype(np.int32), top, logprobs[np.arange(len(chosen)), chosen].astype(np.float32))
