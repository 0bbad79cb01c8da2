"""Models whose files are not transformers' usual ones: Kimi's, Mistral's and ModelOpt's."""

import json
from base64 import b64encode
from pathlib import Path

import pytest
from attached import FP8, NVFP4, attached, compressed, write_model
from huggingface_hub import constants

RANKS = [*(bytes([byte]) for byte in range(256)), b"lo", b"he", b"hel", b"hello", b" w", b"12", b"123", b"1234"]
RANKS += ["中".encode()[:2], "中".encode(), "a中".encode()]
ID = {token: rank for rank, token in enumerate(RANKS)}
TEMPLATE = "{{ bos_token }}[INST]{{ messages[0].content }}"


def write_kimi(folder):
    write_model(folder, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(token), ID[token]) for token in RANKS))
    added = {0: ("[BOS]", True), 1: ("[EOS]", True), 5: ("<think>", False)}
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {len(RANKS) + n: {"content": text, "special": on} for n, (text, on) in added.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_mistral(folder, **params):
    folder.mkdir(parents=True)
    (folder / "params.json").write_text(json.dumps({"dim": 64, "n_layers": 2, **params}))
    tekken = {
        "config": {"pattern": r" ?\w+|\s+|.", "default_num_special_tokens": 10, "default_vocab_size": 10 + 260},
        "vocab": [{"rank": ID[token], "token_bytes": b64encode(token).decode()} for token in RANKS],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def precision(ran):
    return [ran.dtype, ran.quant, ran.activations, ran.kv_cache]


def test_kimis_tokenizer(tmp_path):
    with attached("vllm", "0.35.0", write_kimi(tmp_path / "kimi")) as engine:
        tokenizer, text = engine.tokenizer, "[BOS]hello w1234a中<think>"
        pieces = [b"hello", b" w", b"123", b"4", b"a", "中".encode()]  # digits come in threes, and Han stands apart
        assert tokenizer.encode(text) == [len(RANKS), *(ID[piece] for piece in pieces), len(RANKS) + 5]
        assert tokenizer.decode(tokenizer.encode(text + "\x00é\xad\n")) == text + "\x00é\xad\n"
        assert tokenizer.without_special_tokens(text) == text.removeprefix("[BOS]")
        assert tokenizer.decode([len(RANKS) + 255]) == f"<|reserved_token_{len(RANKS) + 255}|>"
        assert precision(engine.ran()) == ["bfloat16", "fp8-block", "fp8", None]


def test_mistrals_tokenizer(tmp_path):
    with attached("vllm", "0.35.0", write_mistral(tmp_path / "mistral")) as engine:
        tokenizer = engine.tokenizer
        # " w" is in the file, but past the vocabulary's size.
        assert tokenizer.encode("hello w") == [1, *(10 + ID[piece] for piece in (b"hello", b" ", b"w"))]
        chat = tokenizer.render_chat([{"role": "user", "content": "hello"}], {})
        assert tokenizer.encode(chat, add_special_tokens=False) == [1, 3, 10 + ID[b"hello"]]
        assert (tokenizer.start_token, tokenizer.end_token) == (1, 2)


@pytest.mark.parametrize(
    ("params", "quant", "activations"),
    [
        ({}, "none", None),
        ({"quantization_config": compressed(NVFP4, NVFP4)}, "nvfp4", "nvfp4"),
        ({"quantization": compressed(FP8)}, "fp8", None),
        ({"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}, "fp8", "fp8"),
        ({"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK"}}, "fp8-block", "fp8"),
    ],
)
def test_mistrals_precision(tmp_path, params, quant, activations):
    with attached("sglang", "1.0.1", write_mistral(tmp_path / "mistral", **params)) as engine:
        assert precision(engine.ran()) == ["bfloat16", quant, activations, None]
        assert engine.ran().hidden_size == 64


def test_a_mistral_model_is_found_in_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--maker--large", "a" * 40
    write_mistral(repository / "snapshots" / commit, quantization_config=compressed(NVFP4))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with attached("vllm", "0.35.0", "maker/large") as engine:
        assert engine.ran().quant == "nvfp4"


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, ["nvfp4", "nvfp4", "fp8"]),
        ({"quant_algo": "W8A16", "kv_cache_quant_algo": None}, ["int8", None, None]),
    ],
)
def test_modelopts_precision(tmp_path, stated, expected):
    model = write_model(tmp_path / "model")
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    with attached("trtllm", "1.4.0", model, quant=stated["quant_algo"].lower()) as engine:
        assert (precision(engine.ran())[1:], engine.ran().mismatches) == (expected, [])


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer_config.json", "{}", "has no tokenizer.json"),
        ("tiktoken.model", "not base64!", "Cannot read tiktoken.model"),
        ("tiktoken.model", "", "no token for 256 of the 256 bytes"),
        ("tekken.json", "[]", "Cannot read tekken.json"),
        ("config.json", "[1]", "not a JSON object"),
        ("config.json", '{"quantization_config": "fp8"}', "malformed"),
    ],
)
def test_what_cannot_work_is_refused_before_the_server_starts(moecheck, recipe, tmp_path, file, content, words):
    model = write_kimi(tmp_path / "kimi")
    (model / file).write_text(content)
    target = {"engine": "vllm", "model": str(model), "server": {"command": ["sh", "-c", "touch started"]}}
    result = moecheck("run", recipe(target=target), "--no-baseline")
    assert result.code == 2 and words in result.err and not Path("started").exists()
