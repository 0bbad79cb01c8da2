"""How far a server's start has come, by its log. The words are moecheck's own, so they can hold no secret."""

import re

from moecheck.engines.server.log import ServerLog

# As vLLM, SGLang, TensorRT-LLM and llama.cpp log them.
STAGES = {
    "starting workers": re.compile(r"Initializing a V\d LLM engine|Init torch distributed begin"),
    "loading weights": re.compile(
        r"Starting to load model|Loading model from scratch|Load weight begin|Loading (?:safetensors|weights)"
        r"|load_model: loading"
    ),
    "preparing kernels and the KV cache": re.compile(r"Model loading took|Load weight end|Model init total"),
    "compiling": re.compile(r"Dynamo bytecode transform|Compiling a graph"),
    "tuning kernels": re.compile(r"Autotuning process starts|DeepGEMM warmup"),
    "capturing graphs": re.compile(r"Capturing (?:CUDA graphs|batches)|Capture [\w ]{0,40}graph begin"),
    "warming up": re.compile(r"[Ww]arming up (?:the )?model|Graph capturing finished|Capture [\w ]{0,40}graph end"),
    "starting the API": re.compile(r"init engine \(profile|Started server process"),
}
OVERLAP_BYTES = 100  # a phrase may be half written


class StageReader:
    def __init__(self, log: ServerLog) -> None:
        self._log, self._offset, self._stage = log, 0, ""

    def latest(self) -> str:
        """Empty until the log names one. Only what is new is read."""
        size = self._log.size()
        text = self._log.since(self._offset)
        self._offset = max(0, size - OVERLAP_BYTES)
        found = [(match.start(), stage) for stage, pattern in STAGES.items() for match in pattern.finditer(text)]
        if found:
            _, self._stage = max(found)
        return self._stage
