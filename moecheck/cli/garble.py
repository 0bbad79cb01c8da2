from pathlib import Path
from typing import Annotated

import typer

from moecheck.cli import options as o
from moecheck.cli.exits import print_json

File = Annotated[Path, typer.Argument(help='Rows with "text" (and "id", "prompt"), lm-eval samples, or plain text.')]


def garble(file: File, as_json: o.Json = False) -> int:
    """Say which texts look like a broken model's."""
    from moecheck.checks.garble import detect
    from moecheck.checks.texts import read_texts
    from moecheck.reports.text import for_log, inert

    judged = [(text, detect(text.text, text.prompt)) for text in read_texts(file)]
    garbled = [(text, reasons) for text, reasons in judged if reasons]
    if as_json:
        print_json({"samples": [{"id": t.id, "garbled": bool(reasons), "reasons": reasons} for t, reasons in judged]})
    else:
        for text, reasons in garbled:
            print(for_log(inert(f"garbled {text.id} ({', '.join(reasons)}): {text.text[:80]!r}")))
        print(f"{len(garbled)} of {len(judged)} garbled")
    return 1 if garbled else 0
