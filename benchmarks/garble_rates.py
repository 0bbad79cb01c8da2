"""Print how often the garble detector flags garbled and healthy texts.

Each file is JSON Lines. A row holds "text", "garbled" and optionally "prompt". A row with "healthy_text" is a faulty
reply beside its healthy baseline. Rows of GSM8K ("question", "answer") and of summaries ("article") are healthy.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moecheck.checks.garble import detect


class Sample(NamedTuple):
    group: str
    text: str
    prompt: str = ""
    baseline: str | None = None


def samples(row: dict[str, Any]) -> Iterator[Sample]:
    prompt = row.get("prompt", "")
    if "healthy_text" in row:
        yield Sample("garbled", row["text"], prompt)
        yield Sample("garbled, with baseline", row["text"], prompt, row["healthy_text"])
        yield Sample("healthy", row["healthy_text"], prompt)
    elif "answer" in row:
        yield Sample("healthy", row["answer"], row["question"])
    elif "article" in row:
        yield Sample("healthy", row["article"])
    else:
        yield Sample("garbled" if row["garbled"] else "healthy", row["text"], prompt)


def report(path: Path, show_errors: bool) -> None:
    flags: dict[str, list[bool]] = {}
    with path.open(encoding="utf-8") as lines:
        distinct = dict.fromkeys(sample for line in lines if line.strip() for sample in samples(json.loads(line)))
    for sample in distinct:
        reasons = detect(sample.text, sample.prompt, sample.baseline)
        flags.setdefault(sample.group, []).append(bool(reasons))
        if show_errors and bool(reasons) == (sample.group == "healthy"):
            print(f"  {sample.group} {reasons}: {sample.prompt[-80:]!r} -> {sample.text[:400]!r}")
    for group, flagged in sorted(flags.items()):
        print(f"{path.name}: {group}: flagged {sum(flagged)} of {len(flagged)} ({sum(flagged) / len(flagged):.2%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--errors", action="store_true", help="print each text that was judged wrongly")
    arguments = parser.parse_args()
    for path in arguments.files:
        report(path, arguments.errors)


if __name__ == "__main__":
    main()
