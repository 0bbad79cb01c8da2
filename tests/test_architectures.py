import re

import architectures
import pytest
from marks import slow_except

from moecheck.architectures.lookup import built_in

TABLE = architectures.PAGE.read_text(encoding="utf-8").partition(architectures.HEADER)[2]


def test_every_model_of_transformers_has_a_spec_and_every_spec_a_row():
    assert {*architectures.model_types(), *architectures.FROM_A_CONFIG} == set(built_in())
    assert re.findall(r"^\| `(\w+)` ", TABLE, re.MULTILINE) == sorted(built_in())


@pytest.mark.parametrize("kind", slow_except(["nemotron_h", "step3p7"], sorted(built_in())))
def test_a_spec_agrees_with_transformers_as_the_page_says(kind, tmp_path):
    assert architectures.try_out(kind, tmp_path) in TABLE
