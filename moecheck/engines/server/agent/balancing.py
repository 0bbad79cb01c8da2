"""Bringing a server to rebalance its experts, as it does under traffic."""

from itertools import count

from moecheck.engines.protocol import Engine, GenerateRequest
from moecheck.engines.server.agent.agent import Agent
from moecheck.progress import progress

MAX_INTERVAL = 10_000  # in steps. vLLM's default is 3,000, and SGLang's 1,000
INTERVALS_TO_WAIT = 2  # the experts may be moved layer by layer, over many steps
REPLY_TOKENS = 32
OPENINGS = ("The tide came in", "def parse(line):", "Der Zug nach Basel", "17 times 23 is")


def interval(agent: Agent) -> int | None:
    return agent.ranks.all[0].description.rebalance_interval


def rebalance(engine: Engine, agent: Agent) -> str | None:
    """Returns why no expert has moved, if none has."""
    if (steps := interval(agent) or 0) > MAX_INTERVAL:
        return f"the server makes one only every {steps:,} steps"
    ranks, model = agent.ranks, agent.model
    before = model.physical_ids()
    last_step = ranks.steps() + INTERVALS_TO_WAIT * steps * (ranks.all[-1].replica + 1)
    with progress("waiting for a rebalancing"):
        for turn in count():
            prompts = [engine.tokenizer.encode(f"{turn}. {opening}") for opening in OPENINGS]
            engine.decode_batch([GenerateRequest(prompt, REPLY_TOKENS) for prompt in prompts], top_k=1)
            has_moved = [now != then for now, then in zip(model.physical_ids(), before, strict=True)]
            if all(has_moved) or ranks.steps() > last_step:
                break
    return None if any(has_moved) else f"the server moved no expert in {INTERVALS_TO_WAIT * steps:,} steps"
