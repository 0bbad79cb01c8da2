"""Tries each spec against a tiny model of transformers' own code.

python tests/architectures.py    # rewrites the table of docs/architectures.md
"""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

import tiny
import transformers
from shrunk import shrunk_settings
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moecheck.architectures.lookup import built_in
from moecheck.cli import invoke
from moecheck.engines.model_files import ModelFiles

PAGE = Path(__file__).parents[1] / "docs/architectures.md"
HEADER = "| `model_type` | file | router | can have | not checked | was run in |\n|---|---|---|---|---|---|\n"
# transformers has no causal model of this name, so these get random weights, from a config of the other class.
FROM_A_CONFIG = {
    "deepseek_ref": "deepseek_v4",
    "kimi_k2": "deepseek_v3",
    "llama4_text": "llama4_text",
    "minimax_m3": "minimax_m3_vl_text",
    "qwen3_vl_moe_text": "qwen3_vl_moe_text",
    "step3p5": "step3p5",
    "step3p7": "step3p5",
}
NOT_ON_TRANSFORMERS = ("llama4_text",)
# Where else an audit has passed. The page says how.
SERVERS = {
    "vLLM": """cohere2_moe deepseek_v3 dots1 exaone_moe gemma4_text glm4_moe gpt_oss granitemoe granitemoeshared
        hunyuan_v1_moe lfm2_moe llama4_text mistral4 mixtral olmoe phimoe qwen2_moe qwen3_moe qwen3_next
        qwen3_vl_moe_text""",
    "vLLM's blocks": "deepseek_v4 kimi_k2 kimi_linear minimax_m3_vl_text nemotron_h step3p7",
    "SGLang": "glm4_moe granitemoe qwen3_moe",
}
FEATURES = {
    "clamp": lambda spec: isinstance(spec.limit, float) or spec.limit_after_activation,
    "capped gate": lambda spec: spec.gate_cap,
    "weight on the input": lambda spec: spec.weight_on_input,
    "token ids": lambda spec: spec.names.token_table,
    "latent experts": lambda spec: spec.names.input_projection,
    "norms": lambda spec: spec.names.input_norm or spec.names.expert_norm,
}


def model_types():
    """Of the causal models that use transformers' experts interface, with those whose class the Auto table lacks."""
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


def write_config(kind, folder):
    like = FROM_A_CONFIG[kind]
    config = transformers.AutoConfig.for_model(like, **shrunk_settings(like, tiny.COMMON))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"model_type": kind}))
    return folder


def try_out(kind, folder):
    """Its row. The model must pass, with no gap that its spec does not state, and a faulty expert must be placed."""
    (folder / "recipe.yaml").write_text("audit: {max_tokens: 65}")
    saved = write_config(kind, folder / kind) if kind in FROM_A_CONFIG else tiny.save(kind, folder / kind)
    model, spec = [folder / "recipe.yaml", "--model", saved], ModelFiles(str(saved), None).spec
    if kind in NOT_ON_TRANSFORMERS:
        assert moecheck("audit", *model, "--random-weights", "--out", folder / "refused")[0] == 2
        return row(kind, spec)
    if kind in FROM_A_CONFIG:
        model += ["--random-weights", "--layers", 3]
        code, verdict = moecheck("audit", *model, "--out", folder / "sound")
    else:
        checks = ["--only", "audit,golden", "--no-baseline", "--allow-garbled", "--out", folder / "sound"]
        code, verdict = moecheck("run", *model, *checks)
    assert code == 0, verdict.get("error") or verdict["checks"]
    assert [gap["part"] for gap in verdict["checks"][0]["gaps"] if gap["is_whole"]] == unchecked_parts(spec)
    layer = verdict["target"]["ran"]["moe_layers"][-1]
    _, faulty = moecheck("audit", *model, "--inject", f"scale:layer={layer},expert=3", "--out", folder / "faulty")
    found = [(f.get("layers"), f.get("experts"), f["cause"]) for check in faulty["checks"] for f in check["findings"]]
    assert found == [([layer], [3], "scaled x1.03")]
    return row(kind, spec)


def unchecked_parts(spec):
    if spec.unknown_router:
        return ["router", "block"]
    return ["block"] if spec.unknown_block else []


def row(kind, spec):
    router = "sparse mixer" if spec.jitter is not None else spec.scoring
    router += " in fp32" * spec.fp32_logits
    reason = spec.unknown_router or spec.unknown_block
    engines = ["transformers"] * (kind not in NOT_ON_TRANSFORMERS)
    cells = [
        f"`{kind}`",
        built_in()[kind].__module__.rpartition(".")[2],
        "" if spec.unknown_router else router,
        ", ".join(name for name, has in FEATURES.items() if has(spec)),
        f"{' and '.join(unchecked_parts(spec))}: {reason}" if reason else "",
        ", ".join(engines + [server for server, kinds in SERVERS.items() if kind in kinds.split()]),
    ]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    rows = []
    for kind in sorted(built_in()):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(try_out(kind, Path(folder)))
        print(rows[-1], end="", flush=True)
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows), encoding="utf-8")
