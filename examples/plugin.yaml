# For a vendor's plugin. `moecheck run plugin.yaml --no-baseline` tests the kernel that its switch turns on.
target:
  engine: vllm
  model: Qwen/Qwen3-30B-A3B
  dtype: bf16
  server:
    args: [--max-model-len, 8192]
    env: {ACME_USE_FUSED_MOE: "1"}
    kernels: [acme_fused_moe] # a silent fallback fails
checks: [audit, trace, serving] # these need no baseline
