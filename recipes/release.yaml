# The scores that model cards quote, for a chat model on a GPU. It needs the hub, `pip install ".[release]"`,
# and a context of 32,768 tokens. For a model that reasons, copy it, set reasoning_end, and raise each max_tokens.
tasks:
  gsm8k: {chat: true, shots: 5, max_tokens: 1024, metric: flexible-extract}
  mmlu_pro: {chat: true}
  gpqa_diamond_cot_zeroshot: {chat: true, max_tokens: 4096, metric: flexible-extract}
  aime25:
    chat: true
    system_prompt: Please reason step by step, and put your final answer within \boxed{}.
    max_tokens: 16384
    repeats: 16
    sampling: {temperature: 0.6, top_p: 0.95, top_k: 20}
  ifeval: {chat: true}
  longbench_passage_retrieval_en: {chat: true, metric: retrieval_score}
