"""The names that flash.redact had here."""

from flash.redact import MARK, SHORTEST_SECRET, environment_secrets, redact, redact_values

__all__ = ["MARK", "SHORTEST_SECRET", "environment_secrets", "redact", "redact_values"]
