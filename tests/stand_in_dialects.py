"""The flags, requests, replies and log lines of three servers, written from their source.

vLLM 0.32, SGLang 1.0.1 and TensorRT-LLM's main branch. Each refuses what the real one refuses.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import yaml


class Refused(Exception):
    pass


def top(row, k):
    likeliest = np.sort(np.argpartition(-row, k)[:k])
    return [(int(token), float(row[token])) for token in likeliest[np.argsort(-row[likeliest], kind="stable")]]


def parser(*flags, switches=()):
    made = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--host", "--port", *flags):
        made.add_argument(flag)
    for flag in switches:
        made.add_argument(flag, action="store_true")
    return made


class Vllm:
    NAMES = {"triton": "TRITON", "flashinfer_trtllm": "FlashInfer TRTLLM"}

    def __init__(self, arguments):
        flags = (
            "--quantization",
            "--dtype",
            "--tensor-parallel-size",
            "--api-key",
            "--kv-cache-dtype",
            "--gpu-memory-utilization",
        )
        made = parser("model", *flags, switches=["--enable-expert-parallel", "--no-enable-prefix-caching"])
        made.add_argument("--moe-backend", choices=[*self.NAMES, "humming", "flashinfer_cutlass"])
        made.add_argument("--max-num-seqs", type=int)
        self.args = args = made.parse_args(arguments)
        self.model, self.version = args.model, "0.32.0"
        if recorded := os.environ.get("RECORDED_LOG"):
            self.version = Path(recorded).name.split("-")[1] + ".0"
            sys.stdout.buffer.write(Path(recorded).read_bytes())
            sys.stdout.flush()
            return
        print(f"INFO [api_utils.py:286] non-default args: { {k: v for k, v in vars(args).items() if v} }")
        print(
            f"INFO [core.py:134] Initializing a V1 LLM engine (v0.32.0) with config: model='{args.model}', "
            f"dtype=torch.{args.dtype or 'float16'}, tensor_parallel_size={args.tensor_parallel_size or 1}, "
            f"quantization={args.quantization}, kv_cache_dtype={args.kv_cache_dtype or 'auto'}, "
            f"device_config={os.environ.get('DEVICE', 'cpu')}, seed=0"
        )
        print("WARNING [utils.py:597] Falling back to another linear. Exception: no harm done")
        if args.moe_backend == "flashinfer_cutlass":
            print("ERROR [multiproc_executor.py:953] ValueError: this kernel does not support current device cpu.")
            print("ERROR [core.py:1510] Traceback (most recent call last):\n" * 50)
            raise SystemExit("RuntimeError: Engine core initialization failed. See root cause above.")
        name, kind = self.NAMES.get(args.moe_backend, "CPU"), "Fp8" if args.quantization == "fp8" else "Unquantized"
        print(f"INFO [unquantized.py:364] Using {name} {kind} MoE backend out of potential backends: ['{name}'].")
        if args.enable_expert_parallel:
            print(f"INFO [EP Rank 0/{args.tensor_parallel_size}] Expert parallelism is enabled.")

    def get(self, path, model):
        if path == "/metrics":
            return f'vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {model.accepted}.0\n' * model.drafts
        card = {"id": "served", "root": self.model, "max_model_len": 4096}
        return {"/v1/models": {"data": [card]}, "/version": {"version": self.version}}[path]

    def post(self, path, body, model):
        if (path, body["model"]) != ("/v1/completions", "served"):
            raise KeyError(path)
        if max(body.get("logprobs") or 0, body.get("prompt_logprobs") or 0) > 20 or len(body.get("stop", [])) > 4:
            raise Refused("greater than max allowed")
        # What a request leaves out is taken from the model's generation_config.json.
        default = float(os.environ.get("PENALTY", 0))
        penalty = body.get("presence_penalty", default) + body.get("frequency_penalty", default)
        replies = model.generate(body["prompt"], body["max_tokens"], body.get("stop"), body.get("ignore_eos"), penalty)
        return {"choices": [self._choice(i, reply, body, model) for i, reply in enumerate(replies)][::-1]}

    def _choice(self, index, reply, body, model):
        choice = {"index": index, "finish_reason": reply.finish, "logprobs": None, "prompt_logprobs": None}
        choice["token_ids"] = reply.tokens if body.get("return_token_ids") else None
        if (k := body.get("logprobs")) and model.sends_logprobs:
            name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else model.text
            rows = list(zip(reply.tokens, reply.rows, strict=True))
            choice["logprobs"] = {
                "token_logprobs": [float(row[token]) for token, row in rows],
                "top_logprobs": [
                    {name(t): v for t, v in [(token, float(row[token])), *top(row, k)]} for token, row in rows
                ],
            }
        if (k := body.get("prompt_logprobs")) and model.sends_logprobs:
            rows = zip(reply.prompt[1:], reply.prompt_rows, strict=False)
            entries = [
                {t: {"logprob": v} for t, v in [(token, float(row[token])), *top(row, k)]} for token, row in rows
            ]
            choice["prompt_logprobs"] = [None, *entries]
        return choice


class Sglang:
    SAMPLING = {"max_new_tokens", "stop", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
    SAMPLING |= {"ignore_eos", "sampling_seed", "presence_penalty", "frequency_penalty"}

    def __init__(self, arguments):
        made = parser("--model-path", "--quantization", "--dtype", "--tp-size", "--ep-size", "--mem-fraction-static")
        made.add_argument("--moe-runner-backend", default="auto", choices=["auto", "triton", "cutlass", "deep_gemm"])
        self.args = made.parse_args(arguments)
        self.model = self.args.model_path
        print(f"server_args={vars(self.args)}")
        if self.args.moe_runner_backend != "deep_gemm":  # unquantized experts take Triton for cutlass too
            print("Using default MoE kernel config. Performance might be sub-optimal!")

    def get(self, path, model):
        args = self.args
        info = vars(args) | {"dtype": args.dtype or "auto", "kv_cache_dtype": "auto", "version": "1.0.1"}
        info |= {"tp_size": int(args.tp_size or 1), "ep_size": int(args.ep_size or 1), "max_req_input_len": 4090}
        info["speculative_algorithm"] = "NGRAM" if model.drafts else None
        return {"/server_info": info, "/model_info": {"model_path": self.model}}[path]

    def post(self, path, body, model):
        if path != "/generate":
            raise KeyError(path)
        settings, prompts = body["sampling_params"], body["input_ids"]
        starts = body.get("logprob_start_len", [len(prompt) for prompt in prompts])
        if settings.keys() - self.SAMPLING or settings.get("top_k") == 0:
            raise Refused("bad sampling parameters")
        if any(start > len(prompt) for start, prompt in zip(starts, prompts, strict=True)):
            raise Refused("logprob_start_len is higher than the number of input tokens")
        replies = model.generate(prompts, settings["max_new_tokens"], settings.get("stop"), settings.get("ignore_eos"))
        return [self._reply(reply, start, body, model) for reply, start in zip(replies, starts, strict=True)]

    def _reply(self, reply, start, body, model):
        info = {"finish_reason": {"type": reply.finish}} | ({"spec_verify_ct": reply.steps - 1} if model.drafts else {})
        sides = {"input": (reply.prompt[start + 1 :], reply.prompt_rows[start:]), "output": (reply.tokens, reply.rows)}
        if not (body.get("return_logprob") and model.sends_logprobs):
            sides = {}
        for side, (tokens, rows) in sides.items():
            pairs, opens = list(zip(tokens, rows, strict=False)), side == "input" and start < len(reply.prompt)
            info[f"{side}_token_logprobs"] = [[None, t, None] for t in reply.prompt[start : start + opens]]
            info[f"{side}_token_logprobs"] += [[float(row[token]), token, None] for token, row in pairs]
            tops = [[[v, t, None] for t, v in top(row, body["top_logprobs_num"])] for _, row in pairs]
            info[f"{side}_top_logprobs"] = [None] * opens + tops
        return {"output_ids": reply.tokens, "meta_info": info}


class Trtllm:
    FIELDS = {"model", "prompt", "max_tokens", "logprobs", "stop", "temperature", "top_p", "top_k", "seed", "echo"}
    FIELDS |= {"ignore_eos", "detokenize", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}

    def __init__(self, arguments):
        made = parser("model", "--config", "--tp_size", "--ep_size", switches=["--telemetry"])
        made.add_argument("--set", action="append")
        made.add_argument("--log_level", default="info")
        self.args = args = made.parse_args(arguments)
        self.model = args.model
        options = yaml.safe_load(Path(args.config).read_text()) if args.config else {}
        backend = options.get("moe_config", {}).get("backend", "AUTO")
        print("[TensorRT-LLM] TensorRT LLM version: 1.4.0")
        if os.environ.get("TRTLLM_NO_USAGE_STATS") != "1":
            print("[TRT-LLM] [I] Usage data is collected.")
        if backend == "TRTLLM":
            print("[TRT-LLM] [W] MoE backend TRTLLM cannot serve this layer (bf16); running CutlassFusedMoE instead.")
        if args.log_level != "info":
            return
        print(
            f"[TRT-LLM] [I] LLM Args:\nmodel='{args.model}' tensor_parallel_size={args.tp_size or 1} "
            f"dtype='{options.get('dtype', 'auto')}' moe_expert_parallel_size={args.ep_size} "
            f"kv_cache_config=KvCacheConfig(enable_block_reuse=True, dtype='auto') "
            f"moe_config=MoeConfig(backend='{backend}', max_num_tokens=None)"
        )

    def get(self, path, model):
        return {"/v1/models": {"data": [{"id": Path(self.model).name}]}, "/version": {"version": "1.4.0"}}[path]

    def post(self, path, body, model):
        if path != "/v1/completions":
            raise KeyError(path)
        if body.keys() - self.FIELDS or "model" not in body:
            raise Refused(f"Extra inputs are not permitted: {body.keys() - self.FIELDS}")
        if model.drafts and body.get("logprobs"):
            raise Refused("The following output options are not supported with speculative decoding: logprobs.")
        if body.get("top_k", 0) < 0:
            raise Refused("top_k is negative")
        # As under --generation-config auto, with a repetition penalty in the model's generation_config.json.
        penalty = body.get("repetition_penalty", 1 + float(os.environ.get("PENALTY", 0))) - 1
        replies = model.generate(body["prompt"], body["max_tokens"], body.get("stop"), body.get("ignore_eos"), penalty)
        return {"choices": [self._choice(index, reply, body, model) for index, reply in enumerate(replies)]}

    def _choice(self, index, reply, body, model):
        choice = {"index": index, "finish_reason": reply.finish, "logprobs": None}
        choice["token_ids"] = None if body.get("detokenize", True) else reply.tokens
        choice["avg_decoded_tokens_per_iter"] = len(reply.tokens) / reply.steps
        if (k := body.get("logprobs")) and model.sends_logprobs:
            choice["logprobs"] = {
                "token_logprobs": [float(row[token]) for token, row in zip(reply.tokens, reply.rows, strict=True)],
                "top_logprobs": [{model.text(token): value for token, value in top(row, k)} for row in reply.rows],
            }
        return choice


DIALECTS = {"vllm": Vllm, "sglang": Sglang, "trtllm": Trtllm}
