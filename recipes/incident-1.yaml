# One backend breaks on one format: Mistral Large 3 in NVFP4 on SGLang's TRT-LLM MoE path.
# Needs 4 Blackwell GPUs, and has not been run. Record with --backend flashinfer_cutlass, and then run as it is.
# The format is read from the model's params.json. Pass --no-baseline to gate on the published score alone.
target:
  engine: sglang
  model: mistralai/Mistral-Large-3-675B-Instruct-2512-NVFP4
  backend: flashinfer_trtllm
  dtype: bf16
  tp: 4
checks: [replay, golden, gsm8k]
golden: {batch_sizes: [1, 2, 3, 4, 16], max_tokens: 64, repeat_tokens: 32}
tasks:
  gsm8k:
    shots: 8
    metric: flexible-extract
    expect: {score: 0.9174, stderr: 0.0076} # as published with the fix
