# Summaries of news articles, prompted as TensorRT-LLM's accuracy tests do. Scores are rouge-score's F-measures.
task: rouge
dataset_path: abisee/cnn_dailymail
dataset_name: 3.0.0
output_type: generate_until
test_split: test
doc_to_text: "{{article}} TL;DR:"
doc_to_target: "{{highlights}}"
process_results: !function moecheck.checks.tasks.rouge.score_summary
generation_kwargs:
  until: []
  max_gen_toks: 100
  do_sample: false
metric_list:
  - {metric: rouge1, aggregation: mean, higher_is_better: true}
  - {metric: rouge2, aggregation: mean, higher_is_better: true}
  - {metric: rougeL, aggregation: mean, higher_is_better: true}
  - {metric: rougeLsum, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
