"""Runs the verl child without a GPU: real Ray, verl workers and engine, and a stand-in for vLLM."""
