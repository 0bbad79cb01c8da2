"""The scan beside a plain read of the same files, on block FP8 checkpoints of two sizes with DeepSeek-V3's experts.

    python benchmarks/scan_cost.py [--gigabytes 2] [--folder DIR]

Each pass starts with the files dropped from the page cache, which needs Linux. It needs 22 GB of disk.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
from processes import GB, MOECHECK, cost_of
from safetensors.torch import save_file

HIDDEN, WIDTH, BLOCK, EXPERTS = 7168, 2048, 128, 16
LAYER_BYTES = EXPERTS * 3 * HIDDEN * WIDTH
QUANTIZATION = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}


def write(folder: Path, layers: int, is_quantized: bool) -> Path:
    """One shard a layer. Experts are one random matrix with its rows rotated, which is quick to make."""
    folder.mkdir()
    torch.manual_seed(0)
    blocks = torch.randn(WIDTH // BLOCK, BLOCK, HIDDEN // BLOCK, BLOCK).bfloat16()
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True).float() / 448
    parts = {"weight": blocks.view(WIDTH, HIDDEN)}
    if is_quantized:
        parts = {"weight": (blocks / scale).to(torch.float8_e4m3fn).view(WIDTH, HIDDEN)}
        parts["weight_scale_inv"] = scale.squeeze()
    shards = {}
    for layer in range(layers):
        tensors = {}
        for expert in range(EXPERTS):
            for name, part in parts.items():
                rotated = part.roll(expert * len(part) // EXPERTS, dims=0)
                for projection, tensor in (("gate", rotated), ("up", rotated.clone()), ("down", rotated.T)):
                    tensors[f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.{name}"] = tensor.contiguous()
        save_file(tensors, folder / f"{layer}.safetensors")
        shards |= dict.fromkeys(tensors, f"{layer}.safetensors")
    config = {"hidden_size": HIDDEN, "quantization_config": QUANTIZATION if is_quantized else None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def drop_from_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read(files: list[Path]) -> float:
    started, buffer = time.perf_counter(), bytearray(2**24)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started


def side_by_side(title: str, checkpoint: Path, original: Path | None = None) -> None:
    files = [path for folder in filter(None, (checkpoint, original)) for path in sorted(folder.glob("*.safetensors"))]
    size = sum(path.stat().st_size for path in files) / GB
    drop_from_cache(files)
    reading = plain_read(files)
    drop_from_cache(files)
    cost = cost_of([*MOECHECK, "scan", checkpoint, *(["--original", original] if original else [])])
    print(f"{title}, {size:.1f} GB: exit {cost.code}, {cost}, {size / cost.seconds:.2f} GB/s", end="; ")
    print(f"a plain read {reading:.1f} s, {size / reading:.2f} GB/s; {cost.seconds / reading:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of the smaller checkpoint")
    parser.add_argument("--folder", type=Path, help="on the disk to be measured")
    arguments = parser.parse_args()
    layers = max(1, round(arguments.gigabytes * GB / LAYER_BYTES))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        for count in (layers, 10 * layers):
            checkpoint = write(Path(scratch, "fp8"), count, is_quantized=True)
            side_by_side("scan", checkpoint)
            shutil.rmtree(checkpoint)
        for count in (1, 10):
            folders = [write(Path(scratch, name), count, name == "fp8") for name in ("fp8", "bf16")]
            side_by_side("scan --original", *folders)
            for folder in folders:
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
