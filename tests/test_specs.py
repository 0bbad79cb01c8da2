"""Finding a model's spec: ours, a recipe's, or an installed package's."""

import json
import sys

import checkpoints
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from moecheck.architectures import find_spec
from moecheck.architectures.lookup import built_in
from moecheck.errors import UsageError

V3 = {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
PACKAGE = """
from moecheck.architectures import MoeSpec

def spec(config):
    return MoeSpec(top_k=config["num_experts_per_tok"], renormalize={renormalize})
"""


@pytest.fixture
def unknown(monkeypatch):
    """Takes a model_type out of those that moecheck knows."""
    return lambda model_type: monkeypatch.delitem(built_in(), model_type)


@pytest.fixture
def audit(moecheck, model, tmp_path):
    def run(kind, architecture=None, *flags):
        recipe = {"target": {"model": str(model(kind)), "architecture": architecture}, "audit": {"max_tokens": 8}}
        (tmp_path / "own.yaml").write_text(yaml.safe_dump(recipe))
        return moecheck("audit", "own.yaml", "--layers", "2", "--json", *flags)

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    def package(model_type, code):
        (info := tmp_path / "site/own_spec-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: own-spec\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[moecheck.architectures]\n{model_type} = own_spec:spec\n")
        (info.parent / "own_spec.py").write_text(code)
        monkeypatch.syspath_prepend(info.parent)

    yield package
    sys.modules.pop("own_spec", None)


def test_an_unknown_model_type_is_refused_with_a_spec_that_then_passes(audit, unknown):
    unknown("glm4_moe")
    refused = audit("glm4_moe")
    assert refused.code == 2 and "no spec for model_type 'glm4_moe'" in refused.json["error"]
    advised = yaml.safe_load(refused.json["error"].split("`")[1])["architecture"]
    passed = audit("glm4_moe", advised)
    assert passed.code == 0 and "block" in passed.check("audit")["metrics"]["claims"]
    assert passed.json["target"]["requested"]["architecture"] == advised


def test_the_other_checks_need_no_spec(moecheck, model, unknown):
    unknown("mixtral")
    assert moecheck("run", "--model", model(), "--only", "golden", "--no-baseline", "--allow-garbled").code == 0


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "qwen3_7_moe", "num_experts_per_tok": 8, "norm_topk_prob": True}, "qwen3_moe"),
        ({"model_type": "acme", "num_experts_per_tok": 2}, "mixtral"),
        ({"model_type": "acme", "scoring_func": "sigmoid", **V3}, "deepseek_v3"),
        ({"model_type": "deepseek_v3_9", **V3}, "deepseek_v3"),
    ],
)
def test_the_nearest_spec_is_by_name_or_else_by_the_configs_keys(config, nearest):
    with pytest.raises(UsageError, match=f"like: {nearest}}}"):
        find_spec(config)


def test_a_recipe_can_state_a_whole_spec_and_it_is_believed(audit, unknown):
    unknown("qwen3_moe")
    assert audit("qwen3_moe", {"scoring": "softmax", "renormalize": False}).code == 0
    assert audit("qwen3_moe", {"scoring": "sigmoid", "renormalize": False}).causes("audit") == ["wrong routing"]


def test_a_router_that_is_not_where_the_spec_says_gives_no_verdict(audit):
    lost = audit("mixtral", {"names": {"router": "elsewhere.weight"}})
    assert lost.code == 125 and "no router for 8 experts" in lost.out
    stated = audit("mixtral", {"unknown_router": "it is new"})
    assert stated.code == 0 and [gap["part"] for gap in stated.check("audit")["gaps"] if gap["is_whole"]] == [
        "router",
        "block",
    ]


def test_a_tensor_with_no_place_in_the_spec_is_named_as_a_gap(audit):
    gaps = audit("qwen2_moe", {"names": {"shared_gate": []}}).check("audit")["gaps"]
    assert any(gap["is_whole"] and "shared_expert_gate.weight" in gap["reason"] for gap in gaps)


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        ({"like": "mixtrall"}, "Did you mean 'mixtral'?"),
        ({"renormalise": True}, "Did you mean 'renormalize'?"),
        ({"scoring": "tanh"}, "scoring is tanh"),
        ({"routed_scale": 0}, "routed_scale is 0"),
        ({"weight_on_input": True}, "needs a top_k of 1"),
        ({"names": {"routr": "gate.weight"}}, "names.routr"),
        ({"top_k": 99}, "top_k is 99"),
        ({"groups": 3}, "8 experts"),
        ({"like": "deepseek_v3"}, "config.json has no n_group"),
    ],
)
def test_a_wrong_spec_is_refused_with_its_cause(audit, architecture, words):
    refused = audit("mixtral", architecture)
    assert refused.code == 2 and words in refused.json["error"]


@pytest.mark.parametrize(("renormalize", "code"), [(False, 0), (True, 1)])
def test_an_installed_package_brings_a_spec(audit, unknown, install, renormalize, code):
    unknown("qwen3_moe")
    install("qwen3_moe", PACKAGE.format(renormalize=renormalize))
    assert audit("qwen3_moe").code == code


@pytest.mark.parametrize(
    ("code", "words"), [("import nothing_here", "raised"), ("spec = str", "must return a MoeSpec")]
)
def test_a_broken_package_is_named(audit, install, code, words):
    install("mixtral", code)
    refused = audit("mixtral")
    assert refused.code == 2 and "own_spec:spec" in refused.json["error"] and words in refused.json["error"]


def test_what_the_file_leaves_out_is_as_transformers_has_it(moecheck, model, tmp_path):
    with checkpoints.edited(model("deepseek_v3"), tmp_path / "silent"):
        config = json.loads((tmp_path / "silent/config.json").read_text())
        del config["routed_scaling_factor"], config["norm_topk_prob"]
        (tmp_path / "silent/config.json").write_text(json.dumps(config))
    check = moecheck("audit", "--model", "silent", "--layers", "2", "--json").check("audit")
    assert check["status"] == "pass" and "block" in check["metrics"]["claims"]


@pytest.mark.parametrize("flags", [["--random-weights"], []])
def test_kimi_k2_needs_no_remote_code(moecheck, model, tmp_path, small_calls, flags):
    code = {"AutoConfig": "configuration_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"}
    with checkpoints.edited(model("deepseek_v3"), tmp_path / "kimi"):
        checkpoints.edit_config(tmp_path / "kimi", model_type="kimi_k2", auto_map=code)
    assert moecheck("audit", small_calls, "--model", "kimi", *flags).code == 0


VALUES = st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.text(max_size=3) | st.lists(st.integers())
KEYS = st.sampled_from([*V3, "hidden_act", "scoring_func", "swiglu_limit", "mlp_layer_types", "num_experts"])


@given(st.sampled_from([*sorted(built_in()), "acme", None]), st.dictionaries(KEYS, VALUES))
def test_any_config_gives_a_spec_or_a_message(model_type, settings):
    try:
        assert find_spec(V3 | settings | {"model_type": model_type}).top_k
    except UsageError as error:
        assert "config.json" in str(error) or "no spec" in str(error)
