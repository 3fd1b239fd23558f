"""Asks a teacher how likely it finds the tokens that the student sampled."""
