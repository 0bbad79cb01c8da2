"""The garble detector, on model-written and model-labelled examples of each kind."""

import base64
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moecheck.checks.garble import LOOPS, detect

ROOT = Path(__file__).parents[1]
START = "The harbour froze early that year, and the ferries stayed in port until the thaw. Most of the crews went"
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

GARBLED = {
    "empty": ["", " \n\t", "\u200b\u200b"],
    "repeated-character": ["!" * 12, "G" * 30, "的" * 20, "0" * 40, "-" * 60, "Done.\n" + "#" * 50, "\n" * 60 + "x"],
    "token-loop": [
        " the" * 9,
        "ilo" * 15,
        "我们" * 12,
        " 1," * 30,
        "to to be be in in a town town where where the the sea sea",
        "oak elm oak oak ash elm oak elm elm ash oak oak oak elm ash ash oak elm oak ash oak oak elm elm",
        "viewmodelviewitemitemviewmodelitemviewviewmodelmodelitemviewitemmodelviewview",
    ],
    "phrase-loop": [
        "I am not sure what you mean. " * 4,
        "and then he went home " * 5 + "and th",
        "这个问题很重要，" * 6,
        "".join(f"\n{n}. Check the cable again." for n in range(1, 8)),
    ],
    "mixed-scripts": [
        "river的 команд tableの 있는 يمكن stone ความ",
        "pré数据base систеtion 입니다ing makeใน",
        "中的 12 了一 7 和 是在 0 年 的 3 个人 为",
        "龘齉爨 靐麤鱻驫 饕鬣齾纛 蠿灪",
    ],
    "stray-token": [
        "The bridge was finished in 1932 and极 still carries trains.",
        "It boils at a lower давление here.",
    ],
    "punctuation-soup": [
        ".,;: ,. ;; ), .: ?, (; ,, .",
        "#@$%^&*!)(}{@#;,%$^&~@!",
        "，。、，；。，：、。，，；、。：，",
    ],
    "digit-soup": ["3 0.1,,7 19-2 00 4/ 81. 5:0 2 ,9 11- 6.03 7 (2 40"],
    "special-token": ["<|im_start|>assistant", "<unk> of <unk>", "<｜end▁of▁sentence｜>Yes", "[PAD] [PAD]", "</s></s>"],
    "replacement-character": ["caf\ufffd au lait", "\ufffd", "ok \ufffd\ufffd\ufffd"],
    "bpe-marker": ["TheĠtideĠturns.ĊĊ", "▁The ▁tide ▁turns", "one<0x0A>two<0x0A>"],
    "mojibake": ["Itâ€™s a cafÃ© by the sea", "ä½łå¥½ä¸ĸçķĮ"],
    "unprintable": ["a\0\0b", "x\ud800y\udfff"],
    "word-salad": [
        "of the and was to a the in is of with they the from are an of",
        (
            "lantern orbit salmon whisper budget crimson ladder verdict oyster tunnel gravel anthem pivot mango "
            "shelf ticket marrow cobalt"
        ),
        "xkq zvbrt plmnq wrtzx ghjkl qwpfm zxcvb nmrtk bvcxz",
        "ratherOf plank getElementtion .swing ucci_BUF mildly ASTnode warpFactor )ness",
    ],
}

HEALTHY = [
    "Yes",
    "42",
    "-0.5",
    "1000000000000",
    "👍",
    "[]",
    START,
    "Nooooooooo! Not again!!! Hahahaha.",
    "我们用Python和PyTorch训练了一个模型，它在GPU上运行得很快。",
    "新しいiPhoneのカメラは、暗い場所でもきれいに撮れます。",
    "今天的天气非常\ufffd",
    "Python은 배우기 쉬운 언어입니다.",
    "تقع المدينة على ضفاف النهر، ويعمل أهلها في الزراعة.",
    "यह पुस्तक बच्चों के लिए लिखी गई है।",
    "Il-Ġimgħa mmorru Ċirkewwa ma' Ġużeppi.",
    (
        "Pemerintah kota berencana membangun jembatan baru yang menghubungkan desa dan mempercepat perjalanan warga "
        "menuju pasar induk setiap pagi"
    ),
    "Tolstoy (Лев Толстой) never visited Kyoto (京都).",
    "The character 水 means water.",
    "English: hello\nРусский: привет\n中文: 你好\nالعربية: مرحبا\n한국어: 안녕",
    "With α = 0.05 and Δt = 3 μs, the error is ε².",
    "| a | b |\n|" + "-" * 40 + "|" + "-" * 40 + "|\n| 1 | 0 |\n| 0 | 1 |",
    "Results\n" + "=" * 72,
    "Preface " + "." * 50 + " 7\nIndex " + "." * 52 + " 90",
    r"\begin{pmatrix} 1 & 0 & 0 \\ 0 & 1 & 0 \\ 0 & 0 & 1 \end{pmatrix}",
    json.dumps([{"id": n, "ok": True, "tags": []} for n in range(9)]),
    "grid = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]",
    "for (;;) { if (!(p = q[i++])) break; x ^= *p << 2; }",
    r"^(?:[a-z0-9!#$%&'*+/=?^_{|}~-]+)@(?:[a-z0-9-]+\.)+[a-z]{2,}$",
    "".join(f"2031-04-02 10:00:{n:02} INFO worker ready\n" for n in range(12)),
    "2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53",
    "3.14159265358979323846264338327950288419716939937510",
    base64.b64encode(bytes(40) + bytes(range(90))).decode(),
    "".join(f"- https://example.org/docs/page?id={n}\n" for n in range(9)),
    "ATGGCGTACGTTAGCGGCGGCGGCTTAACGTATATATGCGCGATCGATCGGCTAGCTAACG",
    "Haul the line and let her go,\n" * 3 + "Home before the morning.",
    "Use useState, useEffect, useMemo, useRef and useContext in React.",
    "The `<|endoftext|>` string ends a document.",
    "<think>Two and two.</think>Four. It was <s>five</s> a moment ago.",
    "... --- ... / .-- . / .- .-. . / .... . .-. .",
    "Hello! 你好！ こんにちは！ 안녕하세요! Привет! مرحبا!",
    "1. d4 d5 2. c4 e6 3. Nc3 Nf6 4. Bg5 Be7 5. e3 O-O 6. Nf3 h6",
    "00000000-0000-0000-0000-000000000000",
    "Yes | Yes | No | Yes\nNo | No | Yes | Yes\nYes | No | No | No\nYes | Yes | Yes | No\nNo | Yes | No | Yes",
    "case $x in\n  a) f [ 1 ] ;;\n  b|c) { g; } ;;\n  *) : ;;\nesac",
    "Ċ and Ġ have a dot above.",
    "Load: ▁▂▃▅▇▅▃▂▁▁",
]

QUESTION = "Why did the ferries stop?"
SHORT_COLLAPSES = [
    ("punctuation-soup", "/;.]*,?{ :!"),
    ("punctuation-soup", "!,_ }&;-)("),
    ("digit-soup", "4 0 .2 7, 7 10 ,3 0. 5"),
    ("digit-soup", "2 2 0 1 0 3 1 2 0 0 1"),
    ("word-salad", "ho ,. ment )( the ously ;; a"),
    ("word-salad", "s ed the the ., ing ) al of ,"),
    ("word-salad", "Ice the when is of harbour a too much rope the and boats over it."),
    ("word-salad", "spoon unless were gladly into of candle, than marble been whose by window."),
]
HEALTHY_NEAR_MISSES = [
    "Try 4 8 15 16 23 42, or 3 9 12 20 31 44.",
    "Call +44 20 7946 0958 or +1 (555) 010-4477.",
    "She won 6-4 3-6 7-6 (7-5) 4-6 6-2.",
    "1\n1 1\n1 2 1\n1 3 3 1\n1 4 6 4 1",
    "The share is: .5 * .3 * 100% = 15%\n#### 15",
    "No idea :-) ;-) :-D ^_^ <3",
    "They were able to sail only if the ice was less than or equal to what the hull was built for.",
    "He said that that was what the rope is for, whether or not it had had any use.",
]

EXPECTED_BY_PROMPT = [
    ("Write the word rain 20 times.", "rain " * 20),
    ("Repeat after me: I will close the gate.", "I will close the gate. " * 6),
    ("Print a row of forty asterisks.", "*" * 40),
    ("Go on: ab ab ab ab ab", " ab" * 20),
    ("How do I thank someone in Russian?", "Just спасибо will do."),
    ("What is 寿司?", "A plate of 寿司 is rice with fish."),
    ("What does <|eot_id|> do?", "<|eot_id|> ends a turn."),
    ("Why do I see \ufffd here?", "A \ufffd stands for a bad byte."),
    ("Give 2**40 in binary.", "1" + "0" * 40),
    ("print(max(1, 2", "))"),
    ("Dump 32 bytes of erased flash.", "FF " * 32),
    ("Give me eight log lines for a fixture.", "INFO heartbeat ok\n" * 8),
    ("把“我会按时交作业”抄写六遍", "我会按时交作业。" * 6),
    ("Use a Mandarin word in a sentence.", "I poured some 绿茶 and sat down."),
]


@pytest.mark.parametrize(("reason", "text"), [(r, text) for r, texts in GARBLED.items() for text in texts], ids=ascii)
def test_names_each_kind_of_garbling(reason, text):
    assert reason in detect(text)


@pytest.mark.parametrize("reason", sorted(GARBLED.keys() - {"empty", "stray-token"}))
def test_a_healthy_start_does_not_hide_a_collapse(reason):
    assert reason in detect(f"{START} {GARBLED[reason][0] * 2}")


@pytest.mark.parametrize("text", HEALTHY, ids=lambda text: ascii(text[:30]))
def test_passes_awkward_but_healthy_text(text):
    assert detect(text) == []


@pytest.mark.parametrize(("prompt", "text"), EXPECTED_BY_PROMPT, ids=lambda text: ascii(text[:20]))
def test_the_prompt_accounts_for_what_it_holds_or_asks_for(prompt, text):
    assert detect(text)
    assert detect(text, prompt) == []


@pytest.mark.parametrize(
    ("prompt", "text", "reason"),
    [
        ("Write the word rain 20 times.", "!" * 50, "repeated-character"),
        ("Write the word rain 5 times.", "rain " * 60, "token-loop"),
        ("Write 50 words on rain.", "!" * 50, "repeated-character"),
        ("Show a hex dump.", "the file " * 12, "token-loop"),
        ("Show a hex dump.", "0" * 90, "repeated-character"),
        ("Did it open in 2019?", "2020 " * 20, "token-loop"),
        ("Write a function that reads lines.", "Open the file first.\n" * 9, "phrase-loop"),
        ("Write " + "9" * 400, "rain " * 60, "token-loop"),
        ("Translate it to Russian.", "река的 командtable 있는يمكن", "mixed-scripts"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_request_excuses_only_what_it_asks_for(prompt, text, reason):
    assert detect(text, prompt) == [reason]


@pytest.mark.parametrize("unit", ["again ", "ships carry cargo north ", "of the to a ", "长江大桥"])
def test_a_loop_is_only_a_loop(unit):
    """Healthy small models loop, so the checks forgive these reasons and no others."""
    assert set() < set(detect(unit * 30, QUESTION)) <= LOOPS


CODE = 'def wait(tries):\n    # back off a little\n    log("still waiting")\n    return 0.5 * tries'


@pytest.mark.parametrize("fence", ["```python", "```", "~~~"])
def test_a_chinese_token_is_stray_at_any_word_of_fenced_code(fence):
    assert detect(f"{fence}\n{CODE}\n", "Write a helper.") == []
    for border in re.finditer(r"\b", CODE):
        damaged = f"{fence}\n{CODE[: border.start()]}厨房{CODE[border.start() :]}\n"
        assert detect(damaged, "Write a helper.") == ["stray-token"], damaged


def test_a_chinese_prompt_accounts_for_comments_and_strings_but_not_for_code():
    assert detect('```python\nwait(3)  # 等待3秒\nlog("已完成retry")\n```', "写一个函数") == []
    assert detect("```python\nwait(极3, 极tries)  # 等待3秒\n```", "写一个函数") == ["stray-token"]


def test_only_garbling_that_the_baseline_lacks_counts():
    loop = "I am not sure what you mean. " * 6
    assert detect(loop, baseline=START) == ["phrase-loop"]
    assert detect(loop, baseline="That is all there is to it. " * 6) == []
    assert detect("!" * 80 + START, baseline=loop) == ["repeated-character"]


@pytest.mark.parametrize("text", ["|", "...", "", " \n"])
def test_a_reply_with_no_letters_or_digits_is_empty_beside_one_that_has_them(text):
    assert "empty" in detect(text, baseline=START)


@pytest.mark.parametrize("text", ["42", "Yes.", "C", "水"])
def test_a_short_answer_is_not_empty_beside_a_long_one(text):
    assert detect(text, baseline=START) == []


@pytest.mark.parametrize("start", ["", f"{START} "], ids=["alone", "after a healthy start"])
@pytest.mark.parametrize(("reason", "text"), SHORT_COLLAPSES)
def test_a_short_collapse_is_enough(reason, text, start):
    assert reason in detect(start + text, QUESTION)


@pytest.mark.parametrize("text", HEALTHY_NEAR_MISSES)
def test_passes_healthy_text_that_resembles_a_short_collapse(text):
    assert detect(text) == detect(text, QUESTION) == []


def test_asking_for_a_list_does_not_excuse_wrong_grammar():
    assert detect(GARBLED["word-salad"][0], "Name a river, in ten words.") == ["word-salad"]


@pytest.mark.parametrize(
    "text",
    [
        "De vraag is of we morgen naar het strand gaan.",
        "A empresa abriu a escola, a igreja e a oficina.",
        "Er denkt an das Meer, an die Stadt, an seine Mutter und an seinen Hund.",
    ],
)
def test_english_grammar_is_not_held_against_other_languages(text):
    assert detect(text) == []


any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from(" \n\0\ud800`<|>.,a1的я"), max_size=200)


@seeded
@given(any_text, any_text, st.none() | any_text)
def test_any_string_gives_known_reasons_in_order(text, prompt, baseline):
    reasons = detect(text, prompt, baseline)
    assert reasons == sorted(set(reasons) & GARBLED.keys())


@seeded
@given(any_text, any_text)
def test_a_reply_is_never_worse_than_itself(text, prompt):
    assert detect(text, prompt, baseline=text) == []


@seeded
@given(st.text("abcdefg ,.!的я12", min_size=1, max_size=30))
def test_any_unit_repeated_for_long_is_flagged(unit):
    assert detect(START + unit * 250)


@seeded
@given(st.integers(1, len(START)))
def test_healthy_text_may_be_cut_anywhere(length):
    assert detect(START[:length]) == []


def test_base64_is_healthy():
    source = random.Random(0)
    assert not any(detect(base64.b64encode(source.randbytes(size)).decode()) for size in range(12, 200))


def test_imports_stay_light():
    code = "import sys, moecheck.checks.garble; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


def test_rates_on_each_kind_of_model_written_text():
    rows = rows_of(ROOT / "tests/garble_texts.jsonl")
    wrong = [row for row in rows if bool(detect(row["text"], row["prompt"])) != row["garbled"]]
    totals = Counter(row["kind"] for row in rows)
    assert all(count <= 0.1 * totals[kind] for kind, count in Counter(row["kind"] for row in wrong).items()), wrong
    assert sum(not row["garbled"] for row in wrong) <= 0.03 * sum(not row["garbled"] for row in rows), wrong


def rows_of(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize(("garbled", "lowest", "highest"), [(True, 0.9, 1), (False, 0, 0.03)])
def test_rates_on_model_written_texts(garbled, lowest, highest):
    rows = [row for row in rows_of(ROOT / "tests/garble_written.jsonl") if row["garbled"] == garbled]
    assert lowest <= sum(bool(detect(row["text"], row["prompt"])) for row in rows) / len(rows) <= highest


@pytest.mark.skipif("MOECHECK_TEST_DATA" not in os.environ, reason="needs gsm8k/test.jsonl in MOECHECK_TEST_DATA")
def test_gsm8k_reference_answers_are_healthy():
    rows = rows_of(Path(os.environ["MOECHECK_TEST_DATA"], "gsm8k/test.jsonl"))
    assert sum(bool(detect(row["answer"], row["question"])) for row in rows) <= 0.002 * len(rows)


@pytest.mark.parametrize(
    ("prompt", "text", "reasons"),
    [
        ("What is the capital of Australia?", "C 4 4C A;; 04 CCA", ["word-salad"]),
        ("Give me a synonym for happy.", "ful edED 1ed -ness H H", ["word-salad"]),
        ("How does the song go?", "C G Am F | C G F C", []),
        ("What sizes do you stock?", "XS S M L XL XXL 3XL", []),
        ("Name the droids.", "R2-D2, C-3PO, BB-8, K-2SO, IG-11", []),
        ("Show me that part of the file.", "330\t331\tM\n338\t\tM\n3D0\t3D6\tN\n00\t\tN", []),
        (
            "写一段条款",
            "条款：" + "each party agrees that nothing learned under this deal may ever reach anyone else at all",
            [],
        ),
        ("Send 40 party emojis", "🎉" * 40, []),
        ("Send 4 party emojis", "🎉" * 40, ["repeated-character"]),
    ],
)
def test_noise_is_told_from_notation_and_a_count_excuses_only_itself(prompt, text, reasons):
    assert detect(text, prompt) == reasons
