"""vLLM 0.32's OpenAI-style endpoints in full: chats, texts, sampling, streams, tools and a prefix cache.

`stand_in_server.py` takes this dialect if TRAFFIC is in its environment, as "healthy" or as the name of a fault. Its
draws are seeded by the request, so they do not depend on the order of arrival. One request's prompts share their steps.
"""

import argparse
import json
import os
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Template
from stand_in_dialects import Refused, Vllm, top
from tokenizers import Tokenizer

END, ENDERS = 0, 97  # after one token in so many, the model wants to end
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BLOCK, BLOCKS = 16, 2048
LONG, LONG_HIT, MANY = 400, 64, 8  # where the faults begin: a position, a cached prefix, and the prompts of a step
BOOKING = {"island": "Birch", "seats": 2, "with_car": False}
ARGUMENTS = {"no JSON": json.dumps(BOOKING)[:-1], "misses its schema": json.dumps(BOOKING | {"seats": "two"})}
MARKUP = ' </script><img src=x onerror=alert(1)> **b** [a](http://x.invalid) ]]> | \x1b[2J "'
COLLAPSES = {"collapses": "!", "rambles": " and then the ferry came to the old harbour,", "writes markup": MARKUP}


@dataclass
class Sequence:
    prompt: list
    prompt_rows: np.ndarray
    tokens: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    finish: str = "length"


def drawn(row, body, earlier, random):
    """In vLLM's order: the penalties, the temperature, min_p, top_k and top_p."""
    counts = np.bincount(earlier, minlength=len(row)) if earlier else 0
    logits = row - body.get("frequency_penalty", 0) * counts - body.get("presence_penalty", 0) * (counts > 0)
    if not (temperature := body.get("temperature", 1)):
        return int(logits.argmax())
    order = np.argsort(-logits)[: body["top_k"] if body.get("top_k", 0) > 0 else None]
    chances = np.exp((logits[order] - logits[order[0]]) / temperature)
    chances *= chances >= body.get("min_p", 0)
    chances *= chances.cumsum() - chances < body.get("top_p", 1) * chances.sum()
    bounds = chances.cumsum()
    return int(order[np.searchsorted(bounds, random.random() * bounds[-1])])


class VllmWithTraffic(Vllm):
    def __init__(self, arguments):
        made = argparse.ArgumentParser(allow_abbrev=False)
        made.add_argument("--chat-template")
        made.add_argument("--tool-call-parser")
        made.add_argument("--enable-auto-tool-choice", action="store_true")
        made.add_argument("--enable-log-requests", action="store_true")
        self.options, others = made.parse_known_args(arguments)
        super().__init__(others)
        self.fault, self._tokenizer = os.environ["TRAFFIC"], Tokenizer.from_file(f"{self.model}/tokenizer.json")
        template = Path(self.options.chat_template or f"{self.model}/chat_template.jinja")
        self._template = Template(template.read_text(), trim_blocks=True, lstrip_blocks=True)
        self._blocks, self._seen, self._used = set(), Counter(), 0

    def get(self, path, model):
        if path == "/metrics":
            return f'vllm:cache_config_info{{block_size="{BLOCK}",engine="0",num_gpu_blocks="{BLOCKS}"}} 1.0\n'
        return super().get(path, model)

    def post(self, path, body, model):
        if path not in (CHAT, COMPLETIONS) or body["model"] != "served":
            raise KeyError(path)
        prompts = [self._chat_prompt(body)] if path == CHAT else self._prompts(body["prompt"])
        if self.options.enable_log_requests:
            for prompt in prompts:
                print(f"DEBUG [logger.py:53] Request cmpl-0 details: prompt: {self._text(prompt)!r}", flush=True)
        self._require_valid(body, prompts)
        sequences = [self._sequence(model.network, prompt, body, len(prompts)) for prompt in prompts]
        usage = {
            "prompt_tokens": sum(map(len, prompts)),
            "completion_tokens": sum(len(each.tokens) for each in sequences),
        }
        if body.get("stream"):
            chunks = list(self._chunks(sequences[0], body))
            chunks += [{"choices": [], "usage": usage}] * ("stream_options" in body)
            return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        if path == CHAT:
            told = {"prompt_token_ids": prompts[0] if body.get("return_token_ids") else None}
            return {"choices": [self._chat_choice(sequences[0], body)], "usage": usage, **told}
        return {"choices": [self._text_choice(*each, body, model) for each in enumerate(sequences)], "usage": usage}

    # Before the model.

    def _prompts(self, stated):
        several = stated if isinstance(stated, list) and not isinstance(stated[0], int) else [stated]
        return [self._tokenizer.encode(each).ids if isinstance(each, str) else each for each in several]

    def _chat_prompt(self, body):
        if self.fault == "no chat template":
            raise Refused("As of transformers v4.44, default chat template is no longer allowed")
        if "tools" in body and not self.options.tool_call_parser:
            raise Refused('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
        for message in body["messages"]:
            if message["role"] not in ("system", "user", "assistant", "tool"):
                raise Refused(f"Input should be a valid message: {message}")
        kept = [each for each in body["messages"] if (each["role"], self.fault) != ("system", "drops system")]
        arguments = {"tools": body.get("tools"), "add_generation_prompt": True, **body.get("chat_template_kwargs", {})}
        return self._tokenizer.encode(self._template.render(messages=kept, **arguments), add_special_tokens=False).ids

    def _require_valid(self, body, prompts):
        if max(map(len, prompts)) + body["max_tokens"] > 4096:
            raise Refused("This model's maximum context length is 4096 tokens.")
        if max(body.get(name) or 0 for name in ("logprobs", "top_logprobs", "prompt_logprobs")) > 20:
            raise Refused("greater than max allowed")
        if self.fault == "no prompt logprobs" and "prompt_logprobs" in body:
            raise Refused("prompt_logprobs is not allowed here")
        if self.fault == "refuses long replies" and body["max_tokens"] > 24:
            raise Refused("max_tokens is over the limit of your plan")
        if self.fault == "refuses long prompts" and len(prompts[0]) > 128 and "prompt_logprobs" not in body:
            raise Refused("the prompt is over the limit of your plan")

    # The model.

    def _sequence(self, network, prompt, body, together):
        cache, is_scoring = {}, bool(body.get("prompt_logprobs"))
        sequence = Sequence(prompt, self._logprobs(network, prompt, cache, 0))
        if body.get("tool_choice") == "required":  # a grammar decides, and the model has no say
            sequence.tokens = [*self._tokenizer.encode(ARGUMENTS.get(self.fault, json.dumps(BOOKING))).ids, END]
            sequence.finish = "tool_calls"
            return sequence
        hit = 0 if is_scoring else self._cached(prompt, body.get("cache_salt"))
        key = json.dumps([prompt, {name: body.get(name) for name in ("temperature", "top_k", "max_tokens")}])
        self._seen[key] += 1
        random = np.random.default_rng([zlib.crc32(key.encode()), body.get("seed", self._seen[key])])
        row = sequence.prompt_rows[-1]
        while len(sequence.tokens) < body["max_tokens"]:
            position = len(prompt) + len(sequence.tokens)
            token = self._next_token(row, sequence, body, random)
            sequence.tokens.append(token)
            sequence.rows.append(row)
            has_stop = any(stop in self._text(sequence.tokens) for stop in body.get("stop", []))
            if has_stop or (token == END and not body.get("ignore_eos")):
                sequence.finish = "stop"
                break
            is_misread = {
                "long decode": position >= LONG,
                "prefix hit": hit >= LONG_HIT,
                "crowded": together > MANY,
                "used cache": self._used > BLOCK * BLOCKS,
            }.get(self.fault)
            (row,) = self._logprobs(network, [token // 2 + 1 if is_misread else token], cache, position)
        return sequence

    def _logprobs(self, network, tokens, cache, start):
        logits = network.logprobs(tokens, cache, np.nan if self.fault == "nan" else 1.0)
        logits[np.array(tokens) % ENDERS == 1, END] = 2
        if self.fault == "long context":  # in prefill too, so the server agrees with itself
            logits[max(LONG - start, 0) :] *= 4
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def _cached(self, prompt, salt):
        blocks = [(salt, hash(tuple(prompt[:end]))) for end in range(BLOCK, len(prompt), BLOCK)]
        hit = BLOCK * sum(block in self._blocks for block in blocks)
        self._blocks.update(blocks)
        self._used += len(prompt) - hit
        return hit

    def _next_token(self, row, sequence, body, random):
        step, is_sampled = len(sequence.tokens), body.get("temperature", 1) > 0
        if self.fault == "stray tokens" and is_sampled and step % 4 == 1:
            return int(row.argmin())
        if self.fault in COLLAPSES and step >= 3 and sum(sequence.prompt) % 3 == 0:
            loop = self._tokenizer.encode(COLLAPSES[self.fault]).ids
            return loop[(step - 3) % len(loop)]
        factor = {"hot": 1.6, "cold": 0.6}.get(self.fault, 1)
        temperature = 1 if self.fault == "never greedy" else factor * body.get("temperature", 1)
        return drawn(row, body | {"temperature": temperature}, sequence.tokens, random)

    # After it.

    def _text(self, tokens, skips_controls=True):
        return self._tokenizer.decode(tokens, skip_special_tokens=skips_controls)

    def _text_choice(self, index, sequence, body, model):
        choice = self._choice(index, sequence, body, model) | {"text": self._text(sequence.tokens)}
        if choice["logprobs"]:
            choice["logprobs"]["tokens"] = [model.text(token) for token in sequence.tokens]
        return choice | {"prompt_token_ids": sequence.prompt if body.get("return_token_ids") else None}

    def _chat_choice(self, sequence, body):
        message = {"role": "assistant", "content": self._text(sequence.tokens), "reasoning": None, "tool_calls": []}
        if self.fault == "writes markup":
            message["content"] = MARKUP + message["content"]
        if sequence.finish == "tool_calls":
            function = {"name": body["tools"][0]["function"]["name"], "arguments": message["content"]}
            message |= {"content": "", "tool_calls": [{"id": "call", "type": "function", "function": function}]}
        told = self._told(sequence, slice(None), body)
        return {"index": 0, "message": message, "finish_reason": sequence.finish, **told}

    def _told(self, sequence, steps, body):
        def entry(token, value):
            text = self._text([token], skips_controls=False)
            return {"token": text, "logprob": value, "bytes": list(text.encode())}

        def listed(token, row, k):
            """The drawn token comes first, so an unlikely one takes the last one's place."""
            return list(({token: float(row[token])} | dict(top(row, k))).items())[:k]

        told = {"token_ids": sequence.tokens[steps] if body.get("return_token_ids") else None, "logprobs": None}
        if k := body.get("top_logprobs"):
            content = [
                entry(token, float(row[token])) | {"top_logprobs": [entry(*each) for each in listed(token, row, k)]}
                for token, row in zip(sequence.tokens[steps], sequence.rows[steps], strict=False)
            ]
            told["logprobs"] = {"content": content}
        return told

    def _chunks(self, sequence, body):
        """Of a chat. Text that ends inside a character is held back."""
        opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield {"choices": [opening], "prompt_token_ids": sequence.prompt if body.get("return_token_ids") else None}
        sent = 0
        for step in range(len(sequence.tokens)):
            text = self._text(sequence.tokens[: step + 1])
            piece = "" if text.endswith("\ufffd") else text[sent:]
            sent += len(piece)
            is_last = step == len(sequence.tokens) - 1
            is_lost, leaks = self.fault == "stream loses" and step % 4 == 1, self.fault == "stream leaks" and is_last
            delta = {"content": "" if is_lost else piece + self._text([END] * leaks, skips_controls=False)}
            if sequence.finish == "tool_calls":
                name = {} if step else {"name": body["tools"][0]["function"]["name"]}
                delta = {"tool_calls": [{"index": 0, "function": {**name, "arguments": piece}}]}
            finish = sequence.finish if is_last and self.fault != "stream ends" else None
            told = self._told(sequence, slice(step, step + 1), body)
            yield {"choices": [{"index": 0, "delta": delta, "finish_reason": finish, **told}]}
