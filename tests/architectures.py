"""Tries a tiny model of every causal-LM architecture that uses transformers' experts interface.

python tests/architectures.py    # rewrites docs/architectures.md
"""

import contextlib
import io
import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tiny
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moecheck.cli import invoke

PAGE = Path(__file__).parents[1] / "docs/architectures.md"
HEADER = """\
# Architectures

`python tests/architectures.py` wrote this page with transformers {version}. It builds a tiny random model of each
causal language model that uses transformers' experts interface, and runs it in fp32 on a CPU with `grouped_mm`. An
architecture works if `audit` and `golden` pass, and if the audit then names the layer, the expert and the cause of
`--inject scale` (one expert's output times 1.03). No trained checkpoint is run here.

{working} of {total} work. Any other model is exit 2, with the reason.

| `model_type` | result | what the audit checks |
|---|---|---|
"""


@dataclass(frozen=True)
class Outcome:
    result: str  # "works", "refused" or "BROKEN"
    note: str = ""


def model_types():
    """With those whose class the Auto table lacks."""
    classes, found = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "@use_experts_implementation" in (code := path.read_text(encoding="utf-8")):
            own = set(re.findall(r"^class (\w+)\(", code, re.MULTILINE))
            listed = {kind for kind, name in classes.items() if name in own}
            found |= listed or {path.parent.name for name in own if name.endswith("ForCausalLM")}
    # A multimodal configuration wraps the text model's, which is the one that is built here.
    return sorted(kind for kind in found if f"{kind}_text" not in found)


def moecheck(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = invoke([*map(str, arguments), "--device", "cpu", "--json"])
    return code, json.loads(out.getvalue())


def try_out(kind, folder):
    (folder / "recipe.yaml").write_text("audit: {max_tokens: 65}")
    model = [folder / "recipe.yaml", "--model", tiny.save(kind, folder / kind)]
    checks = ["--only", "audit,golden", "--no-baseline", "--allow-garbled", "--out", folder / "sound"]
    code, verdict = moecheck("run", *model, *checks)
    if code == 2:
        return Outcome("refused", verdict["error"].replace(f"{folder / kind} ({kind})", "It"))
    if code != 0:
        return Outcome("BROKEN", str(verdict.get("error") or [c for c in verdict["checks"] if c["status"] != "pass"]))
    layer = verdict["target"]["ran"]["moe_layers"][-1]
    _, faulty = moecheck("audit", *model, "--inject", f"scale:layer={layer},expert=3", "--out", folder / "faulty")
    found = [(f.get("layers"), f.get("experts"), f["cause"]) for check in faulty["checks"] for f in check["findings"]]
    if found != [([layer], [3], "scaled x1.03")]:
        return Outcome("BROKEN", f"the fault was reported as {found}")
    parts = verdict["checks"][0]["metrics"]["parts"]
    borrowed = "; its gate or norm is borrowed" if "own gate or norm" in str(verdict) else ""
    return Outcome("works", ", ".join(parts) + borrowed)


def page(outcomes):
    working = sum(outcome.result == "works" for outcome in outcomes.values())
    header = HEADER.format(version=transformers.__version__, working=working, total=len(outcomes))
    return header + "".join(f"| `{kind}` | {outcome.result} | {outcome.note} |\n" for kind, outcome in outcomes.items())


if __name__ == "__main__":
    outcomes = {}
    for kind in model_types():
        with tempfile.TemporaryDirectory() as folder:
            outcomes[kind] = try_out(kind, Path(folder))
        print(kind, outcomes[kind].result, outcomes[kind].note, flush=True)
    PAGE.write_text(page(outcomes), encoding="utf-8")
    sys.exit(any(outcome.result == "BROKEN" for outcome in outcomes.values()))
