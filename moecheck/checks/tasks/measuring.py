"""Running a task item by item, with lm-eval's prompts, filters and metrics."""

import io
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from moecheck.checks.garble import detect
from moecheck.checks.tasks.data import data_label
from moecheck.checks.tasks.definition import load_tasks
from moecheck.checks.tasks.metrics import gated_metric, item_scores
from moecheck.checks.tasks.model import Answer, EngineLM
from moecheck.config.recipe import BUILTIN_DATA, Recipe
from moecheck.engines.protocol import Engine, GenerateRequest
from moecheck.engines.serving import scoring_obstacle
from moecheck.errors import Unsupported, UsageError, describe
from moecheck.progress import Advance, progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest

ITEMS_BETWEEN_LOOKS = 8
SECONDS_BETWEEN_LOOKS = 5  # at most, while items finish: a look is also when the run is saved
ARTICLE_TOKENS = 924


@dataclass
class Item:
    id: str
    task: Any
    instances: list[Any]  # lm-eval's requests: one for a generation, one for each choice
    request: GenerateRequest | None = None


class TaskPlan:
    def __init__(self, name: str, recipe: Recipe, engine: Engine) -> None:
        self._name, self._engine, self._settings = name, engine, recipe.task(name)
        self._model = EngineLM(engine, recipe, self._settings)
        tasks = load_tasks(name, self._settings)
        self._items = [item for task in tasks for item in self._items_of(task, is_grouped=len(tasks) > 1)]
        if not all(item.request for item in self._items) and (obstacle := scoring_obstacle(engine)):
            raise Unsupported(obstacle.partition(";")[0])
        settings, first, request = self._settings, tasks[0], self._items[0].request
        label = data_label(Path(name).name, settings.data)
        protocol = CheckProtocol(
            settings={
                "tokenizer": engine.tokenizer.fingerprint,
                "data": "built-in" if settings.data == BUILTIN_DATA else "hub or local files",
                "task version": (first.config.metadata or {}).get("version"),
                "shots": first.config.num_fewshot or 0,
                **settings.model_dump(include={"fixed_shots", "chat", "sampling"}),
                "chat_template_args": recipe.chat_template_args if settings.chat else {},
                "reasoning_end": recipe.reasoning_end,
                "max_tokens": request.max_tokens if request else None,
                "stop": list(request.stop) if request else None,
            },
            items={item.id: self._fingerprint(item) for item in self._items},
        )
        gate = settings.model_dump(include={"allowed_drop", "expect"}) | gated_metric(name, tasks, settings.metric)
        self.header = CheckHeader(kind="task", protocol=protocol, gate=gate, about={"label": label})

    def measure(self, into: Measurement) -> Iterator[None]:
        """Items that `into` has already, from a run that broke off, are not run again."""
        finished = {record["id"]: record for record in into.records}
        pending = [item for item in self._items if item.id not in finished]
        next_look, looked = len(finished) + ITEMS_BETWEEN_LOOKS, time.monotonic()
        # A batch's replies finish late and together, so progress is counted in tokens.
        work = sum(item.request.max_tokens if item.request else 1 for item in pending)
        try:
            with progress(self._name, work) as advance:
                for record in chain(self._generate(pending, advance), self._score(pending, advance)):
                    finished[record["id"]] = record
                    is_due = len(finished) >= next_look or time.monotonic() - looked > SECONDS_BETWEEN_LOOKS
                    if is_due and len(finished) < len(self._items):
                        self._store(finished, into)
                        yield
                        # Looks thin out, so that their cost stays in proportion to the items.
                        next_look = len(finished) + max(ITEMS_BETWEEN_LOOKS, len(finished) // 16)
                        looked = time.monotonic()
        finally:
            self._store(finished, into)
        yield

    def _store(self, finished: dict[str, dict[str, Any]], into: Measurement) -> None:
        """Only the items up to the first gap are judged: those that finish first are short, and no fair sample."""
        into.records = [finished[item.id] for item in self._items if item.id in finished]
        into.header.complete = len(into.records) == len(self._items)
        into.header.about["in_order"] = sum(1 for _ in takewhile(lambda item: item.id in finished, self._items))

    def measure_noise(self, measured: Measurement) -> None:
        """A paired test takes its noise from the items that flip."""

    def _generate(self, pending: list[Item], advance: Advance) -> Iterator[dict[str, Any]]:
        items = [item for item in pending if item.request]
        requests = [item.request for item in items if item.request]
        for index, answer in self._model.answer(requests, advance) if requests else ():
            yield self._graded(items[index], [answer.graded]) | _describe_reply(items[index], answer)

    def _score(self, pending: list[Item], advance: Advance) -> Iterator[dict[str, Any]]:
        items = [item for item in pending if not item.request]
        for start in range(0, len(items), ITEMS_BETWEEN_LOOKS):
            chunk = items[start : start + ITEMS_BETWEEN_LOOKS]
            results = iter(self._model.likelihoods([instance for item in chunk for instance in item.instances]))
            advance(len(chunk))
            for item in chunk:
                responses = [next(results) for _ in item.instances]
                yield self._graded(item, responses) | {"finite": not np.isnan(responses).any()}

    def _graded(self, item: Item, responses: list[Any]) -> dict[str, Any]:
        for instance, response in zip(item.instances, responses, strict=True):
            instance.resps = [response]
        item.task._instances = item.instances
        item.task.apply_filters()
        scores: dict[str, float] = {}
        for filter_name in item.instances[0].filtered_resps:
            filtered = [instance.filtered_resps[filter_name] for instance in item.instances]
            values = item.task.process_results(item.instances[0].doc, filtered)
            scores |= {f"{name},{filter_name}": score for name, score in item_scores(item.task, values).items()}
        return {"id": item.id, "scores": scores}

    def _items_of(self, task: Any, is_grouped: bool) -> list[Item]:
        by_doc = defaultdict(list)
        for instance in self._build_instances(task):
            by_doc[instance.doc_id].append(instance)
        items = [
            Item(f"{task.task_name}/{doc}" if is_grouped else str(doc), task, part) for doc, part in by_doc.items()
        ]
        if task.OUTPUT_TYPE == "generate_until":
            for item in items:
                item.request = self._model.generate_request(item.instances[0])
        return items

    def _build_instances(self, task: Any) -> list[Any]:
        settings = self._settings
        if self._name == "rouge":
            task.config.doc_to_text = self._shortened_article
        chat = {
            "apply_chat_template": True,
            "fewshot_as_multiturn": True,
            "chat_template": self._model.apply_chat_template,
        }
        try:
            with redirect_stderr(io.StringIO()):  # its own progress bar
                task.build_all_requests(limit=settings.limit, **chat if settings.chat else {})
        except UsageError:
            raise
        except Exception as error:  # a template that meets a missing field, or too few items for the shots
            raise UsageError(
                f"Cannot build the prompts of {self._name} ({describe(error)}). Check its data and shots."
            ) from error
        return task.instances

    def _shortened_article(self, doc: dict[str, str]) -> str:
        tokenizer = self._engine.tokenizer
        tokens = tokenizer.encode(doc["article"], add_special_tokens=False)
        return (
            tokenizer.decode(tokens[:ARTICLE_TOKENS]) if len(tokens) > ARTICLE_TOKENS else doc["article"]
        ) + " TL;DR:"

    def _fingerprint(self, item: Item) -> str:
        given = [item.request.prompt] if item.request else [instance.args for instance in item.instances]
        return digest([given, item.task.doc_to_target(item.instances[0].doc)])


def _describe_reply(item: Item, answer: Answer) -> dict[str, Any]:
    """Garbling is judged now, since the snapshot keeps no prompt."""
    generation = answer.generation
    return {
        "reply": answer.text,
        "tokens": len(generation.tokens),
        "cut_off": generation.finish == "length",
        "empty": not answer.graded.strip(),
        "garbled": detect(answer.graded, item.instances[0].args[0]) if answer.graded.strip() else [],
        "finite": generation.finite,
    }
