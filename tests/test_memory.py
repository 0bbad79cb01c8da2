"""The memory guard, in a container."""

import pytest
import torch

from moecheck.engines.transformers import memory

MIB = 2**20
V1 = {
    "memory.limit_in_bytes": 100 * MIB,
    "memory.usage_in_bytes": 90 * MIB,
    "memory.stat": f"total_inactive_file {MIB}",
}
V2 = {"memory.max": 100 * MIB, "memory.current": 90 * MIB, "memory.stat": f"anon 5\ninactive_file {MIB}"}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(own, groups):
        (tmp_path / "own").write_text(own)
        for group, files in groups.items():
            (tmp_path / "sys" / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / "sys" / group / name).write_text(f"{content}\n")
        monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own", raising=False)
        monkeypatch.setattr(memory, "CGROUPS", tmp_path / "sys", raising=False)

    return lay_out


@pytest.mark.parametrize(
    ("own", "groups"),
    [
        ("0::/", {"": V2}),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max"}}),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job": V1}),
        ("4:memory:/docker/seen-from-the-host", {"memory": V1}),
    ],
)
def test_free_memory_is_what_the_tightest_group_has_left_with_its_page_cache(cgroups, own, groups):
    cgroups(own, groups)
    assert memory.free_bytes(torch.device("cpu")) == 11 * MIB


@pytest.mark.parametrize(("limit", "code"), [(1000, 125), ("max", 0)])
def test_weights_that_do_not_fit_are_not_loaded(moecheck, model, cgroups, limit, code):
    cgroups("0::/", {"": {"memory.max": limit, "memory.current": 0}})
    result = moecheck("audit", "--model", model(), "--layers", "0")
    assert (result.code, "The weights need" in result.out) == (code, code == 125)
