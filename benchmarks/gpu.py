"""On one large GPU: the time to a verdict, and generation against transformers' `generate`.

The model has Qwen3-30B-A3B's shape and random weights, built in place, so nothing is downloaded and no checkpoint is
read: the audit compares the weights with a copy of themselves.
"""

import argparse
import gc
import random
import tempfile
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

from moecheck.checks.judging import judge
from moecheck.compare.verdict import Verdict
from moecheck.config.recipe import Recipe
from moecheck.config.target import DEFAULT_MODEL, Target
from moecheck.engines.protocol import GenerateRequest, Generation, Logprobs, ScoreRequest
from moecheck.engines.transformers.deployment import Deployment
from moecheck.engines.transformers.engine import LocalEngine
from moecheck.engines.transformers.source import ModelSource
from moecheck.errors import NoVerdict
from moecheck.pipeline import runner
from moecheck.pipeline.planning import plan_checks

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


class RandomSource(ModelSource):
    def load(self):
        torch.backends.cuda.enable_cudnn_sdp(False)  # as ModelSource does; `generate` gains from it too
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(self.config, dtype=self.dtype).eval().requires_grad_(False)
        # By default, attention soon makes all tokens alike, and a step reads only a few experts' weights.
        model.get_input_embeddings().weight.normal_()
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.mul_(0.05)
        return model


class RandomCheckpoint:
    def __init__(self, deployment):
        self._live = deployment.live

    def read(self, layer):
        return {name: tensor.clone() for name, tensor in self._live(layer.number).experts.state_dict().items()}

    def read_around_experts(self, layer):
        return self._live(layer.number).around_experts()


class RandomDeployment(Deployment):
    checkpoint = property(RandomCheckpoint)


class RandomEngine(LocalEngine):
    deployment_class = RandomDeployment


def timed(work: Callable) -> tuple[float, object]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - started, result


def workload() -> list[GenerateRequest]:
    draw = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [draw.randrange(100, 40000) for _ in range(count)]

    prefix = tokens(700)
    return [GenerateRequest(prefix + tokens(draw.randint(30, 90)), draw.randint(50, 250)) for _ in range(256)]


def with_generate(model, requests: list[GenerateRequest], batch_size: int) -> None:
    """As lm-eval calls it: longest prompts first, padded on the left, each batch until its last reply ends."""
    ordered = sorted(requests, key=lambda request: -len(request.prompt))
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        width = len(batch[0].prompt)
        ids = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in batch], device=model.device)
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=max(r.max_tokens for r in batch), do_sample=False)


def regret(engine: LocalEngine, requests: list[GenerateRequest], replies: list[Generation]) -> float:
    """How far below the top token the written ones lie when scored again, in nats. Only near-ties should add to it."""
    batch = [
        ScoreRequest(r.prompt + reply.tokens[:40], len(r.prompt)) for r, reply in zip(requests, replies, strict=True)
    ]
    logprobs = Logprobs.join([scores.logprobs for scores in engine.score(batch, top_k=1)])
    return float((logprobs.top[:, 0] - logprobs.chosen).mean())


def time_verdict(engine: LocalEngine, target: Target) -> None:
    """The first work after loading, so it pays for the GPU's warm-up. Judged against itself, which costs the same."""
    recipe = Recipe(target=target, allow_garbled=True)

    def work() -> Verdict:
        plans = plan_checks(recipe, engine)
        snapshot = runner.start_snapshot(recipe, engine, plans)
        runner.Runner(engine, snapshot, keep_going=True).measure(plans)
        return judge(snapshot, snapshot)

    seconds, verdict = timed(work)
    print(f"audit, replay and golden: {seconds:.1f} s, {verdict.outcome}")
    for check in verdict.checks:
        print(f"  {check.name}: {check.summary}", *(finding.message for finding in check.findings))


def time_generation(engine: LocalEngine, batch_sizes: list[int]) -> None:
    requests = workload()
    ours, replies = timed(lambda: dict(engine.generate(requests)))
    written, wanted = sum(len(reply.tokens) for reply in replies.values()), sum(r.max_tokens for r in requests)
    print(f"moecheck: {ours:.1f} s for {written} of {wanted} tokens")
    few = [GenerateRequest(request.prompt, 40) for request in requests[:8]]
    packed, plain = (
        regret(engine, few, side) for side in ([replies[n] for n in range(8)], engine.decode_batch(few, 1))
    )
    print(f"  regret {packed:.3f} nats a token; through `generate` {plain:.3f}")
    for size in batch_sizes:
        try:
            theirs, _ = timed(lambda size=size: with_generate(engine.model, requests, size))
            print(f"generate, batch {size}: {theirs:.1f} s, {theirs / ours:.1f} times as long")
        except (torch.OutOfMemoryError, NoVerdict):
            print(f"generate, batch {size}: out of memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[32, 64, 86, 128])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Qwen3MoeConfig(**SHAPE).save_pretrained(folder)
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder)
        target = Target(model=folder, dtype="bf16", device="cuda")
        engine = RandomEngine(target, RandomSource(target))
        seconds, _ = timed(lambda: engine.model)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; built in {seconds:.1f} s")
        time_verdict(engine, target)
        time_generation(engine, args.batch_sizes)


if __name__ == "__main__":
    main()
