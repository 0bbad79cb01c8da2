"""Finding what a wrong reply needs: other requests, a cached prefix, sampling, length or a used server."""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from moecheck.checks import rescoring
from moecheck.checks.serving import faults
from moecheck.checks.serving.examining import LONG_PROMPT
from moecheck.checks.serving.records import Record
from moecheck.checks.serving.traffic import GREEDY, SHORT_REPLY, Traffic, Wave
from moecheck.compare.likelihood import Allowance
from moecheck.engines.traffic import Reply, Request

DOUBT = 0.01  # a condition is named if chance would keep the request right without it less often than this
MAX_CONTROL_TOKENS, MAX_CONTROL_REPEATS = 1500, 12
FEW_IN_FLIGHT, INTERRUPTIONS = 3, 24
SHORTEST = 8
RESOLUTION = 1 / 16  # of a length
ONSET_OF_HARM = 0.4  # of its limit: the harm grows with the length, and the fault is known to be there
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed")

Sent = tuple[Request, Reply, Record]
Send = Callable[[Wave], list[Sent]]


@dataclass(frozen=True)
class Trigger:
    requests: list[Request]  # that show the fault
    conditions: list[str] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class Trial:
    requests: list[Request]
    tokens: int
    wrong_tokens: int  # 0 unless the trial fails as a whole


class Narrowing:
    def __init__(self, send: Send, traffic: Traffic, allowance: Allowance, alpha: float, crowd: int) -> None:
        self._send, self._traffic, self._allowance, self._alpha, self._crowd = send, traffic, allowance, alpha, crowd

    def of_context(self, request: Request, reply: Reply) -> Trigger:
        def cut_to(length: int) -> Request:
            return Request(request.id, {"prompt": reply.prompt_tokens[-length:], "max_tokens": 1, **GREEDY})

        def is_harmed(length: int) -> bool:
            records = [record for _, _, record in self._send(_alone(cut_to(length)))]
            return bool(faults.harmed_by_context(records, ONSET_OF_HARM))

        # The whole prompt is kept, since a shorter one may be within the limit.
        whole = [cut_to(len(reply.prompt_tokens))]
        if is_harmed(LONG_PROMPT):
            return Trigger(whole, [f"in prompts of {LONG_PROMPT} tokens, the shortest that are tested"])
        unseen, seen = _bisect(LONG_PROMPT, len(reply.prompt_tokens), is_harmed)
        return Trigger(whole, [f"in long prompts: not yet at {unseen:,} tokens, and from {seen:,}"])

    def of_tokens(self, wrong: Sent, right_earlier: Request | None) -> Trigger:
        """`right_earlier` is one of the traffic's first requests, whose reply was right."""
        request = wrong[0]
        if (alone := self._try(_alone(request))).wrong_tokens:
            return self._when_alone(wrong, alone, right_earlier)
        for attempt in (self._after_its_prefix, self._beside_arrivals, self._in_a_crowd):
            trial, condition = attempt(request)
            if not trial.wrong_tokens:
                continue
            if self._stays_right(_uncached(request), trial):
                return Trigger(trial.requests, [condition], "Alone and uncached, the same request is right.")
            break
        return Trigger([request], note="It is too rare to be narrowed down by repeating one request.")

    def _when_alone(self, wrong: Sent, alone: Trial, right_earlier: Request | None) -> Trigger:
        request, reply, record = wrong
        note = "It needs no other request and no cached prefix."
        if right_earlier and _is_dense(again := self._try(_alone(right_earlier))):
            note = "A request that was right at the start is now wrong too, alone and uncached."
            return Trigger(again.requests, ["once the server has been under load"], note)
        conditions: list[str] = []
        if "sampled" in record["features"]:
            greedy = replace(request, body={k: v for k, v in request.body.items() if k not in SAMPLING_FIELDS} | GREEDY)
            is_right = self._stays_right(greedy, alone)
            if is_right is None:
                return Trigger([request], note=note)
            if is_right:
                return Trigger([request], [f"when sampling ({record['draw']})"], f"{note} Greedy, it is right.")
            request = greedy
        if reply.tokens and (shorter := self._shorter(request, reply, record)):
            request, conditions = shorter
        return Trigger([request], conditions, note)

    def _shorter(self, request: Request, reply: Reply, record: Record) -> tuple[Request, list[str]] | None:
        """The sequence up to its first wrong token is the prompt, and is cut from the front."""
        likelihood = record["likelihood"]
        places = zip(likelihood["places"], likelihood["margins"], strict=True)
        first = next(place for place, margin in places if margin > self._allowance.tie)
        # From a little before it, so that the wrong token is decoded and not prefilled.
        sequence = reply.prompt_tokens + reply.tokens[: max(first - SHORT_REPLY // 4, 0)]

        def cut_to(length: int) -> Request:
            return Request(request.id, {"prompt": sequence[-length:], "max_tokens": SHORT_REPLY, **GREEDY})

        def is_wrong(length: int) -> bool:
            return bool(self._try(_alone(cut_to(length))).wrong_tokens)

        if not _is_dense(whole := self._try(_alone(cut_to(len(sequence))))):
            return None
        if len(sequence) <= SHORTEST or not self._stays_right(cut_to(SHORTEST), whole):
            return cut_to(SHORTEST), []
        right, wrong = _bisect(SHORTEST, len(sequence), is_wrong)
        ends = f"right to {right + SHORT_REPLY:,} tokens, and wrong by {wrong + SHORT_REPLY:,}"
        return cut_to(len(sequence)), [f"in long sequences: {ends}"]

    def _after_its_prefix(self, request: Request) -> tuple[Trial, str]:
        request = _uncached(request)
        first = replace(request, id=f"{request.id}, first", body={**request.body, "max_tokens": 1})
        self._send(Wave([first], 1))
        trial = self._try(Wave([request], 1))
        return replace(trial, requests=[first, request]), "when its prefix is cached"

    def _beside_arrivals(self, request: Request) -> tuple[Trial, str]:
        others = list(map(_uncached, self._traffic.interruptions(INTERRUPTIONS)))
        trial = self._try(Wave([_uncached(request), *others], FEW_IN_FLIGHT))
        return trial, "while other requests arrive, in steps that mix prefill and decode"

    def _in_a_crowd(self, request: Request) -> tuple[Trial, str]:
        trials: dict[int, Trial] = {}

        def is_wrong(size: int) -> bool:
            trials[size] = self._try(Wave(self._traffic.crowd(size), size))
            return bool(trials[size].wrong_tokens)

        if not is_wrong(self._crowd):
            return trials[self._crowd], ""
        right, wrong = _bisect(1, self._crowd, is_wrong)
        return trials[wrong], f"with many requests at once: right with {right:,}, and wrong with {wrong:,}"

    def _stays_right(self, request: Request, wrong: Trial) -> bool | None:
        """For so long that it cannot have `wrong`'s rate of wrong tokens. None: that would take too long."""
        needed = wrong.tokens * (DOUBT ** (-1 / wrong.wrong_tokens) - 1)
        if needed > MAX_CONTROL_TOKENS:
            return None
        tokens = 0
        for _ in range(MAX_CONTROL_REPEATS):
            if (control := self._try(_alone(request))).wrong_tokens:
                return False
            if (tokens := tokens + control.tokens) >= needed:
                return True
        return None

    def _try(self, wave: Wave) -> Trial:
        """One far token counts here, since the fault is known to be there."""
        records = [record for _, _, record in self._send(wave)]
        replies = list(map(rescoring.written, faults.likelihoods(records).values()))
        has_far_token = any(reply.beyond(self._allowance.steps[1].margin) for reply in replies)
        is_wrong = has_far_token or faults.with_unlikely_tokens(records, self._allowance, self._alpha)
        wrong_tokens = sum(reply.beyond(self._allowance.tie) for reply in replies) if is_wrong else 0
        return Trial(wave.requests, sum(reply.tokens for reply in replies), wrong_tokens)


def sampling_only(wrong: Sequence[Record], records: Sequence[Record]) -> bool:
    """Whether all wrong replies were sampled, and too many for chance, given how few of all tokens were."""
    tokens = {True: 0, False: 0}
    for record in records:
        tokens["sampled" in record["features"]] += record.get("likelihood", {}).get("tokens", 0)
    share = tokens[True] / (tokens[True] + tokens[False])
    return all("sampled" in record["features"] for record in wrong) and share ** len(wrong) < DOUBT


def _is_dense(trial: Trial) -> bool:
    """More than a stray token, which any trial may get."""
    return trial.wrong_tokens > 2


def _uncached(request: Request) -> Request:
    return replace(request, cache_key=uuid.uuid4().hex)


def _alone(request: Request) -> Wave:
    return Wave([_uncached(request)], 1)


def _bisect(right: int, wrong: int, is_wrong: Callable[[int], bool]) -> tuple[int, int]:
    while wrong - right > max(1, RESOLUTION * right):
        middle = min(max(round(math.sqrt(right * wrong)), right + 1), wrong - 1)
        if is_wrong(middle):
            wrong = middle
        else:
            right = middle
    return right, wrong
