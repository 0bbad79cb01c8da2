"""The packed decoder and transformers' continuous batching, on one loaded Granite and the same prompts."""

import copy
import os
import time

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

from transformers import ContinuousBatchingConfig

from moecheck.config.files import PACKAGE, read_records
from moecheck.config.target import Target
from moecheck.engines import open_engine
from moecheck.engines.protocol import GenerateRequest

PROMPTS, PREFIX, OWN, WRITTEN = 16, 704, 64, 48
# Small pages let nearly all of the prefix be shared, and one prompt a step lets the second find the first one's pages.
BATCHING = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=PREFIX + OWN)


def main() -> None:
    engine = open_engine(Target(dtype="fp32", device="cpu"))
    articles = [engine.tokenizer.encode(record["article"]) for record in read_records(PACKAGE / "data/articles.jsonl")]
    prefix = [token for article in articles[PROMPTS:] for token in article][:PREFIX]
    prompts = [prefix + article[:OWN] for article in articles[:PROMPTS]]
    settings = copy.deepcopy(engine.model.generation_config)
    settings.update(do_sample=False, max_new_tokens=WRITTEN)

    started = time.perf_counter()
    candidate = dict(engine.generate([GenerateRequest(prompt, WRITTEN) for prompt in prompts]))
    between = time.perf_counter()
    outputs = engine.model.generate_batch(prompts, settings, BATCHING, warmup=False)
    packed, continuous = between - started, time.perf_counter() - between

    baseline = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    same = sum(candidate[index].tokens == baseline.get(tuple(prompt)) for index, prompt in enumerate(prompts))
    print(f"{PROMPTS} prompts, {len(prefix)} shared tokens, {sum(len(g.tokens) for g in candidate.values())} written")
    print(f"  moecheck: {packed:.1f} s")
    print(f"  generate_batch: {continuous:.1f} s; {continuous / packed:.1f} times as long; {same} same replies")


if __name__ == "__main__":
    main()
