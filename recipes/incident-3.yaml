# A vendor's kernel is switched on but not installed: mctlassEx in vLLM's MetaX plugin.
# Needs MetaX GPUs, and has not been run. Record on any trusted bf16 target of this model.
# A crash at start-up is exit 125 with the missing library's name. A fallback is exit 1 if the log shows it:
# put your plugin's own wording under log_has or log_lacks.
target:
  engine: vllm
  model: Qwen/Qwen3-30B-A3B
  dtype: bf16
  tp: 2
  server:
    env:
      MACA_VLLM_ENABLE_MCTLASS_FUSED_MOE: "1"
      MACA_VLLM_ENABLE_MCTLASS_PYTHON_API: "1"
    log_lacks: ["No module named 'mctlassEx'", "falling back to Triton"]
fail_on_unverified: true
checks: [replay, golden, gsm8k]
tasks:
  gsm8k: {shots: 5, fixed_shots: true}
