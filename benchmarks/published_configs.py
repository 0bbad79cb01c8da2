"""`audit --random-weights` on each config in a folder of models. It prints the figures of docs/architectures.md.

Each runs on transformers, or in vLLM if transformers refuses it and `vllm` is on PATH. It counts if the audit passes
with the whole block, and if the verdict names the format that the config gives the experts.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

from moecheck.cli import invoke
from moecheck.engines.model_files import ModelFiles


def audit(model: Path, engine: str, recipe: Path) -> tuple[int, dict]:
    flags = ["--model", model, "--engine", engine, "--random-weights", "--json", "--out", recipe.with_name(engine)]
    shutil.rmtree(recipe.with_name(engine), ignore_errors=True)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = invoke(["audit", str(recipe), *map(str, flags)])
    return code, json.loads(out.getvalue())


def row(model: Path, recipe: Path) -> tuple[bool, str]:
    engine = "transformers"
    code, verdict = audit(model, engine, recipe)
    if code == 2 and shutil.which("vllm"):
        engine = "vllm"
        code, verdict = audit(model, engine, recipe)
    if code:
        said = verdict.get("error") or [finding["message"] for finding in verdict["checks"][0]["findings"]]
        return False, f"| {model.name} | {engine} | | exit {code}: {said or verdict['checks'][0]['summary']} |"
    check, ran = verdict["checks"][0], verdict["target"]["ran"]
    is_whole = "block" in check["metrics"]["claims"]
    says_unquantized = any("unquantized" in note for note in ran["notes"])
    is_as_stated = ran["quant"] == ModelFiles(str(model), None).stored.quant and not says_unquantized
    state = "pass" if is_whole and is_as_stated else "SHORT"
    quant = "/".join(filter(None, (ran["quant"], ran["activations"])))
    return state == "pass", f"| {model.name} | {engine} | {quant} | {state}: {', '.join(check['metrics']['parts'])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each with a config.json")
    parser.add_argument("--max-tokens", type=int, help="of a call; default: the audit's own sizes")
    args = parser.parse_args()
    passed = 0
    print("| config | engine | weights/activations | audit |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.yaml")
        recipe.write_text(json.dumps({"audit": {"max_tokens": args.max_tokens}}))
        for model in args.folders:
            has_passed, line = row(model, recipe)
            passed += has_passed
            print(line, flush=True)
    print(f"\n{passed} of {len(args.folders)} pass with the whole block.")
    sys.exit(passed < len(args.folders))


if __name__ == "__main__":
    main()
