"""Which replies are wrong, by cause. The judge and the search for a trigger both ask here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from moecheck.causes import Cause
from moecheck.checks import rescoring
from moecheck.checks.serving.records import Record, texts_of
from moecheck.checks.serving.traffic import CROWD
from moecheck.compare.likelihood import Allowance, excess, temperature_bound

# Healthy models do about as well on a text with more of it before, and far better if it repeats.
MAX_CONTEXT_LOSS, CONTEXT_SIGMAS = 1.0, 5
TOKENS_SHARE = 0.5  # of the check's false alarms. The temperature has the rest
ALL_SAMPLED = "all sampled replies"
TOKEN_ZERO = "!!!"  # what NaN logits write


@dataclass(frozen=True)
class Temperature:
    replies: str
    factor: float  # on the logits
    bound: float  # on its distance from 1

    @property
    def is_wrong(self) -> bool:
        return abs(self.factor - 1) > self.bound


def likelihoods(records: Sequence[Record]) -> dict[str, Record]:
    return {record["id"]: record["likelihood"] for record in records if "likelihood" in record}


def with_unlikely_tokens(records: Sequence[Record], allowance: Allowance, alpha: float) -> list[Record]:
    """From the worst on."""
    by_name = likelihoods(records)
    found = excess(list(map(rescoring.written, by_name.values())), allowance, TOKENS_SHARE * alpha)
    by_id = {record["id"]: record for record in records}
    return [by_id[name] for name in rescoring.wrong_replies(by_name, found)] if found else []


def harmed_by_context(records: Sequence[Record], share_of_limit: float = 1.0) -> list[Record]:
    """From the shortest on."""
    harmed = []
    for record in records:
        loss = record.get("context")
        if loss and loss["mean"] > share_of_limit * max(MAX_CONTEXT_LOSS, CONTEXT_SIGMAS * loss["stderr"]):
            harmed.append(record)
    return sorted(harmed, key=lambda record: record["positions"])


def collapsed(records: Sequence[Record]) -> list[Record]:
    """A crowd continues hundreds of fragments, and a healthy model may loop on one. It does not loop on token 0."""
    stuck = [record for record in records if record.get("is_stuck")]
    if len(stuck) == 1 and stuck[0]["id"].startswith(CROWD) and TOKEN_ZERO not in texts_of(stuck[0])["stuck"]:
        return []
    return stuck


def with_problem(records: Sequence[Record], cause: Cause) -> list[Record]:
    return [record for record in records if cause in record.get("problems", {})]


def temperatures(records: Sequence[Record], allowance: Allowance, alpha: float) -> list[Temperature]:
    """Of all sampled replies together, and then of those of each setting."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.get("likelihood", {}).get("temperature_variance"):
            groups[ALL_SAMPLED].append(record["likelihood"])
            groups[record["draw"]].append(record["likelihood"])
    half = (1 - TOKENS_SHARE) * alpha / 2
    estimates = []
    for name, group in groups.items():
        score, variance = (sum(each[key] for each in group) for key in ("temperature_score", "temperature_variance"))
        its_alpha = half if name == ALL_SAMPLED else half / (len(groups) - 1)
        estimates.append(Temperature(name, 1 + score / variance, temperature_bound(variance, allowance, its_alpha)))
    return estimates
