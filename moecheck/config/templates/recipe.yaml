# A flag overrides its key. These may go under `target` too:
#   backend: my_kernel.py:forward   a name from `moecheck backends`, or your own kernel
#   quant: fp8                      each dtype and quantization has a baseline of its own
#   dtype: bf16
#   engine: vllm
# Paths start from this file. A recipe can start programs: treat it as you would a script.

# audit, replay and golden run first, with trace and serving on a server, and then these.
# Any lm-eval task can be added by its name.
# The built-in data needs no hub, and so few items show only a collapse.
# For the real data sets, remove `data` and `max_tokens`, and raise or remove `limit`.
tasks:
  gsm8k:
    data: builtin
    limit: 24
    shots: 2
    fixed_shots: true
    max_tokens: 96
    # allowed_drop: 0.01  # one point
    # rule_out: 0.03  # no pass unless a drop of three points is excluded
  rouge:
    data: builtin
    limit: 12
    max_tokens: 40

# Prompts of your own, beside the six that ship. `prompt_file: prompts.jsonl` takes them from a file.
# golden:
#   prompts:
#     - {id: capital, prompt: "The capital of Peru is", contains: Lima}

# Against a baseline of another precision: the mean top-20 KL that this one may cost, in place of the default.
# replay:
#   max_mean_kl: 0.2
#   text_file: my_text.txt  # replayed too, beside the probes that ship

# For a quantized checkpoint: the model that it was made from, to compare each expert with.
# scan:
#   original: path/or/hub-id

# For a model that reasons before it answers, with `chat: true` and a larger `max_tokens` on each task:
# chat_template_args: {enable_thinking: true}
# reasoning_end: </think>

# The share of healthy runs that the tasks may fail by chance.
false_alarm_budget: 0.01
