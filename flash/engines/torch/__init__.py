"""Generation in plain torch."""
