# Two of TRL's reward functions, with weights. The measured result is in docs/rewards.md.
#   flash train grpo examples/trl_rewards/grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: sums.jsonl, eval_fraction: 0.3}
environment:
  - rewards.py:correct
  - {use: rewards.py:brief, weight: 0.5}
train: {steps: 12, learning_rate: 5e-4}
rollout: {prompts_per_step: 4, group_size: 8, max_completion_tokens: 24}
eval: {temperature: 1.0}
