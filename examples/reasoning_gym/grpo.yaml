# A reasoning-gym task gives the data and the reward. The measured result is in docs/rewards.md.
#   pip install '.[reasoning-gym]'
#   flash train grpo examples/reasoning_gym/grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment:
  use: reasoning-gym:chain_sum
  kwargs: {max_terms: 2, max_digits: 1}
  rows: 150
  eval_rows: 50
train: {steps: 12, learning_rate: 5e-4}
rollout: {prompts_per_step: 4, group_size: 8, max_completion_tokens: 24}
eval: {temperature: 1.0}
