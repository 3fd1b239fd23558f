# Counting the shapes of one colour, from the answers. docs/images.md has the measured result.
#   python examples/shapes/generate.py
#   flash train sft examples/shapes/sft.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: data/train.jsonl
  eval: data/test.jsonl
  image_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
train:
  epochs: 1
  batch_size: 32
  learning_rate: 3e-4
  eval_every: 16
