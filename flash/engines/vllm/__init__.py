"""vLLM, in the trainer's process, under Ray or as a server."""
