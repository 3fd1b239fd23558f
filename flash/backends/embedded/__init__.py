"""torch and peft in one process: laptops, CI and the numerical reference."""
