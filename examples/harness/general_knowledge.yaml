# This is a task for lm-evaluation-harness. Its questions are model-written. Run it from the repository's root.
task: general_knowledge
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/harness/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
