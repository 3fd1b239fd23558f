model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
  system_prompt: Answer with a number.
environment: environment.py
train: {steps: 20, learning_rate: 5e-4}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_prompt_tokens: 64
  max_turn_tokens: 6
  max_completion_tokens: 48   # the whole episode, replies included
