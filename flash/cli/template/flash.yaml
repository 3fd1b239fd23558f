# Teaches a small model to compare two numbers and reply with the number alone.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
  system_prompt: Be brief.
environment: environment.py
train:
  steps: 16
  learning_rate: 5e-4
  eval_every: 8
rollout:
  prompts_per_step: 4
  group_size: 8
  max_completion_tokens: 12
