"""Print how often the garble detector flags garbled and healthy texts.

A file is JSON Lines. A row holds "text", "garbled" and optionally "prompt" and "kind"; rates are given in all and for
each kind. A row with "healthy_text" is a faulty reply beside its healthy baseline. Rows of GSM8K ("question",
"answer"), of summaries ("article") and of a baseline's tasks ("reply") are healthy.

Folders are sampled for healthy text: chunks of source files and documents, unfenced, and messages of gettext
catalogues. Each chunk of code is also fenced with one Chinese token put in at random, which makes it garbled.
"""

import argparse
import gettext
import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moecheck.checks.garble import detect

CODE = {".py", ".c", ".h", ".cu", ".cuh", ".js", ".sh", ".pl", ".pm"}
DOCUMENTS = {".md", ".rst", ".tex", ".log", ".csv"}
STRAY_TOKENS = ["极", "的", "厨房", "走开", "数据", "我们", "速度", "开奖", "一个", "极速赛车"]
CHUNK_LINES = 15
MIN_MESSAGE_CHARS = 40


class Sample(NamedTuple):
    group: str
    text: str
    prompt: str = ""
    baseline: str | None = None
    kind: str = ""


def row_samples(row: dict[str, Any]) -> Iterator[Sample]:
    prompt = row.get("prompt", "")
    if "healthy_text" in row:
        yield Sample("garbled", row["text"], prompt)
        yield Sample("garbled, with baseline", row["text"], prompt, row["healthy_text"])
        yield Sample("healthy", row["healthy_text"], prompt)
    elif "answer" in row:
        yield Sample("healthy", row["answer"], row["question"])
    elif "article" in row:
        yield Sample("healthy", row["article"])
    elif "reply" in row:
        yield Sample("healthy", row["reply"])
    else:
        yield Sample("garbled" if row["garbled"] else "healthy", row["text"], prompt, kind=row.get("kind", ""))


def file_samples(path: Path) -> Iterator[Sample]:
    with path.open(encoding="utf-8") as lines:
        for line in filter(str.strip, lines):
            yield from row_samples(json.loads(line))


def chunk_samples(path: Path, source: random.Random) -> Iterator[Sample]:
    try:
        lines = path.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeDecodeError):
        return
    start = source.randrange(max(1, len(lines) - CHUNK_LINES))
    chunk = "\n".join(lines[start : start + CHUNK_LINES])[:2000]
    borders = [match.start() for match in re.finditer(r"\b", chunk)]
    if not borders:
        return
    prompt = "Show me that part of the file."
    if path.suffix in DOCUMENTS:
        yield Sample("healthy documents", chunk, prompt)
        return
    yield Sample("healthy code, unfenced", chunk, prompt)
    at = source.choice(borders)
    damaged = f"```{path.suffix[1:]}\n{chunk[:at]}{source.choice(STRAY_TOKENS)}{chunk[at:]}\n```"
    yield Sample("garbled code, English prompt", damaged, prompt)
    yield Sample("garbled code, Chinese prompt", damaged, "请给出这部分代码。")


def catalogue_samples(path: Path, source: random.Random) -> Iterator[Sample]:
    try:
        with path.open("rb") as file:
            catalogue = vars(gettext.GNUTranslations(file))["_catalog"]
    except (OSError, ValueError, IndexError):
        return
    messages = [text for key, text in catalogue.items() if key and len(text) >= MIN_MESSAGE_CHARS]
    for text in source.sample(messages, min(len(messages), 8)):
        latin = all(character < "\u0370" or "\u1e00" <= character < "\u2100" for character in text)
        yield Sample("healthy translations, Latin script" if latin else "healthy translations, other scripts", text)


def folder_samples(folder: Path, files: int, source: random.Random) -> Iterator[Sample]:
    """Sample at most `files` files of each suffix."""
    by_suffix: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*.*")):
        by_suffix.setdefault(path.suffix, []).append(path)
    for suffix in sorted(by_suffix.keys() & {*CODE, *DOCUMENTS, ".mo"}):
        read = catalogue_samples if suffix == ".mo" else chunk_samples
        for path in source.sample(by_suffix[suffix], min(files, len(by_suffix[suffix]))):
            yield from read(path, source)


def report(name: str, samples: Iterable[Sample], show_errors: bool) -> None:
    flags: dict[str, list[bool]] = {}
    for sample in dict.fromkeys(samples):
        reasons = detect(sample.text, sample.prompt, sample.baseline)
        flags.setdefault(sample.group, []).append(bool(reasons))
        if sample.kind:
            flags.setdefault(f"{sample.group}, {sample.kind}", []).append(bool(reasons))
        if show_errors and bool(reasons) == sample.group.startswith("healthy"):
            print(f"  {sample.group} {reasons}: {sample.prompt[-80:]!r} -> {sample.text[:400]!r}")
    for group, flagged in sorted(flags.items()):
        print(f"{name}: {group}: flagged {sum(flagged)} of {len(flagged)} ({sum(flagged) / len(flagged):.2%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="JSON Lines files, or folders to sample")
    parser.add_argument("--errors", action="store_true", help="print each text that was judged wrongly")
    parser.add_argument("--files", type=int, default=1000, help="how many files of each suffix to sample in a folder")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    source = random.Random(arguments.seed)
    for path in arguments.paths:
        samples = folder_samples(path, arguments.files, source) if path.is_dir() else file_samples(path)
        report(path.name, samples, arguments.errors)


if __name__ == "__main__":
    main()
