"""What runs inside verl's processes. Only this package imports verl, Ray or vLLM."""
