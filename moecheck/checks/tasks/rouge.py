"""ROUGE as the `rouge` task scores it: no stemming, and for rougeLsum a sentence is a line."""

from collections.abc import Mapping, Sequence

from rouge_score.rouge_scorer import RougeScorer

SCORER = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=False)


def score_summary(doc: Mapping[str, str], results: Sequence[str]) -> dict[str, float]:
    return {name: score.fmeasure for name, score in SCORER.score(doc["highlights"], results[0]).items()}
