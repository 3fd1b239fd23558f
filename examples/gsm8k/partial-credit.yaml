# GRPO of a small model, with partial credit for form. The result is in docs/performance.md.
#   flash train grpo examples/gsm8k/partial-credit.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  system_prompt: Solve the problem step by step. End with "The answer is N."
environment: environment.py
train:
  steps: 60
  learning_rate: 2e-4
rollout:
  prompts_per_step: 16
  group_size: 8
  max_completion_tokens: 256
eval:
  max_rows: 300
