"""Faults around the model, as a plugin of vLLM and SGLang. Put this folder on the server's PYTHONPATH.

The file that FAULT_FILE names holds the fault's name, and is read at each use, so one server serves them all.
The sampler's faults work in both engines on a GPU. All work in vLLM's CPU build, with --enforce-eager.
"""

import os
from functools import cache, wraps
from pathlib import Path

import torch

STRAY_RATES = {"stray_token": 1e-3, "many_strays": 0.03}
TEMPERATURE_FACTORS = {"hot": 1.2, "cold": 0.8}


def fault():
    return Path(os.environ["FAULT_FILE"]).read_text().strip()


def around(owner, name):
    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **named: replacement(original, *args, **named)))

    return install


def tempered(logits):
    factor = TEMPERATURE_FACTORS.get(fault())
    return logits.float() / factor if factor else logits


def with_strays(tokens, is_sampled, vocabulary_size):
    """Only in sampled rows, which is the harder case."""
    if not (rate := STRAY_RATES.get(fault())):
        return tokens
    is_stray = is_sampled() & (torch.rand(tokens.shape, device=tokens.device) < rate)
    return torch.where(is_stray, torch.randint_like(tokens, vocabulary_size), tokens)


@cache
def in_sglang():
    from sglang.srt.layers.sampler import Sampler

    @around(Sampler, "forward")
    def sample(original, self, output, info, *args, **named):
        output.next_token_logits = tempered(output.next_token_logits)
        size = output.next_token_logits.shape[-1]
        return with_strays(original(self, output, info, *args, **named), lambda: info.top_ks > 1, size)


@cache
def in_vllm():
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        _in_sampler_on_a_cpu()
        _in_chat_and_prefix_cache()
        _in_attention_on_a_cpu()
    else:
        _in_sampler_on_a_gpu()


def _in_sampler_on_a_gpu():
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    @around(Sampler, "sample")
    def sample(original, self, logits, places, *args, **named):
        tokens, processed = original(self, tempered(logits), places, *args, **named)
        temperatures = self.sampling_states.temperature.gpu
        return with_strays(tokens, lambda: temperatures[places] > 0, logits.shape[-1]), processed


def _in_sampler_on_a_cpu():
    from vllm.v1.sample.sampler import Sampler

    @around(Sampler, "sample")
    def sample(original, self, logits, metadata, *args, **named):
        tokens, processed = original(self, tempered(logits), metadata, *args, **named)
        if not metadata.all_greedy:
            tokens = with_strays(tokens, lambda: metadata.temperature > 0, logits.shape[-1])
        return tokens, processed


def _in_chat_and_prefix_cache():
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    @around(OpenAIServingChat, "create_chat_completion")
    def chat(original, self, request, *args, **named):
        if fault() == "drops_system_message":
            request.messages = [message for message in request.messages if message["role"] != "system"]
        return original(self, request, *args, **named)

    @around(KVCacheManager, "get_computed_blocks")
    def cached_prefix(original, self, *args, **named):
        found = original(self, *args, **named)
        blocks = found[0].blocks[0]
        if fault() == "wrong_block_after_prefix_hit" and len(blocks) > 1:
            blocks[-1] = blocks[0]
        return found


def _in_attention_on_a_cpu():
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder

    @around(RotaryEmbedding, "forward")
    def rotate(original, self, positions, *args, **named):
        return original(self, positions % 4096 if fault() == "rope_wraps" else positions, *args, **named)

    @around(CPUAttentionMetadataBuilder, "build")
    def plan_step(original, self, *args, **named):
        step = original(self, *args, **named)
        step.fault = fault()
        if step.fault in ("bad_block_past_256", "bad_block_in_decode"):  # those are read from the sequence's first
            rows = step.query_start_loc.diff() == 1 if step.fault == "bad_block_in_decode" else slice(None)
            step.block_table = step.block_table.clone()
            step.block_table[rows, 256 // self.block_size :] = step.block_table[rows, :1]
        return step

    @around(CPUAttentionBackendImpl, "forward")
    def attend(original, self, layer, query, key, value, kv_cache, step, output, *args, **named):
        result = original(self, layer, query, key, value, kv_cache, step, output, *args, **named)
        if step is None:
            return result
        starts, lengths = step.query_start_loc[:-1].long(), step.query_start_loc.diff()
        if step.fault == "over_16_sequences" and len(starts) > 16:
            output[starts[16] :] = 0
        if step.fault == "row_in_mixed_steps" and lengths[0] == 1 and lengths.max() > 1:
            output[0] = output[starts[-1]]
        return result
