"""Hugging Face models and PEFT adapters: finding, inspecting, loading and saving them."""
