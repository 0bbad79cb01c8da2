"""What a metric's name tells, without importing lm-eval."""

import re

PER_ITEM = "per-item "  # before a metric that lm-eval does not compute as a mean over items
LOG_PERPLEXITY = "log perplexity"

_FRACTION = re.compile(r"acc|acc_(norm|bytes|all|mutual_info)|\w+_acc|exact_match|pass@\d+")
# lm-eval's registry, and names that mean one thing throughout the field.
_HIGHER_IS_BETTER = re.compile(r"accuracy|em|f1|mcc|likelihood|bleu|chrf(\+\+)?|rouge(1|2|L|Lsum)|math_verify")
_LOWER_IS_BETTER = re.compile(r"(log |word_|byte_)?perplexity|bits_per_byte|brier_score|ter|wer|cer")


def metric_of(key: str) -> str:
    """'per-item bleu,none' -> 'bleu'"""
    return key.partition(",")[0].removeprefix(PER_ITEM)


def known_direction(key: str) -> bool | None:
    """Whether higher is better, or None if the name does not tell."""
    metric = metric_of(key)
    if _FRACTION.fullmatch(metric) or _HIGHER_IS_BETTER.fullmatch(metric):
        return True
    if _LOWER_IS_BETTER.fullmatch(metric):
        return False
    return None


def is_fraction(key: str) -> bool:
    """Whether its scores lie between 0 and 1. Some tasks give F1 and ROUGE in percent, so those are left open."""
    return bool(_FRACTION.fullmatch(metric_of(key)))
