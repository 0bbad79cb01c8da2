"""Accelerators other than CUDA. None is at hand, so torch is told that it has one, and no tensor goes there."""

import pytest
import torch

from moecheck.auditor.matmul import full_precision
from moecheck.engines.transformers.devices import choose_devices, device_name, oracles_device, place_weights
from moecheck.engines.transformers.memory import GIB, free_bytes
from moecheck.engines.transformers.reproduce_script import default_device
from moecheck.errors import NoVerdict


@pytest.fixture
def accelerator(monkeypatch):
    def install(kind, count):
        monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device(kind))
        monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: count)
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda: count > 0)

    return install


@pytest.mark.parametrize(
    ("kind", "count", "name", "expected"),
    [
        ("cuda", 2, None, ["cuda:0"]),
        ("cuda", 2, "cuda", ["cuda"]),
        ("cuda", 0, "auto", ["cpu"]),
        ("xpu", 2, None, ["xpu:0"]),
        ("xpu", 2, "auto", ["xpu:0", "xpu:1"]),
        ("xpu", 2, "xpu:1", ["xpu:1"]),
        ("xpu", 2, "cpu", ["cpu"]),
        ("mps", 1, None, ["cpu"]),
        ("mps", 1, "mps", ["mps"]),
    ],
)
def test_the_device_is_torchs_accelerator(accelerator, kind, count, name, expected):
    accelerator(kind, count)
    assert list(map(str, choose_devices(name))) == expected
    assert default_device() == choose_devices(None)[0].type


@pytest.mark.parametrize("name", ["cuda", "xpu:1"])
def test_a_missing_device_is_answered_with_those_that_are_there(accelerator, name):
    accelerator("xpu", 1)
    with pytest.raises(NoVerdict, match=f"no device '{name}' here. Use --device cpu or xpu:0"):
        choose_devices(name)


@pytest.mark.parametrize(
    ("name", "code", "phrase"), [("xpu", 125, "Use --device cpu"), ("npu", 2, "plugin"), ("meta", 2, "Unknown device")]
)
def test_a_device_that_is_not_here_is_refused(moecheck, model, name, code, phrase):
    result = moecheck("audit", "--model", model(), "--device", name)
    assert result.code == code and phrase in result.err


@pytest.mark.parametrize(("kernels", "oracles"), [("cuda:1", "cuda:1"), ("xpu", "xpu"), ("mps", "cpu")])
def test_the_oracle_is_beside_the_kernel_where_there_is_float64(kernels, oracles):
    assert str(oracles_device(torch.device(kernels))) == oracles


def test_memory_and_names_are_the_devices_own(accelerator, monkeypatch):
    accelerator("xpu", 2)
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda device: ((1 + device.index) * 10 * GIB, 48 * GIB))
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda device: 3 * GIB)
    monkeypatch.setattr(torch.xpu, "memory_allocated", lambda device: GIB)
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda device: "Intel Max 1100")
    devices = choose_devices("auto")
    assert [free_bytes(device) // GIB for device in devices] == [12, 22]
    assert list(place_weights(torch.nn.Linear(2, 2), torch.float32, devices)["max_memory"]) == [0, 1]
    names = [device_name(torch.device(name)) for name in ("xpu", "mps", "cpu")]
    assert names == ["Intel Max 1100", "mps", "cpu"]


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_kernels_autocast_does_not_reach_the_oracle(accelerator, kind):
    accelerator(kind, 1)
    torch.set_autocast_enabled(kind, True)
    try:
        with full_precision():
            assert not torch.is_autocast_enabled(kind)
        assert torch.is_autocast_enabled(kind)
    finally:
        torch.set_autocast_enabled(kind, False)
