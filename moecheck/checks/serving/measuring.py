"""Sending the traffic round by round, and on a failure, finding and saving what triggers it."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path

from moecheck.causes import Cause
from moecheck.checks import corpus
from moecheck.checks.rescoring import Rescorer
from moecheck.checks.serving import faults
from moecheck.checks.serving.examining import LOGGED, Examiner
from moecheck.checks.serving.exchange import Template
from moecheck.checks.serving.judging import PROBLEMS
from moecheck.checks.serving.narrowing import Narrowing, Sent, Trigger, sampling_only
from moecheck.checks.serving.traffic import LOADS, Load, Traffic, Wave
from moecheck.compare.likelihood import ALLOWANCES, SERVING_SHARE
from moecheck.compare.precision import arithmetic
from moecheck.config.files import read_text
from moecheck.config.recipe import Recipe
from moecheck.config.requests import is_text_only
from moecheck.config.serving import ANY_TEMPLATE
from moecheck.engines.protocol import Engine
from moecheck.engines.traffic import ChatTokenizer, Request, TakesTraffic
from moecheck.errors import Unsupported
from moecheck.progress import progress
from moecheck.store.snapshot import CheckHeader, Measurement

TRIGGER_FILE = "serving-trigger.jsonl"
MAX_LOGGED_REPLY = 512  # tokens, for a request that sets no limit
SMALLEST_CROWD = 4
FILLERS_IN_FLIGHT = 8


class ServingPlan:
    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        if not isinstance(engine, TakesTraffic):
            raise Unsupported("it is for servers")
        self._recipe, self._settings, self._engine, self._server = recipe, recipe.serving, engine, engine
        self._logged = {LOGGED + each.name: each for each in corpus.logged_requests(recipe)}
        named = self._settings.chat_template
        self._template_source = read_text(Path(named)) if named and named != ANY_TEMPLATE else None
        self._alpha = SERVING_SHARE * recipe.false_alarm_budget
        self.header = CheckHeader(kind="serving")

    def measure(self, into: Measurement) -> Iterator[None]:
        """It is judged as a whole, after as many rounds as `seconds` asks for, or after the first with a fault."""
        ran, self._facts = self._engine.ran(), self._server.traffic_facts()
        self._allowance = ALLOWANCES[arithmetic(ran)]
        name, self._load = self._chosen_load(is_cpu=ran.device == "cpu")
        about = into.header.about = self._about(name)
        sent: list[Sent] = []
        deadline, cached = time.monotonic() + self._settings.seconds, 0
        for number in count():
            traffic = self._traffic(number)
            for wave in traffic.waves(self._logged_requests() if number == 0 else ()):
                about["most_in_flight"] = max(about["most_in_flight"], min(wave.in_flight, len(wave.requests)))
                sent += self._send(self._numbered(wave, number), "serving")
                into.records = [record for _, _, record in sent]
            if trigger := self._trigger(sent, traffic):
                self._save(*trigger, into)
                break
            unused = (self._facts.kv_cache_tokens or 0) - cached if self._settings.seconds else 0
            if time.monotonic() >= deadline and unused <= 0:
                break
            cached += self._fill(traffic, unused)
        if capacity := self._facts.kv_cache_tokens:
            about["kv_cache_uses"] = (cached + sum(record["positions"] for record in into.records)) / capacity
        into.header.complete = True
        yield

    def measure_noise(self, measured: Measurement) -> None:
        """It needs no baseline."""

    def _chosen_load(self, is_cpu: bool) -> tuple[str, Load]:
        by_default = "cpu" if is_cpu else "full"
        name = self._settings.load or ("light" if self._recipe.target.url else by_default)
        load = LOADS[name]
        max_position = self._settings.max_position or load.max_position
        return name, replace(load, max_position=max_position, has_seeds=load.has_seeds and not is_cpu)

    def _about(self, load: str) -> dict:
        return {
            "load": load,
            "is_rescored": self._facts.can_rescore,
            "may_rescore": self._server.may_rescore(),
            "most_in_flight": 0,
            "chat_refusal": self._facts.chat_refusal,
            "is_template_compared": bool(self._template and self._template.is_binding),
            "logged": len(self._logged),
            "logged_with_images": sum(not is_text_only(each.body) for each in self._logged.values()),
        }

    @cached_property
    def _template(self) -> Template | None:
        if not (self._facts.can_rescore and isinstance(tokenizer := self._engine.tokenizer, ChatTokenizer)):
            return None
        is_the_checkpoints = self._facts.follows_template and not self._settings.chat_template
        is_binding = bool(self._template_source) or (is_the_checkpoints and tokenizer.has_chat_template)
        return Template(tokenizer, self._template_source, is_binding)

    @cached_property
    def _examiner(self) -> Examiner:
        rescorer = Rescorer(self._server, self._allowance.tie)
        return Examiner(rescorer, self._template, self._settings.store_requests)

    def _traffic(self, number: int) -> Traffic:
        tokenizer = self._template.tokenizer if self._template else None
        seed = self._settings.seed + (number << 32)
        return Traffic(self._facts, tokenizer, self._load, seed, self._recipe.chat_template_args)

    def _logged_requests(self) -> list[Request]:
        """One with an image is left out: its tokens do not stand for it, and the server would fetch it."""
        key, limit = uuid.uuid4().hex, min(MAX_LOGGED_REPLY, (self._facts.context_length or 2**20) // 4)
        sendable = {id: each for id, each in self._logged.items() if is_text_only(each.body)}
        return [Request(id, {"max_tokens": limit, **each.body}, key) for id, each in sendable.items()]

    def _numbered(self, wave: Wave, number: int) -> Wave:
        if not number:
            return wave
        return replace(wave, requests=[replace(each, id=f"{each.id} of round {number + 1}") for each in wave.requests])

    def _send(self, wave: Wave, title: str = "narrowing the trigger") -> list[Sent]:
        with progress(title, 2 * len(wave.requests)) as advance:
            replies = self._server.send(wave.requests, wave.in_flight, advance)
            records = self._examiner.records(wave.requests, replies, advance)
        sent = list(zip(wave.requests, replies, records, strict=True))
        for request, reply, record in sent:
            if logged := self._logged.get(request.id):
                self._examiner.add_logged_response(record, request, reply, logged, self._engine.context_length)
        return sent

    def _fill(self, traffic: Traffic, tokens: int) -> int:
        """Returns the tokens that the KV cache has taken."""
        fillers = traffic.fillers(tokens)
        with progress("filling the KV cache", len(fillers)) as advance:
            replies = self._server.send(fillers, FILLERS_IN_FLIGHT, advance)
        return max(tokens, sum(reply.prompt_length for reply in replies))

    def _trigger(self, sent: list[Sent], traffic: Traffic) -> tuple[Cause, Trigger] | None:
        records = [record for _, _, record in sent]
        by_id = {each[2]["id"]: each for each in sent}
        crowd = max(min(self._facts.max_requests or self._load.crowd, self._load.crowd), SMALLEST_CROWD)
        narrowing = Narrowing(self._send, traffic, self._allowance, self._alpha, crowd)
        if harmed := faults.harmed_by_context(records):
            return Cause.CONTEXT_HARMS, narrowing.of_context(*by_id[harmed[0]["id"]][:2])
        if wrong := faults.with_unlikely_tokens(records, self._allowance, self._alpha):
            first = sent[0]
            is_right = (
                "likelihood" in first[2] and max(first[2]["likelihood"]["margins"], default=0) < self._allowance.tie
            )
            trigger = narrowing.of_tokens(by_id[wrong[0]["id"]], first[0] if is_right else None)
            if not trigger.conditions and sampling_only(wrong, records):
                trigger = replace(trigger, conditions=["when sampling"])
            return Cause.UNLIKELY_TOKENS, trigger
        for temperature in faults.temperatures(records, self._allowance, self._alpha):
            if temperature.is_wrong:
                sampled = [request for request, _, record in sent if "sampled" in record["features"]]
                return Cause.WRONG_TEMPERATURE, Trigger(sampled[: self._load.long_replies], ["when sampling"])
        for cause in PROBLEMS:
            if wrong := faults.with_problem(records, cause):
                return cause, Trigger([by_id[wrong[0]["id"]][0]])
        return None

    def _save(self, cause: Cause, trigger: Trigger, into: Measurement) -> None:
        lines = [json.dumps(dict(request.body)) + "\n" for request in trigger.requests]
        into.attachments[TRIGGER_FILE] = "".join(lines).encode()
        stated = {"cause": cause, "conditions": trigger.conditions, "note": trigger.note, "file": TRIGGER_FILE}
        into.header.about["trigger"] = stated
