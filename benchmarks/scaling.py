"""How time and memory grow with the number of items, on a tiny model; and the commands that need no model."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from processes import MOECHECK, Cost, cost_of

from moecheck.checks.garble import detect
from moecheck.checks.registry import read_snapshot
from moecheck.checks.tasks.word_problems import word_problems
from moecheck.config.files import PACKAGE, SHIPPED, read_records
from moecheck.store.folder import write_snapshot

GSM8K_ITEMS, ROUGE_ITEMS = 1319, 512


def time_items(scratch: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    model, recipe = tiny.save("qwen3_moe", scratch / "model"), scratch / "recipe.yaml"
    task = {"data": "builtin", "shots": 2, "fixed_shots": True, "max_tokens": 64}
    recipe.write_text(json.dumps({"checks": ["gsm8k"], "allow_garbled": True, "tasks": {"gsm8k": task}}))
    flags = [recipe, "--model", model, "--no-baseline", "--out", scratch / "run"]
    start, small, large = (cost_of([*MOECHECK, "run", *flags, "--limit", items]) for items in (1, 200, 2000))
    print(f"1 item: {start}\n200 items: {small}\n2000 items: {large}")
    print(f"  less the start-up, {(large.seconds - start.seconds) / (small.seconds - start.seconds):.1f} times as long")


def time_diff(scratch: Path) -> None:
    for label, write in (("snapshots", _write_snapshot), ("lm-eval samples", _write_samples)):
        small, large = (_cost_of_diff(write(scratch, times)) for times in (1, 10))
        print(f"diff of {label}: {small}\n  ten times the items: {large}")
        print(f"  {large.seconds / small.seconds:.1f} times the time, {large.resident / small.resident:.1f} the memory")


def _cost_of_diff(path: Path) -> Cost:
    cost = cost_of([*MOECHECK, "diff", path, path])
    assert cost.code == 0
    return cost


def _write_snapshot(scratch: Path, times: int) -> Path:
    """A shipped baseline, with its items repeated to the `full` recipe's numbers."""
    snapshot = read_snapshot(next(SHIPPED.glob("baselines/*/quick/float32-none")))
    for name, count in (("gsm8k", GSM8K_ITEMS * times), ("rouge", ROUGE_ITEMS * times)):
        task = snapshot.measurements[name]
        task.records = [task.records[n % len(task.records)] | {"id": str(n)} for n in range(count)]
        task.header.protocol.items = {str(n): f"{n:016x}" for n in range(count)}
    write_snapshot(snapshot, scratch / "full")
    return scratch / "full"


def _write_samples(scratch: Path, times: int) -> Path:
    """Generated word problems, logged as lm-eval logs gsm8k: with five shots, and once for each filter."""
    problems = word_problems(GSM8K_ITEMS * times, seed=0)
    shots = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in problems[:5])
    with (scratch / "samples.jsonl").open("w") as file:
        for name in ("strict-match", "flexible-extract"):
            for number, doc in enumerate(problems):
                arguments = {"gen_args_0": {"arg_0": f"{shots}Question: {doc['question']}\nAnswer:"}}
                sample = {"doc_id": number, "doc": doc, "arguments": arguments, "resps": [[doc["answer"]]]}
                print(json.dumps(sample | {"filter": name, "exact_match": float(number % 3 > 0)}), file=file)
    return scratch / "samples.jsonl"


def time_garble(scratch: Path) -> None:
    """Prose, and the shapes that make patterns backtrack: long runs, open brackets and quotes, random pieces."""
    prose = " ".join(record["article"] for record in read_records(PACKAGE / "data/articles.jsonl"))
    units = [
        prose,
        *"aA1 \n.(`\"'<\\的яĠ",
        "ab1",
        "Aa",
        "1,",
        "1.",
        "a ",
        "the ",
        "a的",
        "<s>",
        "<|",
        "[a",
        "http://",
        "- ",
    ]
    alphabets = ["ab", "0123456789 ,.", "()[]{},;.!?", "abcXYZ 的яα가", "ab \n`"]
    shapes = {repr(unit[:12]): lambda size, unit=unit: (unit * (size // len(unit) + 1))[:size] for unit in units}
    shapes |= {f"random {a!r}": lambda size, a=a: "".join(random.Random(0).choices(a, k=size)) for a in alphabets}
    seconds = {name: [_time_detect(make(size)) for size in (20_000, 200_000)] for name, make in shapes.items()}
    for name, (short, long) in sorted(seconds.items(), key=lambda item: item[1][1] / item[1][0]):
        print(f"garble, {name}: {long:.2f} s for 200,000 characters, {long / short:.1f} times that for a tenth")


def _time_detect(text: str) -> float:
    started = time.process_time()
    detect(text, "What is the answer?")
    return time.process_time() - started


def time_help(scratch: Path) -> None:
    print(f"--help: {min(cost_of([*MOECHECK, '--help']).seconds for _ in range(3)):.2f} s")


def main() -> None:
    parts = {"help": time_help, "diff": time_diff, "garble": time_garble, "items": time_items}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    chosen = parser.parse_args().part
    with tempfile.TemporaryDirectory() as folder:
        for name in [chosen] if chosen else parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
