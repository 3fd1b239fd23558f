"""The model has to look two prices up, and give the higher."""

from flash import Environment, tool


class Shop(Environment):
    """One instance plays one episode. Each method gets the arguments that it names."""

    def start(self, items: list[str], prices: list[int]) -> None:
        self.prices = dict(zip(items, prices, strict=True))
        self.asked: set[str] = set()

    @tool
    def price(self, item: str) -> int:
        """An item's price."""
        if item not in self.prices:
            raise ValueError(f"the shop has no {item}")  # The model reads this.
        self.asked.add(item)
        return self.prices[item]

    def score(self, completion: str) -> dict[str, float]:
        is_right = completion.strip() == str(max(self.prices.values()))
        return {"score": is_right, "looked_up": len(self.asked) / len(self.prices)}
