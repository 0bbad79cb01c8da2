"""`moecheck garble`."""

import json

import pytest

SOUND, LOOP = "The tide turns twice a day.", " the" * 30


def test_garble_reads_json_lines(moecheck, tmp_path):
    lines = [{"id": "a", "text": SOUND, "prompt": "Tides?"}, {"text": LOOP}]
    (tmp_path / "replies.jsonl").write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    result = moecheck("garble", "replies.jsonl", "--json")
    assert result.code == 1
    assert result.json == {
        "samples": [
            {"id": "a", "garbled": False, "reasons": []},
            {"id": "2", "garbled": True, "reasons": ["token-loop"]},
        ]
    }


@pytest.mark.parametrize(("text", "code"), [(f"{SOUND}\n\nIt is the Moon's doing.\n", 0), (LOOP, 1), ("", 2)])
def test_garble_reads_plain_text(moecheck, tmp_path, text, code):
    (tmp_path / "reply.txt").write_text(text)
    assert moecheck("garble", "reply.txt").code == code


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2"),
        (b'{"reply": "a"}', "no 'text'"),
        (b"", "empty"),
        (b"\xff\xfe{", "UTF-8"),
    ],
)
def test_garble_names_what_is_wrong_with_a_file(moecheck, tmp_path, content, phrase):
    (tmp_path / "replies.jsonl").write_bytes(content)
    result = moecheck("garble", "replies.jsonl")
    assert result.code == 2 and phrase in result.err
