# No reward to write: a larger model ranks each group by a goal. docs/rewards.md says how to
# serve the judge, and has the measured result.
#   flash train grpo examples/judge/grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: prompts.jsonl, eval_fraction: 0.25}
environment:
  judge:
    url: http://127.0.0.1:18471/v1
    model: judge
    goal: The response is happy and positive, not sad or negative.
    structured: true
    timeout_seconds: 600  # A judge on a CPU is slow.
  # It teaches nothing at weight 0, and shows whether pleasing the judge met the goal.
  positive: {use: positive.py, weight: 0}
reward: {timeout_seconds: 600}
train: {steps: 24, learning_rate: 3e-4, eval_every: 24, save_every: 4}
rollout: {prompts_per_step: 4, group_size: 4, max_completion_tokens: 12}
