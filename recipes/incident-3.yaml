# A vendor's kernel is switched on but not installed: mctlassEx in vLLM's MetaX plugin.
# Needs MetaX GPUs, and has not been run. Record on any trusted bf16 target of this model.
# By its source, the plugin hides the failed import and asserts at the kernel's first call: exit 125, with its message.
# No line is known that shows mctlassEx ran, so a pass does not say that it did. If your build has one, use log_has.
target:
  engine: vllm
  model: Qwen/Qwen3-30B-A3B
  dtype: bf16
  tp: 2
  server:
    env:
      MACA_VLLM_ENABLE_MCTLASS_FUSED_MOE: "1"
      MACA_VLLM_ENABLE_MCTLASS_PYTHON_API: "1"
    log_lacks: ["is not imported correctly"]
fail_on_unverified: true
checks: [replay, golden, gsm8k]
tasks:
  gsm8k: {shots: 5, fixed_shots: true}
