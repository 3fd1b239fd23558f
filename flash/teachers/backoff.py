"""How long to wait before trying a request again."""

import random
import time
from email.utils import parsedate_to_datetime

FIRST_SECONDS = 0.5
LONGEST_SECONDS = 30.0
# Draws nothing from the run's seeded generator.
_JITTER = random.SystemRandom()


def pause_seconds(failures: int, retry_after: str | None) -> float:
    """Jitter keeps requests that failed together from returning together."""
    doubled = min(FIRST_SECONDS * 2.0 ** min(failures - 1, 32), LONGEST_SECONDS)
    jittered = doubled * _JITTER.uniform(0.5, 1.0)
    return min(_asked_seconds(retry_after or "") + jittered, LONGEST_SECONDS)


def _asked_seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return seconds if seconds > 0 else 0.0
