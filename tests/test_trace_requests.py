"""`trace --requests`: the logged prompts go through the real tap, beside the trace's own traffic."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import pytest
from serving import write_log
from tapped_model import TappedModel

from moecheck.checks import trace
from moecheck.config.loading import parse_recipe
from moecheck.engines.auditing import TraceRequest
from moecheck.engines.model_files import ModelFiles
from moecheck.engines.server.agent.engine import ServerWithAgent
from moecheck.engines.server.agent.tracing import Tracing
from moecheck.engines.server.tokenizer import FileTokenizer
from moecheck.store.snapshot import Measurement

RARE_TOKEN, LAYER = 2047, 1


class Asked(Exception):
    pass


def planned(folder, *rows):
    """The prompts that the check hands to an engine, and what it notes of them."""

    def traced(request):
        raise Asked(request)

    engine = Mock(spec=ServerWithAgent, tokenizer=FileTokenizer(ModelFiles(str(folder), None)), traced=traced)
    recipe = parse_recipe({"trace": {"max_position": 320}, "serving": {"requests": write_log(*rows)}})
    plan = trace.plan("trace", recipe, engine)
    with pytest.raises(Asked) as asked:
        next(plan.measure(Measurement(plan.header)))
    return asked.value.args[0].logged, plan.header.about["logged"]


def test_chats_texts_and_tokens_become_prompts_until_the_taps_are_full(moecheck, chat_model):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    rows = [{"messages": [{"role": "user", "content": "Hello."}]}, image, {"prompt": "The ferry"}]
    (chat, text, tokens), counts = planned(chat_model, *rows, {"prompt": list(range(400))}, {"prompt": "No room"})
    decode = FileTokenizer(ModelFiles(str(chat_model), None)).decode
    assert (decode(chat), decode(text)) == ("<|user|>Hello.\n<|assistant|>", "The ferry")
    assert tokens == list(range(80, 400)) and counts == {"traced": 3, "all": 5}


@pytest.mark.slow
def test_a_fault_that_only_a_logged_prompt_triggers_is_placed(model, tmp_path):
    server, seen = TappedModel(model("qwen3_moe")), {}
    server.network.register_forward_pre_hook(lambda _, given: seen.update(tokens=given[0]))

    def after_the_rare_token(rows, step):
        is_a_run = (seen["tokens"] == RARE_TOKEN).sum(dim=1) > 8
        return rows.where(~is_a_run[:, None, None], 1.5 * rows)

    server.spoil(f"model.layers.{LAYER}.mlp", after_the_rare_token)
    assert server.traced().status == "pass"
    request = TraceRequest(range(1, 999), [], max_position=320, logged=[[*range(5, 45), *[RARE_TOKEN] * 12]])
    tracing = Tracing(None, Mock(context_length=320), MagicMock(dialect=server), MagicMock(ranks=server))
    with ThreadPoolExecutor(1) as server.client:
        result = server.judged(tracing.record_taps(request, tmp_path))
    assert result.status == "fail" and {tuple(finding.layers) for finding in result.findings} == {(LAYER,)}
