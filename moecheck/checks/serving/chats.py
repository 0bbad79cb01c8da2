"""The built-in chats, as bodies of OpenAI-style requests. Their texts are model-written."""

import random
from typing import Any

from moecheck.checks import corpus

Body = dict[str, Any]

SYSTEM_MESSAGES = [
    "You are a patient teacher. You explain step by step, and give an example for each step.",
    "You write for the newsletter of a small town. Your style is warm and full of detail.",
    "You are a careful engineer. You name your assumptions, and say what could go wrong.",
]
FORMS = [
    "Write a long story about {}.",
    "Write a long letter to a friend about {}.",
    "Invent a conversation of at least twenty turns between two people who disagree about {}.",
    "Write a detailed essay on {}, with several paragraphs.",
    "List twelve surprising ideas about {}, and explain each.",
    "Write a Python program that has to do with {}, and then explain how it works.",
]
SUBJECTS = [
    *("a lighthouse that is for sale", "keeping bees on a roof", "the last night train", "a flooded library"),
    *("learning to bake bread", "a map with one wrong street", "the tides", "a chess club in a hospital"),
    *("repairing old radios", "a winter market", "why bridges stay up", "a dog that delivers the post"),
]
EARLIER_TURNS = [
    {"role": "user", "content": "I have a free afternoon, and would like something to read."},
    {"role": "assistant", "content": "Gladly. Tell me what it should be about, and how long."},
]
OTHER_SCRIPTS = "Say 'good morning, and thank you' in Chinese, Russian, Greek and Hindi, and add three emoji."
TOOL = {
    "type": "function",
    "function": {
        "name": "book_ferry",
        "description": "Book seats on the next ferry to an island.",
        "parameters": {
            "type": "object",
            "properties": {
                "island": {"type": "string", "enum": ["Ash", "Birch", "Cedar"]},
                "seats": {"type": "integer"},
                "with_car": {"type": "boolean"},
            },
            "required": ["island", "seats", "with_car"],
        },
    },
}
BOOKING = {"role": "user", "content": "Book two seats on the ferry to Birch. We have no car."}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
SHORT_REPLY, TOOL_REPLY = 48, 160
ROOM_FOR_LONG_MESSAGES = 1000  # tokens
ARTICLES_IN_A_SYSTEM_MESSAGE = 3


def short_chats(chance: random.Random, context_length: int) -> list[Body]:
    """One of each shape that a chat template or a parser treats in its own way."""
    question = {"role": "user", "content": f"Say one sentence about {chance.choice(SUBJECTS)}."}
    system = {"role": "system", "content": chance.choice(SYSTEM_MESSAGES)}
    chats: list[Body] = [
        {"messages": [question]},
        {"messages": [system, question]},
        {"messages": [*EARLIER_TURNS, question], **STREAMED},
        {"messages": [{"role": "user", "content": OTHER_SCRIPTS}], **STREAMED},
    ]
    if context_length < ROOM_FOR_LONG_MESSAGES:
        return [chat | {"max_tokens": SHORT_REPLY} for chat in chats]
    # So long that a server's count of the prompt's tokens tells whether it was dropped.
    news = "\n".join(["You know today's news.", *chance.sample(corpus.articles(), ARTICLES_IN_A_SYSTEM_MESSAGE)])
    chats.append({"messages": [{"role": "system", "content": news}, {"role": "user", "content": "What is new?"}]})
    with_tool = {"messages": [BOOKING], "tools": [TOOL], "max_tokens": TOOL_REPLY}
    forced = with_tool | {"tool_choice": "required"}
    return [*(chat | {"max_tokens": SHORT_REPLY} for chat in chats), with_tool, forced, forced | STREAMED]


def long_chat(chance: random.Random, number: int) -> Body:
    """The shapes take turns, in cycles that share no factor with each other's."""
    messages = [{"role": "user", "content": chance.choice(FORMS).format(chance.choice(SUBJECTS))}]
    if number % 5 < 2:
        messages = [*EARLIER_TURNS, *messages]
    if number % 7 < 3:
        messages = [{"role": "system", "content": chance.choice(SYSTEM_MESSAGES)}, *messages]
    return {"messages": messages, **(STREAMED if number % 11 < 4 else {})}


def continuing(text: str) -> Body:
    return {"messages": [{"role": "user", "content": f"Continue this text:\n{text}"}]}
