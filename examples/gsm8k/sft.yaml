# Supervised fine-tuning on the worked answers. The measured result is in docs/performance.md.
#   flash train sft examples/gsm8k/sft.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
train:
  epochs: 1
  batch_size: 32
  learning_rate: 5e-4
eval:
  max_rows: 300
