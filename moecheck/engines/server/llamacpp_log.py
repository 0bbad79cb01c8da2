"""What ran, by llama.cpp's log at --verbosity 4."""

import re

from moecheck.engines.server.facts import Facts
from moecheck.engines.server.log import first_value, last_value

FIRST_LINE = "system_info:"
LOADING, DRAFTER = "loading model tensors", "loading draft model"
KEYWORDS = (LOADING, DRAFTER, "file type", "model buffer size", "layers to GPU", ", K (", "graph splits")
DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
BUFFER = re.compile(r"(?P<name>(?P<device>[A-Za-z]+\d*)\S*) model buffer size = +(?P<size>[\d.]+) MiB")
IN_HOST_MEMORY = re.compile(r"CPU|AMX|\w+_Host")  # CUDA_Host is pinned host memory


def read(log: str, facts: Facts, embedding_values: int) -> None:
    main_model = log.partition(DRAFTER)[0]
    load = main_model.rpartition(LOADING)[2]  # the earlier ones are --fit's trials
    weights = (last_value(r"file type += (?:all )?([\w -]+)", main_model) or "").strip().lower()
    if weights:
        facts.lines.append(f"file type = {weights}")
        facts.quant = "none" if weights in DTYPES else re.sub(r" - (.).*", r"_\1", weights)
    cache = re.search(r", K \((\w+)\):(?:.*, V \((\w+)\):)?", load)
    types = [name for name in cache.groups() if name] if cache else []
    if types:
        facts.kv_cache = "+".join(dict.fromkeys(name for name in types if name not in DTYPES)) or "none"
        facts.dtype = DTYPES.get(types[0])
    if weights in ("f16", "bf16"):
        facts.dtype = DTYPES[weights]
    bytes_a_value = 4 if weights == "f32" else 2
    _read_devices(load, facts, max_embedding_mib=embedding_values * bytes_a_value / 2**20)
    facts.device = ", ".join(facts.backends).replace("CPU", "cpu") or None


def _read_devices(load: str, facts: Facts, max_embedding_mib: float) -> None:
    """The token embedding is always on the CPU. The CPU counts as a backend if it holds and computes more than that."""
    buffers = list(BUFFER.finditer(load))
    facts.lines += [line[0] for line in buffers]
    on_host = [line for line in buffers if IN_HOST_MEMORY.match(line["name"])]
    devices = list(dict.fromkeys(line["device"] for line in buffers if line not in on_host))
    if not devices:
        facts.backends = ["CPU"] if buffers else []
        return
    facts.backends = devices
    offloaded = re.search(r"offloaded (\d+)/(\d+) layers to GPU", load)
    # Decoding takes one split for the embedding and one a device, and more wherever the CPU computes in between.
    splits = first_value(r"graph splits = (?:\d+ \(with bs=\d+\), )?(\d+)", load)
    if offloaded and offloaded[1] != offloaded[2]:
        facts.backends = [*devices, "CPU"]
        facts.lines.append(offloaded[0])
    elif splits and int(splits) <= len(devices) + 1:
        return
    elif sum(float(line["size"]) for line in on_host) > max_embedding_mib + 1:
        facts.backends = [*devices, "CPU"]
    elif splits:
        facts.backend_doubt = f"Decoding has {splits} graph splits, so the CPU computes a part, which may be experts."
