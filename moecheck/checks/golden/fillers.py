"""Judging the rows that fill a batch. Each repeats a prompt, so it has a twin: that prompt's own row at that size.

They stay out of the statistics of a batch size, where one ruined row would be lost among the rest, and one near-tie
would count once for every copy. Each is judged alone.
"""

from moecheck.causes import Cause
from moecheck.checks.golden.replies import GATE, Reply, between, decode_against_prefill
from moecheck.compare.gating import MAX_TOP_CHANGED, Limits
from moecheck.compare.limits import Limit
from moecheck.compare.verdict import CheckResult, Finding, SideBySide

# Of a batch size's limits. One row's margin and tail are at most those of a group that holds it, but its means are of
# fewer tokens. Its median may be of one token, and is not gated. docs/checks.md has what healthy rows use of these.
ROW_MULTIPLES = {"tie": 1, "tail_kl": 1, "trimmed_kl": 4, "chosen_shift": 2, "top_changed": 2}
MAX_ROWS_SHOWN = 4


def judge_fillers(result: CheckResult, fillers: list[Reply], replies: list[Reply], own_limits: Limits) -> None:
    twins, limits = {reply.place: reply for reply in replies}, row_limits(own_limits)
    wrong = [(row, excess) for row in fillers if (excess := _excess(row, twins[row.place], limits))]
    if not wrong:
        return
    first, excess = wrong[0]
    count = "1 row that fills a batch is" if len(wrong) == 1 else f"{len(wrong)} rows that fill a batch are"
    sizes = sorted({row.batch_size for row, _ in wrong})
    message = f"{count} wrong. {excess} ({first.title})."
    result.findings.append(Finding(message, Cause.DEPENDS_ON_BATCH_SIZE, token_counts=sizes))
    result.metrics["wrong_rows"] = [row.title for row, _ in wrong]
    for row, _ in wrong[:MAX_ROWS_SHOWN]:
        result.texts.append(SideBySide(row.title, row.prompt, row.text, twins[row.place].text, ("twin", "filler")))


def row_limits(own_limits: Limits) -> Limits:
    limits = {}
    for name, multiple in ROW_MULTIPLES.items():
        limit = own_limits[name]
        origin = limit.origin if multiple == 1 else f"{multiple} x {limit.origin}, for one row"
        limits[name] = Limit(multiple * limit.value, origin)
    if limits["top_changed"].value > MAX_TOP_CHANGED:
        limits["top_changed"] = Limit(MAX_TOP_CHANGED, "the cap for one row")
    return limits


def _excess(filler: Reply, twin: Reply, limits: Limits) -> str | None:
    """The twin tells only up to the token where the two diverge. Prefill tells of every token."""
    distances = {"the same prompt in another row": between([(twin, filler)])}
    if filler.prefill is not None:
        distances["prefill on the same tokens"] = decode_against_prefill([filler])
    for other, distance in distances.items():
        for excess in GATE.excesses(distance, limits).values():
            return f"Against {other}, the {excess}"
    return None
