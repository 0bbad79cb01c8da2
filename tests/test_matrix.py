"""From a recipe's matrix to cells. No model is run."""

import pickle

import pytest
import yaml

from moecheck.config.loading import parse_recipe
from moecheck.errors import UsageError
from moecheck.nightly.cells import plan_cells

MATRIX = """
target: {model: org/moe}
matrix:
  backend: [eager, grouped_mm]
  quant: [none, fp8]
  include:
    - {engine: vllm, backend: triton, tp: [1, 2]}
  exclude:
    - {backend: eager, quant: fp8}
    - {tp: 2, quant: none}
  overrides:
    - where: {engine: vllm}
      target: {server: {env: {TOKEN: hunter2}}}
      timeout: 60
  expect_unavailable: [{tp: 2}]
"""


def cells_of(text, **flags):
    return {cell.name: cell for cell in plan_cells(parse_recipe(yaml.safe_load(text)), flags, ["run", "r.yaml"])}


def test_axes_are_crossed_with_inclusions_and_exclusions():
    cells = cells_of(MATRIX)
    assert [name.removeprefix("org/moe ") for name in cells] == [
        *("transformers eager none", "transformers grouped_mm none", "transformers grouped_mm fp8"),
        *("vllm triton none", "vllm triton fp8", "vllm triton fp8 tp2"),
    ]
    assert [cell.allowance.timeout for cell in cells.values()] == [7200] * 3 + [60] * 3
    assert [name for name, cell in cells.items() if cell.expected_unavailable] == ["org/moe vllm triton fp8 tp2"]


def test_the_false_alarm_budget_is_for_the_whole_night():
    assert sum(cell.recipe.false_alarm_budget for cell in cells_of(MATRIX).values()) == pytest.approx(0.01)


def test_a_servers_settings_go_to_its_own_cells_alone():
    for name, cell in cells_of(MATRIX).items():
        assert (b"hunter2" in pickle.dumps(cell)) == ("vllm" in name)
        assert "hunter2" not in " ".join(cell.command)


def test_a_flag_overrides_every_cell():
    assert {cell.axes["quant"] for cell in cells_of(MATRIX, quant="none").values()} == {"none"}
    assert len(cells_of(MATRIX, quant="none")) == 3


def test_a_model_of_the_matrix_keeps_its_own_dtype_and_either_spelling_picks():
    assert [cell.axes["dtype"] for cell in cells_of("matrix: {model: [a/b, c/d]}").values()] == [None, None]
    assert len(cells_of("matrix: {dtype: [bf16, fp32], exclude: [{dtype: bfloat16}]}")) == 1


@pytest.mark.parametrize(
    ("matrix", "phrase"),
    [
        ({"backend": ["eager"], "exclude": [{"backend": "eagre"}]}, "Did you mean 'eager'"),
        ({"backend": ["eager"], "exclude": [{"backend": "eager"}]}, "no cell"),
        ({"backend": ["eager"], "expect_unavailable": [{}]}, "names no axis"),
        ({"backends": ["eager"]}, "Did you mean 'backend'"),
        ({"backend": ["/a/k.py:f", "/b/k.py:f"]}, "both be called"),
        ({axis: list(range(1, 1000)) for axis in ("model", "backend", "tp", "ep")}, "limit is 2,000"),
        ({"overrides": [{"where": {"tp": 1}, "target": {"trust_remote_code": True}}]}, "--trust-remote-code"),
    ],
)
def test_a_wrong_matrix_is_refused(matrix, phrase):
    with pytest.raises(UsageError, match=phrase):
        plan_cells(parse_recipe({"matrix": matrix}), {}, [])
