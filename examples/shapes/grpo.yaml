# Counting the shapes of one colour, from a reward. docs/images.md has the measured result.
#   python examples/shapes/generate.py
#   flash train grpo examples/shapes/grpo.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: data/train.jsonl
  eval: data/test.jsonl
  image_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
environment: environment.py
train:
  steps: 40
  learning_rate: 2e-4
  eval_every: 20
rollout:
  prompts_per_step: 16
  group_size: 8
  max_completion_tokens: 8
