# Teaches a small vision-language model to count the shapes of one colour.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
  # One tile of 64 tokens for each image, where the model's default is 17 tiles.
  image_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
environment: environment.py
train:
  steps: 12
  learning_rate: 3e-4
  eval_every: 6
rollout:
  prompts_per_step: 4
  group_size: 8
  max_completion_tokens: 8
