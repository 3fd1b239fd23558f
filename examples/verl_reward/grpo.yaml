# verl's compute_score, on rows in verl's layout. The measured result is in docs/rewards.md.
#   flash train grpo examples/verl_reward/grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: larger.jsonl, eval_fraction: 0.3}
environment: score.py
train: {steps: 12, learning_rate: 5e-4}
rollout: {prompts_per_step: 4, group_size: 8, max_completion_tokens: 24}
eval: {temperature: 1.0}
