"""Gives a run GPUs that no other run on this machine has."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from flash.errors import InputError, count
from flash.workers.machine import Card, visible_cards

VISIBLE = "CUDA_VISIBLE_DEVICES"
# A run that has just been ended may take this long to let go.
PATIENCE_SECONDS = 3.0


@contextmanager
def own_cards(wanted: int, may_share: bool) -> Iterator[None]:
    """Within this, only the cards that were taken are visible, here and to new processes."""
    cards, before = visible_cards(), os.environ.get(VISIBLE)
    with ExitStack() as claims:
        taken = _take(cards, wanted, claims, 0 if may_share else PATIENCE_SECONDS)
        if len(taken) < wanted and not may_share:
            raise InputError(
                f"This run needs {count(wanted, 'GPU')}, and other Flash runs hold "
                f"{len(cards) - len(taken)} of this machine's {len(cards)}. Wait for them, end one "
                "with 'flash runs cancel', or set worker.share_gpus=true."
            )
        others = [card for card in cards if card not in taken]
        os.environ[VISIBLE] = ",".join(card.index for card in (taken + others)[:wanted])
        try:
            yield
        finally:
            del os.environ[VISIBLE]
            if before is not None:
                os.environ[VISIBLE] = before


def _take(cards: list[Card], wanted: int, claims: ExitStack, seconds: float) -> list[Card]:
    deadline, taken = time.monotonic() + seconds, list[Card]()
    while True:
        for card in cards:
            if len(taken) < wanted and card not in taken and (claim := _claim(card)):
                claims.enter_context(claim)
                taken.append(card)
        if len(taken) == wanted or time.monotonic() >= deadline:
            return taken
        time.sleep(0.1)


def _claim(card: Card) -> socket.socket | None:
    """A name in Linux's abstract namespace: one for all users, and free once its holder dies."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0flash-{card.uuid}")
    except OSError:
        claim.close()
        return None
    return claim
