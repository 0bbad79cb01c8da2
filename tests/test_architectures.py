import re

import architectures
import pytest
from marks import slow_except

# With their own ways: no Auto class, no gate, a state-space layer, a norm after the experts.
UNUSUAL = ["mistral4", "nemotron_h", "ergo"]
MUST_WORK = {
    "mixtral",
    "deepseek_v2",
    "deepseek_v3",
    "exaone_moe",
    "qwen3_moe",
    "gpt_oss",
    "glm4_moe",
    "olmoe",
    *UNUSUAL,
}
DOCUMENTED = dict(re.findall(r"^\| `(\w+)` \| (works|refused|BROKEN) ", architectures.PAGE.read_text(), re.MULTILINE))


def test_the_page_lists_every_architecture_and_enough_of_them_work():
    working = {kind for kind, result in DOCUMENTED.items() if result == "works"}
    assert list(DOCUMENTED) == architectures.model_types() and "BROKEN" not in DOCUMENTED.values()
    assert len(working) >= 40 and working >= MUST_WORK


@pytest.mark.parametrize("kind", slow_except(["nemotron_h"], DOCUMENTED))
def test_an_architecture_does_what_the_page_says(kind, tmp_path):
    outcome = architectures.try_out(kind, tmp_path)
    assert f"| `{kind}` | {outcome.result} | {outcome.note} |" in architectures.PAGE.read_text(), outcome.note
