"""The model hears two numbers, a turn apart, and has to give the larger."""

import re

from flash import Environment


class TwoNumbers(Environment):
    """One instance plays one episode. Each method gets the arguments that it names."""

    def start(self, second: int) -> None:
        self.unsaid = [f"The second number is {second}. Which of the two is larger?"]

    def reply(self) -> str | None:
        return self.unsaid.pop() if self.unsaid else None  # None ends the episode.

    def score(self, completion: str, first: int, second: int) -> dict[str, float]:
        found = None if self.unsaid else re.search(r"\d+", completion)
        said = int(found[0]) if found else None
        is_right = said == max(first, second)
        return {"score": ((said in (first, second)) + is_right) / 2, "right": is_right}
