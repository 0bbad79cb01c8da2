"""Running a task item by item, with lm-eval's prompts, filters and metrics."""

import io
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from lm_eval.filters.selection import TakeFirstFilter

from moecheck.checks.garble import detect, is_stuck
from moecheck.checks.tasks.data import data_label
from moecheck.checks.tasks.definition import load_tasks
from moecheck.checks.tasks.expectation import validate_units
from moecheck.checks.tasks.gated_metrics import Directions, choose_metrics
from moecheck.checks.tasks.likelihood import TO_RESCORE, rescore
from moecheck.checks.tasks.metrics import group_directions, item_scores, task_directions, unscored_metrics
from moecheck.checks.tasks.model import Answer, EngineLM
from moecheck.checks.tasks.packages import refuse_if_missing
from moecheck.checks.tasks.seeds import lm_eval_seeds
from moecheck.checks.tasks.text_model import TextLM
from moecheck.config.recipe import BUILTIN_DATA, Recipe
from moecheck.engines.protocol import Engine, GenerateRequest, TakesText, scoring_unsupported_reason
from moecheck.engines.traffic import TakesTraffic
from moecheck.errors import Unsupported, UsageError, describe
from moecheck.progress import Advance, progress
from moecheck.store.snapshot import CheckHeader, CheckProtocol, Measurement, digest

ITEMS_BETWEEN_LOOKS = 8
SECONDS_BETWEEN_LOOKS = 5  # at most, while items finish: a look is also when the run is saved
ARTICLE_TOKENS = 924
TRIAL_REPLY = "0"
TRIAL_SECONDS = 2


@dataclass
class Item:
    id: str
    task: Any
    instances: list[Any]  # lm-eval's requests: one for a generation, one for each choice
    requests: list[GenerateRequest] = field(default_factory=list)  # none for log-likelihoods
    is_averaged: bool = False  # over its replies, of which the task's filter would grade only the first


class TaskPlan:
    def __init__(self, name: str, recipe: Recipe, engine: Engine) -> None:
        self._name, self._settings, self._engine = name, recipe.task(name), engine
        self._model = (TextLM if isinstance(engine, TakesText) else EngineLM)(engine, recipe, self._settings)
        with lm_eval_seeds():
            tasks = load_tasks(name, self._settings, recipe.confirm_run_unsafe_code)
        by_task = [self._items_of(task, is_grouped=len(tasks) > 1) for task in tasks]
        self._items = list(chain.from_iterable(by_task))
        if not self._items:
            raise UsageError(f"{name} has no items. Check its data, and the split that it tests on.")
        if not all(item.requests for item in self._items) and (reason := scoring_unsupported_reason(engine)):
            raise Unsupported(reason.partition(";")[0])

        self._require_repeats()
        self._require_graders()

        settings = self._settings
        directions = group_directions(name, [self._directions(items[0]) for items in by_task if items])
        gate = settings.model_dump(include={"allowed_drop", "rule_out", "expect"})
        gate |= choose_metrics(name, directions, [settings.metric] if settings.metric else [])
        validate_units(name, settings, gate["gated"])
        about: dict[str, Any] = {"label": data_label(Path(name).name, settings.data)}
        if isinstance(engine, TakesTraffic) and engine.may_rescore() and self.requests:
            about["is_rescored"] = True
        if not settings.metric:
            about["unscored"] = sorted({metric for task in tasks for metric in unscored_metrics(task)})
        with lm_eval_seeds():
            fingerprints = {item.id: self._fingerprint(item) for item in self._items}
        protocol = CheckProtocol(settings=self._protocol_settings(recipe, tasks[0]), items=fingerprints)
        self.header = CheckHeader(kind="task", protocol=protocol, gate=gate, about=about)

    @property
    def requests(self) -> list[GenerateRequest]:
        return [request for item in self._items for request in item.requests]

    def require_fit(self) -> None:
        for item in self._items:
            for request in item.requests[:1]:
                self._model.require_fit(len(request.prompt) + request.max_tokens, item.instances[0])

    def measure(self, into: Measurement) -> Iterator[None]:
        """Items that `into` has already, from a run that broke off, are not run again."""
        finished = {record["id"]: record for record in into.records}
        pending = [item for item in self._items if item.id not in finished]
        next_look, looked = len(finished) + ITEMS_BETWEEN_LOOKS, time.monotonic()
        # A batch's replies finish late and together, so progress is counted in tokens.
        work = sum(sum(request.max_tokens for request in item.requests) or 1 for item in pending)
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
            if self.header.about.get("is_rescored"):
                rescore(self._engine, finished, {item.id: item.requests[0] for item in self._items if item.requests})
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

    def _protocol_settings(self, recipe: Recipe, task: Any) -> dict[str, Any]:
        settings, request = self._settings, next(iter(self._items[0].requests), None)
        fields = {
            **self._model.prompt_settings(),
            "data": "built-in" if settings.data == BUILTIN_DATA else "hub or local files",
            "task version": (task.config.metadata or {}).get("version"),
            "shots": task.config.num_fewshot or 0,
            **settings.model_dump(include={"fixed_shots", "chat"}),
            "sampling": settings.sampling and settings.sampling.model_dump(exclude_none=True),
            "chat_template_args": recipe.chat_template_args if settings.chat else {},
            "reasoning_end": recipe.reasoning_end,
            "max_tokens": request.max_tokens if request else None,
            "stop": list(request.stop) if request else None,
        }
        # Left out for one reply an item, as it is in older baselines.
        if repeats := sorted({_describe_repeats(item) for item in self._items if len(item.requests) > 1}):
            fields["repeats"] = ", ".join(repeats)
        if settings.system_prompt:
            fields["system_prompt"] = settings.system_prompt
        return fields

    def _require_repeats(self) -> None:
        repeats = self._settings.repeats or 1
        if repeats == 1:
            return
        if not all(item.requests for item in self._items):
            raise UsageError(f"{self._name} scores given texts, which comes out the same each time. Remove `repeats`.")
        if any(len(item.requests) < repeats for item in self._items):
            raise UsageError(
                f"{self._name} decodes greedily, so its {repeats} repeats would be the same. "
                "Add `sampling: {temperature: 0.6}`, or remove `repeats`."
            )

    def _require_graders(self) -> None:
        """A task's own grading may import a package late, and for some items only."""
        deadline = time.monotonic() + TRIAL_SECONDS
        for item in self._items:
            if time.monotonic() > deadline:
                return
            if item.requests and callable(item.task.config.process_results):
                try:
                    _grade(item, [[TRIAL_REPLY]])
                except UsageError:
                    raise
                except Exception:  # it may be right to refuse so odd a reply
                    continue

    def _directions(self, item: Item) -> Directions:
        """Of the item's task. A metric's function may give several, as pass@1 and pass@8, which only a trial shows."""
        if not item.requests or callable(item.task.config.process_results):
            return task_directions(item.task, None)
        try:
            graded = _grade(item, [[TRIAL_REPLY]])
        except UsageError:
            raise
        except Exception as error:  # such as a filter that wants more repeats
            raise UsageError(
                f"Cannot grade a reply of {self._name} ({describe(error)}). Check its metrics and filters."
            ) from error
        return task_directions(item.task, {metric for values in graded.values() for metric in values})

    def _generate(self, pending: list[Item], advance: Advance) -> Iterator[dict[str, Any]]:
        draws = [(item, repeat) for item in pending for repeat in range(len(item.requests))]
        if not draws:
            return
        self._model.look_for_nan(draws[0][0].requests[0])
        unfinished: dict[str, dict[int, Answer]] = defaultdict(dict)
        for index, answer in self._model.answer([item.requests[repeat] for item, repeat in draws], advance):
            item, repeat = draws[index]
            unfinished[item.id][repeat] = answer
            if len(unfinished[item.id]) == len(item.requests):
                answers = [each for _, each in sorted(unfinished.pop(item.id).items())]
                described = _describe_replies(item, answers) | self._model.describe(answers)
                if self.header.about.get("is_rescored"):
                    described[TO_RESCORE] = answers[0].generation.tokens
                yield _record_of_replies(item, [each.graded for each in answers]) | described

    def _score(self, pending: list[Item], advance: Advance) -> Iterator[dict[str, Any]]:
        items = [item for item in pending if not item.requests]
        for start in range(0, len(items), ITEMS_BETWEEN_LOOKS):
            chunk = items[start : start + ITEMS_BETWEEN_LOOKS]
            results = iter(self._model.likelihoods([instance for item in chunk for instance in item.instances]))
            advance(len(chunk))
            for item in chunk:
                responses = [next(results) for _ in item.instances]
                yield _record(item, [[each] for each in responses]) | {"finite": not np.isnan(responses).any()}

    def _items_of(self, task: Any, is_grouped: bool) -> list[Item]:
        by_doc = defaultdict(list)
        for instance in self._build_instances(task):
            by_doc[instance.doc_id].append(instance)
        items = [
            Item(f"{task.task_name}/{doc}" if is_grouped else str(doc), task, part) for doc, part in by_doc.items()
        ]
        if task.OUTPUT_TYPE == "generate_until":
            self._model.encode_ahead([item.instances[0].args[0] for item in items])
            for item in items:
                item.requests = self._model.generate_requests(item.instances[0])
                item.is_averaged = bool(self._settings.repeats) and _takes_first(task)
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
            # Seeded for each task, so that its prompts do not depend on how many items those before it had.
            with lm_eval_seeds(), redirect_stderr(io.StringIO()):  # it has its own progress bar
                task.build_all_requests(
                    limit=settings.limit, system_instruction=settings.system_prompt, **chat if settings.chat else {}
                )
        except UsageError:
            raise
        except Exception as error:  # a template that meets a missing field, or too few items for the shots
            refuse_if_missing(self._name, error)
            raise UsageError(
                f"Cannot build the prompts of {self._name} ({describe(error)}). Check its data and shots."
            ) from error
        return task.instances

    def _shortened_article(self, doc: dict[str, str]) -> str:
        return self._model.first_tokens(doc["article"], ARTICLE_TOKENS) + " TL;DR:"

    def _fingerprint(self, item: Item) -> str:
        prompts = [request.prompt or item.instances[0].args[0] for request in item.requests[:1]]
        given = prompts or [instance.args for instance in item.instances]
        return digest([given, item.task.doc_to_target(item.instances[0].doc)])


def _grade(item: Item, responses: list[list[Any]]) -> dict[str, dict[str, Any]]:
    """lm-eval's metrics by filter. `responses` has for each instance all its repeats, or one that stands for all."""
    for instance, given in zip(item.instances, responses, strict=True):
        instance.resps = given if len(given) > 1 else given * (instance.repeats or 1)
    item.task._instances = item.instances
    try:
        with lm_eval_seeds():  # so that a score depends on the reply alone, and not on the order in which items finish
            item.task.apply_filters()
            return {
                name: item.task.process_results(
                    item.instances[0].doc, [each.filtered_resps[name] for each in item.instances]
                )
                for name in item.instances[0].filtered_resps
            }
    except (ImportError, LookupError) as error:
        refuse_if_missing(item.task.task_name, error)
        raise


def _takes_first(task: Any) -> bool:
    return any(isinstance(make(), TakeFirstFilter) for ensemble in task._filters for make in ensemble.filters)


def _record_of_replies(item: Item, replies: list[str]) -> dict[str, Any]:
    """For avg@k each reply comes first once. That changes nothing for a filter that reads them all, such as a vote."""
    if not item.is_averaged:
        return _record(item, [replies])
    by_key = defaultdict(list)
    for first in range(len(replies)):
        for key, score in _record(item, [replies[first:] + replies[:first]])["scores"].items():
            by_key[key].append(score)
    return {"id": item.id, "scores": {key: fmean(scores) for key, scores in by_key.items()}}


def _record(item: Item, responses: list[list[Any]]) -> dict[str, Any]:
    scores: dict[str, float] = {}
    for filter_name, values in _grade(item, responses).items():
        scores |= {f"{name},{filter_name}": score for name, score in item_scores(item.task, values).items()}
    return {"id": item.id, "scores": scores}


def _describe_repeats(item: Item) -> str:
    sampling = item.requests[0].sampling
    drawn = f" at temperature {sampling.temperature:g} and top_p {sampling.top_p:g}" if sampling else ""
    if sampling and sampling.top_k:
        drawn += f" and top_k {sampling.top_k}"
    if item.is_averaged:
        drawn += " (averaged)"
    return f"{len(item.requests)}{drawn}"


def _describe_replies(item: Item, answers: list[Answer]) -> dict[str, Any]:
    """The first stands for all in the paired tests. Garbling is judged now, since the snapshot keeps no prompt."""
    first, prompt = answers[0], item.instances[0].args[0]
    # The whole text: what is graded lacks the reasoning and the special tokens, where a model gets stuck too.
    stuck = (each.text for each in answers if is_stuck(each.text, prompt, each.generation.finish == "length"))
    return {
        "reply": first.text,
        "cut_off": first.generation.finish == "length",
        "empty": not first.graded.strip(),
        "garbled": detect(first.graded, prompt) if first.graded.strip() else [],
        "stuck": next(stuck, None),
    }
