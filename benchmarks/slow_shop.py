"""The `tools` template's environment, with tool delays from a long tail."""

import asyncio
import random
from math import log

from flash import tool
from flash.cli.template.tools.environment import Shop

MEDIAN_SECONDS, SPREAD, LONGEST_SECONDS = 0.1, 1.5, 10.0


class SlowShop(Shop):
    @tool
    async def price(self, item: str) -> int:
        """An item's price."""
        delay = random.lognormvariate(log(MEDIAN_SECONDS), SPREAD)
        await asyncio.sleep(min(delay, LONGEST_SECONDS))
        return super().price(item)
