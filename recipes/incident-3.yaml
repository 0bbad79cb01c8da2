# A vendor's kernel is switched on but not installed: mctlassEx in vLLM's MetaX plugin.
# Needs MetaX GPUs, and has not been run. Record on any trusted bf16 target of this model.
# By its source, the plugin hides the failed import and asserts at the kernel's first call: exit 125, with its message.
# The plugin calls its class TritonExperts whichever kernel runs, so `kernels` asks the profiler: a silent fallback is
# exit 1. The name is presumed from the library's. If yours differs, verdict.md lists the device kernels that ran.
target:
  engine: vllm
  model: Qwen/Qwen3-30B-A3B
  dtype: bf16
  tp: 2
  server:
    env:
      MACA_VLLM_ENABLE_MCTLASS_FUSED_MOE: "1"
      MACA_VLLM_ENABLE_MCTLASS_PYTHON_API: "1"
    kernels: [mctlass]
    log_lacks: ["is not imported correctly"]
fail_on_unverified: true
checks: [replay, golden, gsm8k]
tasks:
  gsm8k: {shots: 5, fixed_shots: true}
