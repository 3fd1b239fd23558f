"""`flash serve` and `flash chat`: an adapter and its base behind an OpenAI-compatible API."""
