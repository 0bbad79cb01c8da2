"""How much of a GPU a server is given, and how much of the rest the oracle fills. The GPU is only a size here."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from moecheck.agent_client.memory import bytes_for_experts
from moecheck.architectures import MoeSpec
from moecheck.auditor.stored import CheckpointLayer
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.formats.experts import find_experts
from moecheck.formats.seeded import Layout, SeededCheckpoint

GB, CPU = 10**9, torch.device("cpu")


@pytest.mark.parametrize(
    ("engine", "gpu_bytes", "args", "expected"),
    [
        ("vllm", 80 * GB, [], "--gpu-memory-utilization 0.21 --host"),
        ("sglang", 24 * GB, ["--mem-fraction-static", "0.9"], "0.6 --mem-fraction-static 0.9 --host"),
        ("vllm", 10**6, [], "--dtype float32 --no-enable-prefix-caching --host"),
    ],
)
def test_a_server_of_a_few_layers_leaves_room_if_they_are_small(model, monkeypatch, engine, gpu_bytes, args, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    for module in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(module, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gpu_bytes))
    with closing(open_engine(Target(engine=engine, model=str(model()), dtype="fp32", server={"args": args}))) as served:
        served.keep_only([1])
        assert expected in served.dry_run()


def experts_held(count, hidden_size, width, free_bytes):
    sizes = {"gate": (width, hidden_size), "up": (width, hidden_size), "down": (hidden_size, width)}
    shapes = {f"model.layers.0.mlp.experts.{e}.{name}_proj.weight": sizes[name] for e in range(count) for name in sizes}
    (experts,) = find_experts(SeededCheckpoint("m", None, Layout(shapes, shapes.keys()), torch.bfloat16, CPU), {})
    layer = CheckpointLayer(experts, MoeSpec(top_k=1), torch.bfloat16, CPU)
    return bytes_for_experts(layer, free_bytes) // (12 * width * hidden_size)


def test_rows_come_before_experts():
    assert experts_held(128, 2048, 768, 5 * GB) >= 128  # Qwen3-30B-A3B
    assert experts_held(256, 7168, 2048, 5 * GB) == 0  # DeepSeek-V3
    assert 32 < experts_held(256, 7168, 2048, 30 * GB) < 85
