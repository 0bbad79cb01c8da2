# A drafter's dispatch changes: EXAONE MoE with multi-token prediction on TensorRT-LLM.
# Needs 8 GPUs, and has not been run. A server that refuses the drafter is exit 125 with its reason;
# one that starts without it fails on the acceptance length.
# TensorRT-LLM gives no logprobs while it drafts, so golden cannot run: only gsm8k checks the output.
target:
  engine: trtllm
  model: LGAI-EXAONE/K-EXAONE-236B-A23B
  dtype: bf16
  tp: 8
  ep: 8
  server:
    options:
      speculative_config: {decoding_type: MTP, max_draft_len: 1}
checks: [speculation, gsm8k]
tasks:
  gsm8k: {shots: 5, fixed_shots: true}
