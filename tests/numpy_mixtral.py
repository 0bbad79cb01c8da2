"""Mixtral's forward pass in numpy, so that a stand-in server starts at once and shares no code with transformers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file


class Mixtral:
    def __init__(self, folder):
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.weights = {
            name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()
        }

    def logprobs(self, tokens, cache, routed_scale=1.0):
        """[T, V] for these tokens, which follow those in `cache`, a dict that starts empty."""
        x = self.weights["model.embed_tokens.weight"][tokens]
        for number in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", cache)
            x = x + routed_scale * self.moe(self._norm(x, f"{layer}.post_attention_layernorm"), layer)
        logits = self._linear(self._norm(x, "model.norm"), "lm_head")
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def _norm(self, x, name):
        size = np.sqrt((x * x).mean(axis=1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.weights[f"{name}.weight"]

    def _attention(self, x, name, cache):
        heads = self.config["num_attention_heads"]
        width = x.shape[1] // heads
        q, k, v = (self._linear(x, f"{name}.{p}_proj").reshape(len(x), -1, width).swapaxes(0, 1) for p in "qkv")
        old_k, old_v = cache.get(name, (k[:, :0], v[:, :0]))
        places = old_k.shape[1] + np.arange(len(x))
        k, v = cache[name] = np.hstack([old_k, self._rotate(k, places)]), np.hstack([old_v, v])
        k, v = (part.repeat(heads // len(part), axis=0) for part in (k, v))
        behind = places[:, None] - np.arange(k.shape[1])
        visible = (behind >= 0) & (behind < (self.config["sliding_window"] or np.inf))
        scores = np.where(visible, self._rotate(q, places) @ k.swapaxes(1, 2) / width**0.5, -np.inf)
        return self._linear((_softmax(scores) @ v).swapaxes(0, 1).reshape(len(x), -1), f"{name}.o_proj")

    def _rotate(self, x, places):
        half = x.shape[2] // 2
        angles = places[:, None] * self.config["rope_parameters"]["rope_theta"] ** (-np.arange(half) / half)
        cos, sin, first, second = np.cos(angles), np.sin(angles), x[..., :half], x[..., half:]
        return np.dstack([first * cos - second * sin, second * cos + first * sin]).astype(np.float32)

    def moe(self, x, layer):
        scores = self._linear(x, f"{layer}.block_sparse_moe.gate")
        least = np.sort(scores)[:, -self.config["num_experts_per_tok"], None]
        shares, output = _softmax(np.where(scores >= least, scores, -np.inf)), np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(axis=0)):
            name = f"{layer}.block_sparse_moe.experts.{expert}"
            gate, up = self._linear(x, f"{name}.w1"), self._linear(x, f"{name}.w3")
            output += shares[:, expert, None] * self._linear(gate / (1 + np.exp(-gate)) * up, f"{name}.w2")
        return output


def _softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
