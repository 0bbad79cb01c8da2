"""What is shown while a server starts."""

import re
from itertools import groupby

import pytest
from serving import LOGS, target

from moecheck.engines.server.log import ServerLog
from moecheck.engines.server.stages import StageReader

LOADING = ["starting workers", "loading weights", "preparing kernels and the KV cache"]


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("vllm-0.35-bf16-triton", [*LOADING, "starting the API"]),
        ("sglang-0.5.17-block-fp8-triton", [*LOADING, "capturing graphs", "warming up", "starting the API"]),
    ],
)
def test_the_stages_of_a_real_log_as_it_grows(tmp_path, name, stages):
    content, path = (LOGS / f"{name}.log").read_bytes(), tmp_path / "server.log"
    reader, seen = StageReader(ServerLog(path, [], [], None)), []
    with path.open("wb", buffering=0) as file:
        for start in range(0, len(content), 23):
            file.write(content[start : start + 23])
            seen.append(reader.latest())
    assert [stage for stage, _ in groupby(seen)] == ["", *stages]


def test_a_ci_log_gets_a_line_for_a_new_stage_and_not_for_each_poll(moecheck, recipe, model, monkeypatch):
    monkeypatch.setattr("moecheck.progress.SECONDS_BETWEEN_LINES", 0)
    stuck = target("vllm", model(), {"FAULT": "never ready"}, {"start_timeout": 4})
    result = moecheck("run", recipe(target=stuck, checks=["golden"]), "--no-baseline")
    first, second = (line for line in result.err.splitlines() if line.startswith("starting"))
    assert first == "starting vllm ..." and re.fullmatch(r"starting vllm: starting workers, \d s so far", second)
