"""What ran, from servers' logs: real ones where there are any, and otherwise lines in the form of the source."""

import pytest
from attached import BLOCK_FP8, FP8, INT4, MXFP4, NVFP4, attached, compressed, write_model
from serving import LOGS

from moecheck.errors import UsageError

FELL_BACK = ["backend fell back"]
BF16 = {"dtype": "bfloat16", "quant": "none", "activations": None, "kv_cache": None}
W8A8 = BF16 | {"quant": "fp8", "activations": "fp8"}
PRESUMED = ["activation precision"]


@pytest.fixture
def ran(tmp_path):
    def read(engine, version, log, checkpoint=None, **fields):
        path = tmp_path / "server.log"
        path.write_bytes(log if isinstance(log, bytes) else log.encode())
        with attached(engine, version, write_model(tmp_path / "model", checkpoint), path, **fields) as opened:
            return opened.ran().model_dump()

    return read


def real(name):
    return (LOGS / f"{name}.log").read_bytes()


def causes(ran):
    return [mismatch["cause"] for mismatch in ran["mismatches"]]


# The log's name, the checkpoint, the backend that ran, what is read, and what stays unverified.
REAL_LOGS = [
    ("vllm-0.26-bf16-triton", None, "triton", BF16, []),
    ("vllm-0.26-fp8-online", None, "triton", W8A8, PRESUMED),
    (
        "vllm-0.26-mxfp4-asked-cutlass-ran-marlin",
        compressed(MXFP4, MXFP4),
        "marlin",
        BF16 | {"quant": "mxfp4"},
        PRESUMED,
    ),
    ("vllm-0.32-int4-marlin", compressed(INT4), "marlin", BF16 | {"quant": "int4"}, PRESUMED),
    ("vllm-0.32-cpu-two-starts", None, "cpu", BF16 | {"dtype": "float32"}, ["KV cache precision"]),
    ("vllm-0.35-bf16-triton", None, "triton", BF16, []),
    ("vllm-0.35-block-fp8-deep-gemm", BLOCK_FP8, "deep_gemm", W8A8 | {"quant": "fp8-block"}, []),
    ("vllm-0.35-fp8-cutlass", compressed(FP8, FP8), "cutlass", W8A8, []),
    ("vllm-0.35-gpt-oss-mxfp4", {"quant_method": "mxfp4"}, "triton", BF16 | {"quant": "mxfp4"}, []),
    ("sglang-0.5.17-bf16-asked-cutlass-ran-triton", None, "triton", BF16, []),
    ("sglang-0.5.17-block-fp8-triton", BLOCK_FP8, "triton", W8A8 | {"quant": "fp8-block"}, PRESUMED),
    ("llamacpp-9222-f32-cpu-with-drafter", None, "cpu", BF16 | {"dtype": "float16"}, []),
]


@pytest.mark.parametrize(
    ("name", "checkpoint", "backend", "expected", "unverified"), REAL_LOGS, ids=[c[0] for c in REAL_LOGS]
)
def test_a_real_log(ran, name, checkpoint, backend, expected, unverified):
    engine, version = name.split("-")[:2]
    version = {"vllm": f"{version}.0", "sglang": version, "llamacpp": f"b{version}-3c585b3"}[engine]
    info = {"size": 4, "n_params": 1} if engine == "llamacpp" else {}

    def asking(**fields):
        return ran(engine, version, real(name), checkpoint, info=info, **fields)

    found = asking(backend=backend, dtype=expected["dtype"], quant=expected["quant"])
    assert {key: found[key] for key in expected} == expected
    assert (causes(found), found["unverified"], found["engine_version"]) == ([], unverified, version)
    assert found["evidence"] and found["notes"] == [] and "\r" not in "".join(found["evidence"])
    other = asking(backend="flashinfer_cutlass")
    assert (causes(other), other["backend"]) == (FELL_BACK, found["backend"])
    assert causes(asking(dtype="fp32" if expected["dtype"] != "float32" else "bf16")) == ["another dtype"]
    assert causes(asking(quant="nvfp4")) in (["another quantization"], ["left unquantized"])


def test_every_recorded_log_is_tested():
    failures = {"vllm-0.26-mistyped-backend", "vllm-0.32-cpu-failures"}
    assert {path.stem for path in LOGS.iterdir()} == {case[0] for case in REAL_LOGS} | failures


def test_a_log_of_another_version_is_not_this_servers(ran):
    with pytest.raises(UsageError, match="The log is of vLLM 0.26.0"):
        ran("vllm", "0.35.0", real("vllm-0.26-bf16-triton"))


def vllm_log(*lines, quantization=None, kv_cache="auto", version="0.35.0"):
    config = f"dtype=torch.bfloat16, tensor_parallel_size=1, quantization={quantization}, kv_cache_dtype={kv_cache},"
    start = ["non-default args: {}", f"Initializing a V1 LLM engine (v{version}) with config: {config} seed=0"]
    return "".join(f"INFO [utils.py:415] {line}\n" for line in [*start, *lines])


def table(*kernels, model="Qwen3MoeForCausalLM (m)", linear="unquantized [w=bfloat16]", attention="FLASH_ATTN"):
    rows = [("attention", attention), ("linear", linear), *(("moe", kernel) for kernel in kernels)]
    return [f"Backends selected for {model}:", *(f"  {kind:9} |     4 | {kernel:70} | a.b" for kind, kernel in rows)]


@pytest.mark.parametrize(
    ("kernel", "backend", "similar"),
    [
        ("TritonWNA16Experts", "triton", "marlin"),
        ("TritonOrDeepGemmExperts", "deep-gemm", "triton"),
        ("TritonOrCutlassExperts", "cutlass", "triton"),
        ("BatchedTritonExperts", "batched_triton", "deep_gemm"),
        ("UnfusedOAITritonExperts", "triton_unfused", "triton"),
        ("Nvfp4QuantizationEmulationTritonExperts", "emulation", "triton"),
        ("FlashInferExperts", "flashinfer_cutlass", "cutlass"),
        ("CutlassExpertsFp4", "cutlass", "flashinfer_cutlass"),
        ("TrtLlmNvFp4ExpertsMonolithic", "flashinfer_trtllm", "flashinfer_cutlass"),
        ("FlashInferCuteDSLBatchedExperts", "flashinfer_cutedsl", "flashinfer_moe_ep_cutedsl"),
        ("FlashInferMoeEpExperts", "flashinfer_moe_ep_mega_deep_gemm", "deep_gemm"),
        ("FlashInferB12xExperts", "flashinfer_b12x", "b12x"),
        ("BatchedHummingGroupedExperts", "humming", "marlin"),
        ("AiterW4A16ExpertsMonolithic", "aiter", "triton"),
        ("AiterW4A4ExpertsMonolithic", "aiter_triton_mxfp4_mxfp4", "aiter_triton_mxfp4_bf16"),
        ("Rdna3Int4Int8Experts", "rdna3_int4_int8", "rdna3"),
    ],
)
def test_vllms_kernel_classes(ran, kernel, backend, similar):
    log = vllm_log(*table(kernel))
    found = ran("vllm", "0.35.0", log, backend=backend)
    assert (causes(found), found["unverified"]) == ([], [])
    assert causes(ran("vllm", "0.35.0", log, backend=similar)) == FELL_BACK


def test_an_unknown_kernel_class_verifies_nothing(ran):
    found = ran("vllm", "0.35.0", vllm_log(*table("TritonExperts", "VendorExperts")), backend="triton")
    assert (causes(found), found["unverified"]) == ([], ["backend"]) and "VendorExperts" in found["notes"][0]
    assert causes(ran("vllm", "0.35.0", vllm_log(*table("TritonExperts", "VendorExperts")), backend="hpc")) == FELL_BACK


def test_one_quantized_layer_on_another_backend_fails_and_an_unquantized_one_does_not(ran):
    def run(other):
        log = vllm_log(*table("CutlassExpertsFp4 [w=nvfp4, a=nvfp4]", other))
        return ran("vllm", "0.35.0", log, compressed(NVFP4, NVFP4), backend="cutlass")

    assert causes(run("MarlinExperts [w=nvfp4, a=none]")) == FELL_BACK
    assert causes(run("TritonExperts")) == [] and "not quantized" in run("TritonExperts")["notes"][0]


def test_a_drafters_table_is_not_the_models(ran):
    log = vllm_log(*table("TritonExperts"), *table("FlashInferExperts", model="Qwen3MoeMTP (m)"))
    assert causes(ran("vllm", "0.35.0", log, backend="triton")) == []
    assert causes(ran("vllm", "0.35.0", log, backend="flashinfer_cutlass")) == FELL_BACK


def test_experts_that_the_table_shows_unquantized(ran):
    log = vllm_log(*table("TritonExperts"), quantization="nvfp4_weight_only")
    assert causes(ran("vllm", "0.35.0", log, quant="nvfp4_weight_only")) == ["left unquantized"]
    assert causes(ran("vllm", "0.35.0", vllm_log(*table("MarlinExperts")), compressed(INT4))) == []


@pytest.mark.parametrize(
    ("linear", "activations"),
    [
        ("MarlinNvFp4LinearKernel", None),
        ("CutlassFP8ScaledMMLinearKernel", "fp8"),
        ("CutlassNvFp4LinearKernel", "nvfp4"),
    ],
)
def test_activations_are_those_that_ran_and_not_the_checkpoints(ran, linear, activations):
    log = vllm_log(*table("MarlinExperts [w=nvfp4, a=none]", linear=linear))
    found = ran("vllm", "0.35.0", log, compressed(NVFP4, NVFP4))
    assert (found["quant"], found["activations"], found["unverified"]) == ("nvfp4", activations, [])


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("Using MARLIN Mxfp8 MoE backend.", "marlin"),
        ("Using 'MARLIN' MxFp8 MoE backend.", "marlin"),
        ("Using MarlinExperts (weight-only FP4) for AutoRound MXFP4 MoE", "marlin"),
        ("Using CutlassExpertsMxfp4 for MXFP4 MoE", "cutlass"),
        ("Using TrtLlmBf16LoRAExperts Unquantized MoE LoRA backend (TrtLlmBf16LoRAExperts).", "flashinfer_trtllm"),
    ],
)
def test_vllms_lines_before_the_table(ran, line, backend):
    log = vllm_log(line, version="0.34.0")
    assert "backend" not in ran("vllm", "0.34.0", log, backend=backend)["unverified"]
    assert causes(ran("vllm", "0.34.0", log, backend=backend)) == []
    assert causes(ran("vllm", "0.34.0", log, backend="deep_gemm")) == FELL_BACK


@pytest.mark.parametrize(("method", "other"), [("awq", "gptq"), ("gptq", "awq")])
def test_a_method_that_vllm_renames(ran, method, other):
    def run(quant):
        log = vllm_log(quantization=f"auto_{method}")
        return ran("vllm", "0.35.0", log, {"quant_method": method, "bits": 4}, quant=quant)

    assert [causes(run(quant)) for quant in (method, f"{method}_marlin", "int4")] == [[], [], []]
    assert causes(run(other)) == causes(run("none")) == ["another quantization"]


@pytest.mark.parametrize(
    ("asked", "seen", "quant", "expected"),
    [
        ("fp8", "fp8_per_tensor", "fp8", []),
        ("fp8_per_block", "fp8_per_block", "fp8-block", []),
        ("fp8_per_channel", "fp8_per_channel", "fp8_per_channel", []),
        ("fp8_per_channel", "fp8_per_tensor", "fp8", ["another quantization"]),
    ],
)
def test_online_quantization_has_the_name_that_other_engines_give_it(ran, asked, seen, quant, expected):
    found = ran("vllm", "0.35.0", vllm_log(quantization=seen), quant=asked)
    assert (found["quant"], found["activations"], causes(found)) == (quant, "fp8", expected)


def test_a_checkpoint_that_the_server_converts(ran):
    log = vllm_log(*table("MarlinExperts [w=mxfp4, a=none]"), quantization="modelopt_fp4")
    found = ran("vllm", "0.35.0", log, {"quant_algo": "NVFP4"}, quant="mxfp4")
    assert (found["quant"], causes(found)) == ("mxfp4", [])


def sglang_log(*loading, running=(), cache="bfloat16"):
    end = [
        "Load weight end. elapsed=1.01 s, type=M, avail mem=75 GB",
        f"KV Cache is allocated. dtype: torch.{cache}, #",
    ]
    return "".join(f"[2026-01-01 07:31:17 TP0] {line}\n" for line in ["server_args={}", *loading, *end, *running])


TRITON_CONFIG = "Using default MoE kernel config. Performance might be sub-optimal! Config file not found at E=64,N=768"
DETERMINISTIC = "Deterministic inference is enabled, using default MoE kernel config."


@pytest.mark.parametrize(
    ("line", "checkpoint", "backend"),
    [
        ("Using CompressedTensorsWNA16MarlinMoEMethod", compressed(INT4), "marlin"),
        ("Using CompressedTensorsWNA16TritonMoE (ROCm)", compressed(INT4), "triton"),
        ("Using CompressedTensorsW4A16Nvfp4MoE", compressed(NVFP4), "marlin"),
        ("MXFP4 w4a4 MoE is served weight-only via FP4 Marlin.", compressed(MXFP4, MXFP4), "marlin"),
        ("Using CompressedTensorsW4A4Nvfp4MoE", compressed(NVFP4, NVFP4), "flashinfer_trtllm"),
        ("Using CompressedTensorsW4AFP8MoE", compressed(INT4, FP8), "cutlass"),
        ("Fp8MoEMethod has no FLASHINFER_CUTEDSL path; using triton for its fp8 experts.", BLOCK_FP8, "triton"),
        (f"{TRITON_CONFIG},dtype=fp8_w8a8.json", BLOCK_FP8, "lora_triton"),
        (DETERMINISTIC, None, "triton"),
    ],
)
def test_sglangs_lines(ran, line, checkpoint, backend):
    found = ran("sglang", "1.0.1", sglang_log(line), checkpoint, backend=backend)
    assert causes(found) == [] and "backend" not in found["unverified"]
    assert causes(ran("sglang", "1.0.1", sglang_log(line), checkpoint, backend="flashinfer_cutedsl")) == FELL_BACK


def test_sglang_gives_mxfp4_to_marlin_without_a_line(ran):
    def run(backend, *lines, version="1.0.1"):
        return causes(ran("sglang", version, sglang_log(*lines), compressed(MXFP4), backend=backend))

    assert (run("flashinfer_mxfp4"), run("marlin")) == (FELL_BACK, [])
    assert run("flashinfer_mxfp4", "Using Mxfp4MoEMethod for MXFP4 compressed-tensors MoE") == []
    assert run("flashinfer_mxfp4", version="1.1.0") == []


def test_sglang_says_when_it_ignores_activation_quantization(ran):
    line = "NVFP4 w4a4 MoE requires more; serving this checkpoint weight-only via FP4 Marlin instead. "
    found = ran("sglang", "1.0.1", sglang_log(f"{line}Activation quantization is ignored."), compressed(NVFP4, NVFP4))
    assert (found["backend"], found["activations"]) == ("marlin", None)


@pytest.mark.parametrize("line", [f"{TRITON_CONFIG}.json", DETERMINISTIC])
def test_one_unquantized_layer_on_triton_is_no_fallback(ran, line):
    found = ran("sglang", "1.0.1", sglang_log(running=[line]), BLOCK_FP8, backend="cutlass")
    assert causes(found) == [] and "backend" in found["unverified"] and "triton" in found["notes"][0].lower()
    assert causes(ran("sglang", "1.0.1", sglang_log(running=[line]), backend="cutlass")) == FELL_BACK


def test_sglangs_draft_model_may_have_another_backend(ran):
    fallback = "Fp8MoEMethod has no FLASHINFER_CUTLASS path; using triton for its fp8 experts."

    def run(log, drafter):
        info = {"speculative_algorithm": drafter}
        return causes(ran("sglang", "1.0.1", log, BLOCK_FP8, info=info, backend="flashinfer_cutlass"))

    assert run(sglang_log(running=[fallback]), "EAGLE") == []
    assert run(sglang_log(fallback), "EAGLE") == FELL_BACK
    assert run(sglang_log(running=[f"{TRITON_CONFIG},dtype=fp8_w8a8.json"]), "NGRAM") == FELL_BACK


def trtllm_log(*lines, backend="TRTLLM", cache="auto", drafter="None"):
    arguments = f"model='m' tensor_parallel_size=1 dtype='bfloat16' kv_cache_config=KvCacheConfig(a=1, dtype='{cache}')"
    arguments += f" speculative_config={drafter} moe_config=MoeConfig(backend='{backend}', max_num_tokens=None)"
    start = ["TensorRT LLM version: 1.4.0", f"LLM Args:\n{arguments}"]
    return "".join(f"[TRT-LLM] [I] {line}\n" for line in [*start, *lines])


ON_TRTLLM = "MoE layers run TrtllmTrtllmGenNvfp4Impl, MoE implementation id a.b.c (moe_backend TRTLLM). A MoE tactic"
ON_CUTLASS = "MoE layers run CutlassFusedMoE (moe_backend CUTLASS), which has no MoE implementation id, so"
DECLINED = (
    "MoE backend TRTLLM cannot serve this layer [layer_idx={}] (quant: no (bf16)); running CutlassFusedMoE instead."
)


@pytest.mark.parametrize(
    ("lines", "drafter", "backend", "expected"),
    [
        ([ON_TRTLLM], "None", "TRTLLM", []),
        ([ON_CUTLASS], "None", "CUTLASS", FELL_BACK),
        ([DECLINED.format(0)], "None", "CUTLASS", FELL_BACK),
        (["That backend needs quantized weights. Using CutlassFusedMoE instead."], "None", "CUTLASS", FELL_BACK),
        ([ON_TRTLLM, DECLINED.format(3), ON_CUTLASS], "MTPDecodingConfig()", "CUTLASS", FELL_BACK),
        ([ON_TRTLLM, DECLINED.format(4), ON_CUTLASS], "MTPDecodingConfig()", "TRTLLM", []),
        ([], "None", None, []),
    ],
)
def test_tensorrt_llms_lines(ran, lines, drafter, backend, expected):
    found = ran("trtllm", "1.4.0", trtllm_log(*lines, drafter=drafter), backend="TRTLLM")
    assert (found["backend"], causes(found), found["dtype"]) == (backend, expected, "bfloat16")
    assert found["unverified"] == ([] if backend else ["backend"])


NO_FAMILY = "MoE layers run PinnedImpl, MoE implementation id a.b.d (moe_backend no backend family). A MoE tactic"
NO_FAMILY_OR_ID = "MoE layers run PinnedImpl (moe_backend no backend family), which has no MoE implementation id, so"


@pytest.mark.parametrize(
    ("lines", "drafter", "expected", "unverified"),
    [
        ([NO_FAMILY], "None", [], ["backend"]),
        ([NO_FAMILY_OR_ID], "None", [], ["backend"]),
        ([ON_TRTLLM, NO_FAMILY], "None", [], ["backend"]),
        ([NO_FAMILY, ON_CUTLASS], "None", FELL_BACK, []),
        # The second line is the drafter's.
        ([NO_FAMILY, ON_TRTLLM], "MTPDecodingConfig()", [], ["backend"]),
        ([NO_FAMILY, ON_CUTLASS], "MTPDecodingConfig()", [], ["backend"]),
        ([ON_TRTLLM, NO_FAMILY], "MTPDecodingConfig()", [], []),
    ],
)
def test_a_kernel_of_no_backend_family_is_neither_proof_nor_a_fallback(ran, lines, drafter, expected, unverified):
    found = ran("trtllm", "1.4.0", trtllm_log(*lines, drafter=drafter), backend="TRTLLM")
    assert (causes(found), found["unverified"]) == (expected, unverified)
    if unverified:
        assert "PinnedImpl" in " ".join(found["notes"]) and "PinnedImpl" in " ".join(found["evidence"])


def test_a_recipes_set_says_nothing_of_a_server_that_was_running_already(ran):
    server = {"args": ["--set", "speculative_config.decoding_type=MTP"]}
    assert ran("trtllm", "1.4.0", trtllm_log(), server=server)["speculative"] is None


def llamacpp_log(buffers, offloaded="25/25", splits="2", values="f16"):
    lines = ["system_info: n_threads = 2", "print_info: file type   = Q8_0", "load_tensors: loading model tensors"]
    lines.append(f"load_tensors: offloaded {offloaded} layers to GPU")
    lines += [f"load_tensors: {name:>12} model buffer size = {size:8.2f} MiB" for name, size in buffers.items()]
    lines += [f"llama_kv_cache: size = 12.00 MiB, K (f16):    6.00 MiB, V ({values}):    6.00 MiB"]
    return "\n".join([*lines, f"sched_reserve: graph splits = {splits}\n"])


# The model's embedding is 51 MiB, and all its weights 1,355.
@pytest.mark.parametrize(
    ("log", "expected", "is_verified"),
    [
        (llamacpp_log({"CPU_Mapped": 51, "CUDA0": 1355}), [], True),
        (llamacpp_log({"CUDA_Host": 51, "CUDA0": 1355}), [], True),
        (llamacpp_log({"CPU_Mapped": 1300, "CUDA0": 1355}), [], True),
        (llamacpp_log({"CPU_Mapped": 1300, "CUDA0": 130}, splits="74 (with bs=512), 50 (with bs=1)"), FELL_BACK, True),
        (llamacpp_log({"CUDA_Host": 153, "CUDA0": 1253}, splits="8 (with bs=512), 6 (with bs=1)"), FELL_BACK, True),
        (llamacpp_log({"CPU_Mapped": 90, "CUDA0": 1300}, offloaded="24/25"), FELL_BACK, True),
        (llamacpp_log({"CUDA_Host": 1355}, offloaded="0/25"), FELL_BACK, True),
        (llamacpp_log({"CPU_Mapped": 51, "CUDA0": 1355}, splits="4"), [], False),
    ],
    ids=["mapped", "pinned", "mapped whole", "all experts", "two layers' experts", "a layer", "all layers", "unclear"],
)
def test_llamacpps_experts_on_the_cpu(ran, log, expected, is_verified):
    found = ran("llamacpp", "b9222", log, backend="CUDA0")
    assert (causes(found), "backend" not in found["unverified"]) == (expected, is_verified)


def test_llamacpp_may_not_move_weights_off_a_device_that_was_named(moecheck, tmp_path):
    (tmp_path / "m.gguf").touch()
    flags = ["run", "--engine", "llamacpp", "--model", "m.gguf", "--dry-run"]
    assert "--device CUDA0 --fit off" in moecheck(*flags, "--backend", "CUDA0").out
    assert "--fit" not in moecheck(*flags).out


@pytest.mark.parametrize(
    ("engine", "log", "fields", "expected"),
    [
        ("vllm", vllm_log(kv_cache="fp8"), {}, "fp8"),
        ("vllm", vllm_log(kv_cache="fp8_e4m3"), {}, "fp8"),
        ("vllm", vllm_log(kv_cache="fp8_e5m2"), {}, "fp8_e5m2"),
        ("vllm", vllm_log(*table(attention="FLASH_ATTN [kv_cache=fp8_e4m3]")), {}, "fp8"),
        ("vllm", vllm_log(), {"checkpoint": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, "fp8"),
        ("sglang", sglang_log(cache="float8_e4m3fn"), {}, "fp8"),
        ("sglang", sglang_log(cache="float8_e4m3fn"), {"info": {"kv_cache_dtype": "fp8_e4m3"}}, "fp8"),
        ("sglang", sglang_log(), {"checkpoint": compressed(FP8, FP8, kv_cache_scheme=FP8)}, None),
        ("trtllm", trtllm_log(cache="fp8"), {}, "fp8"),
        ("llamacpp", llamacpp_log({"CPU": 1355}, values="q4_0"), {}, "q4_0"),
    ],
    ids=range(10),
)
def test_the_kv_caches_format_has_one_name(ran, engine, log, fields, expected):
    assert ran(engine, "0.35.0", log, **fields)["kv_cache"] == expected


@pytest.mark.parametrize(
    ("engine", "checked", "newer"),
    [("vllm", "0.36.0+cpu", "0.36.1.dev7+gabc"), ("sglang", "0.5.17", "1.0.10"), ("llamacpp", "b9222-3c5", "b10001-a")],
)
def test_a_newer_version_gets_a_note(ran, engine, checked, newer):
    assert ran(engine, checked, "")["notes"] == []
    assert f"{newer} is newer than" in ran(engine, newer, "")["notes"][0]


TRAFFIC = 'INFO:     127.0.0.1:50274 - "POST /v1/completions HTTP/1.1" 200 OK'.ljust(1023) + "\n"
FIVE_MIB = TRAFFIC * 5 * 1024


def start(backend, *lines):
    return vllm_log(f"Using {backend} Unquantized MoE backend out of potential backends: [].", *lines)


def test_the_last_start_counts_however_long_the_log(tmp_path):
    log = tmp_path / "server.log"
    log.write_text(start("TRITON") + FIVE_MIB + start("CPU", "the last start") + FIVE_MIB)
    with attached("vllm", "0.35.0", write_model(tmp_path / "model"), log, backend="triton") as engine:
        assert (engine.ran().backend, causes(engine.ran().model_dump())) == ("CPU", FELL_BACK)
        assert b"the last start" in engine.logs()["server.log"]


def test_lines_in_the_middle_of_a_long_start_count(ran):
    log = vllm_log() + FIVE_MIB + "Using CPU Unquantized MoE backend.\nA Vendor Kernel is missing\n" + FIVE_MIB
    found = ran("vllm", "0.35.0", log, backend="triton", server={"log_lacks": ["vendor kernel"]})
    assert causes(found) == [*FELL_BACK, "log differs"]


def test_an_earlier_starts_phrases_are_not_this_ones(ran):
    log = "an import warns\n" + start("TRITON", "vendor kernel")
    server = {"log_has": ["vendor kernel", "an import warns"]}
    assert causes(ran("vllm", "0.35.0", log, server=server)) == []
    assert causes(ran("vllm", "0.35.0", log + start("TRITON"), server=server)) == ["log differs"] * 2
    found = ran("vllm", "0.35.0", log + start("TRITON"), server={"log_lacks": ["vendor kernel"]})
    assert (causes(found), found["unverified"]) == ([], ["log_lacks"])


def test_a_log_is_followed_as_it_grows_and_is_rotated(tmp_path):
    log = tmp_path / "server.log"
    log.write_text(vllm_log() + "Using TRI")
    with attached("vllm", "0.35.0", write_model(tmp_path / "model"), log) as engine:
        assert engine.ran().backend is None
        log.write_text(vllm_log() + "Using TRITON Unquantized MoE backend.\n")
        assert engine.ran().backend == "TRITON"
        log.write_text(TRAFFIC)
        assert engine.ran().backend == "TRITON"
        log.write_text(start("CPU") + TRAFFIC)
        assert engine.ran().backend == "CPU"


def test_what_was_read_is_not_read_again(tmp_path):
    log = tmp_path / "server.log"
    log.write_text(start("TRITON") + TRAFFIC)
    with attached("vllm", "0.35.0", write_model(tmp_path / "model"), log) as engine:
        assert engine.ran().backend == "TRITON"
        log.write_text(start("UNREAD") + TRAFFIC)
        assert engine.ran().backend == "TRITON"


def test_evidence_holds_no_secret(ran):
    log = vllm_log("Using CPU Unquantized MoE backend for sesame-opens")
    found = ran("vllm", "0.35.0", log, server={"env": {"HF_TOKEN": "sesame-opens"}})
    assert found["evidence"] == ["Using CPU Unquantized MoE backend for ***"]


@pytest.mark.parametrize(("name", "words"), [("missing.log", "No such file"), ("model", "no regular file")])
def test_a_log_that_cannot_be_read(tmp_path, name, words):
    model = write_model(tmp_path / "model")
    with attached("vllm", "0.35.0", model, tmp_path / name) as engine, pytest.raises(UsageError, match=words):
        engine.ran()
