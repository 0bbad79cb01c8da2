"""A server that only describes itself, so that what is read from a log can be tested in milliseconds."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from serving import RECORDINGS
from tokenizers import Tokenizer, models

from moecheck.config.target import Target
from moecheck.engines import open_engine

CONFIG = {"model_type": "qwen3_moe", "hidden_size": 64, "num_hidden_layers": 4, "dtype": "bfloat16"}
SGLANG_INFO = {"dtype": "auto", "quantization": None, "kv_cache_dtype": "auto", "device": "cuda", "tp_size": 1}
SGLANG_INFO |= {"ep_size": 1, "speculative_algorithm": None}


def compressed(weights, activations=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


FP8, INT4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "int"}
NVFP4, MXFP4 = ({"num_bits": 4, "type": "float", "group_size": size} for size in (16, 32))
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def endpoints(engine, version, model, backend, info):
    if engine == "llamacpp":
        models = json.loads((RECORDINGS / "replies/llamacpp_models.json").read_bytes())["response"]
        models["data"][0]["meta"] |= info
        props = {"model_path": model, "build_info": version, "total_slots": 16}
        return {"/v1/models": models, "/props": props | {"default_generation_settings": {"n_ctx": 2048, "params": {}}}}
    if engine == "sglang":
        info = SGLANG_INFO | {"version": version, "moe_runner_backend": backend or "auto"} | info
        return {"/server_info": info, "/model_info": {"model_path": model}}
    card = {"id": model, "root": model, "max_model_len": 4096}
    return {"/v1/models": {"data": [card]}, "/version": {"version": version}}


@contextmanager
def serving(replies):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in replies else 404)
            self.end_headers()
            self.wfile.write(json.dumps(replies.get(self.path)).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.001])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def write_model(folder, quantization=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    return folder


@contextmanager
def attached(engine, version, model, log=None, info=None, **fields):
    with serving(endpoints(engine, version, str(model), fields.get("backend"), info or {})) as url:
        target = Target(engine=engine, model=str(model), url=url, server_log=log and str(log), **fields)
        with closing(open_engine(target)) as opened:
            yield opened
