# The main example: GRPO on maths problems, for one GPU. The result is in docs/performance.md.
#   flash train grpo examples/gsm8k/grpo.yaml
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
environment: gsm8k
train:
  steps: 160
rollout:
  max_completion_tokens: 400
eval:
  max_rows: 300
