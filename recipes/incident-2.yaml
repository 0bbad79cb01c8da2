# One all-reduce too many: DeepSeek V2.5 with INT8 weights, tensor-parallel on TensorRT-LLM.
# Needs 8 GPUs, and has not been run. The server cannot quantize, so give your W8A16 export with --model.
# Known to stop it: TensorRT-LLM's PyTorch backend has no DeepseekV2ForCausalLM, so expect exit 125 at start-up.
# Until it has, give a W8A16 model that it supports, and that model's tokenizer below.
# With no baseline it fails on the garbled reply: pass --no-baseline.
target:
  engine: trtllm
  model: ./DeepSeek-V2.5-W8A16
  quant: w8a16
  tp: 8
  server:
    tokenizer: deepseek-ai/DeepSeek-V2.5
checks: [golden, rouge]
golden:
  max_tokens: 64
  prompts:
    - {id: chef, prompt: "The chef Alexis Soyer is remembered for"}
tasks:
  rouge: {limit: 512}
