# Distillation from a larger model of the same family. The measured result is in docs/performance.md.
#   flash train opd examples/gsm8k/opd.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
train:
  steps: 30
  learning_rate: 3e-4
  eval_every: 15
rollout:
  prompts_per_step: 64
  group_size: 2
  max_completion_tokens: 256
eval:
  max_rows: 300
