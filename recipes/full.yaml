# For a GPU, or a night.
replay: {probes: full}
golden: {batch_sizes: [1, 2, 3, 4, 16], max_tokens: 128, repeat_tokens: 64}
tasks:
  gsm8k: {shots: 8}
  rouge: {limit: 512}
