# A recipe for `moecheck nightly`. docs/nightly.md explains the matrix.
target:
  model: Qwen/Qwen3-30B-A3B
  dtype: bf16
tasks:
  gsm8k: {shots: 5, fixed_shots: true}
matrix:
  backend: [eager, grouped_mm, kernels/moe.py:forward] # the one that you trust comes first
  quant: [none, fp8, nvfp4]
  include:
    - {engine: vllm, backend: [triton, flashinfer_cutlass], quant: fp8, tp: [1, 2]}
  exclude:
    - {backend: grouped_mm, quant: nvfp4}
  overrides:
    - where: {engine: vllm}
      target:
        server: {args: [--max-model-len, "4096"]}
      timeout: 3600
  expect_unavailable:
    - {backend: flashinfer_cutlass, tp: 2}
