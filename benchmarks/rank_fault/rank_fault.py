"""One expert's weights scaled on one rank alone, as a plugin of vLLM and SGLang. Put this folder on PYTHONPATH.

The fault is made at the first step after the file that FAULT_FILE names appears. That holds JSON: `rank`, `replica`,
`layer` as a place among the model's MoE layers and then its drafter's, `slot` among the rank's experts, and `factor`.
"""

import json
import os
from functools import cache, wraps
from pathlib import Path

import torch

made = []


@torch.inference_mode()
def make_fault(models, replica=0):
    if made or not (path := Path(os.environ["FAULT_FILE"])).exists():
        return
    made.append(fault := json.loads(path.read_text()))
    layers = [module for model in models for module in model.modules() if hasattr(module, "w2_weight")]
    if (fault["rank"], fault["replica"]) == (torch.distributed.get_rank(), replica):
        layers[fault["layer"]].w2_weight[fault["slot"]] *= fault["factor"]


def before(owner, name, action):
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(self, *args, **named):
        action(self)
        return original(self, *args, **named)

    setattr(owner, name, wrapped)


@cache
def in_vllm():
    from vllm.v1.worker.gpu_worker import Worker

    def in_worker(worker):
        make_fault(model for model in (worker.get_model(), worker.get_draft_model()) if model is not None)

    for step in ("execute_model", "execute_dummy_batch"):
        before(Worker, step, in_worker)


@cache
def in_sglang():
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_parallel

    runners = []
    before(ModelRunner, "load_model", runners.append)

    def in_scheduler(_):
        replica = get_parallel().dp_rank if get_parallel().dp_size > 1 else 0
        make_fault((runner.model for runner in runners), replica)

    before(Scheduler, "process_input_requests", in_scheduler)
