"""Faster forms of the layers that most models share, for a frozen base."""
