"""Fewer and faster kernels for the layers of Llama and Qwen, while vLLM decodes on Hopper."""
