"""Gives a run GPUs that no other run on this machine has."""

import os
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from flash.errors import count
from flash.hardware.machine import Card, visible_cards

VISIBLE = "CUDA_VISIBLE_DEVICES"
PAUSE_SECONDS = 0.5
Tell = Callable[[str], None]


@contextmanager
def own_cards(wanted: int, may_share: bool, tell: Tell) -> Iterator[None]:
    """Within this, only the cards that were taken are visible, here and to new processes."""
    cards, before = visible_cards(), os.environ.get(VISIBLE)
    with ExitStack() as claims:
        taken, has_told = _take(cards, wanted, claims), False
        while len(taken) < min(wanted, len(cards)) and not may_share:
            if not has_told:
                tell(
                    f"Waiting for {count(wanted, 'GPU')}: other Flash runs hold "
                    f"{len(cards) - len(taken)} of this machine's {len(cards)}. To start now, end "
                    "one with 'flash runs cancel', or set worker.share_gpus=true."
                )
            claims.close()  # Two runs that each kept a part would wait for ever.
            time.sleep(PAUSE_SECONDS * random.uniform(0.5, 1.5))
            taken, has_told = _take(cards, wanted, claims), True
        others = [card for card in cards if card not in taken]
        os.environ[VISIBLE] = ",".join(card.index for card in (taken + others)[:wanted])
        try:
            yield
        finally:
            del os.environ[VISIBLE]
            if before is not None:
                os.environ[VISIBLE] = before


def _take(cards: list[Card], wanted: int, claims: ExitStack) -> list[Card]:
    taken: list[Card] = []
    for card in cards:
        if len(taken) < wanted and (claim := _claim(card)):
            claims.enter_context(claim)
            taken.append(card)
    return taken


def _claim(card: Card) -> socket.socket | None:
    """A name in Linux's abstract namespace: one for all users, and free once its holder dies."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0flash-{card.uuid}")
    except OSError:
        claim.close()
        return None
    return claim
