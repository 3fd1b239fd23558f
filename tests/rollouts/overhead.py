"""Times what Flash adds to a step, with an engine that takes no time.

python -m tests.rollouts.overhead
"""

import random
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from transformers import AutoTokenizer

from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.store import Example, ExampleStore
from flash.engines.interface import Generated
from flash.environments.pool import RewardPool
from flash.rollouts.batch_collector import BatchCollector
from flash.rollouts.feed import RolloutFeed
from flash.runs.directory import RunDirectory
from flash.runs.events import Events
from flash.runs.heartbeat import Heartbeat
from flash.training.guards import Guards

MODEL, STEPS, WORKERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40, 2
SENTENCE = "Each of the {} boxes holds {} pens, so 12 * 4 = 48 are left in the shop. "


class Engine:
    """Ends its 128 completions of 256 tokens evenly over `seconds`."""

    def __init__(self, chat, seconds):
        texts = (SENTENCE.format(*random.sample(range(99), 2)) * 12 for _ in range(128))
        self._outputs = [Generated(t[:256], [-1.0] * 256) for t in chat.encode(list(texts))]
        self._seconds = seconds

    def generate(self, prompts, sampling, finished, images):
        self.waited = self.called_back = 0.0
        for index, output in enumerate(self._outputs if self._seconds else []):
            before = time.perf_counter()
            time.sleep(self._seconds / len(prompts))
            between = time.perf_counter()
            finished(index, output)
            self.waited += between - before
            self.called_back += time.perf_counter() - between
        return self._outputs


def measure(folder, chat, seconds):
    run, asked = RunDirectory(folder), [{"role": "user", "content": SENTENCE * 3}]
    run.log_file.parent.mkdir(exist_ok=True)
    rows = (Example(f"row {n}", {"answer": "#### 48"}, asked, [1] * 80) for n in range(64))
    train = SimpleNamespace(examples=ExampleStore.write(folder / "rows", rows))
    config = RunConfig(model=MODEL, data={"train": "rows"})
    job = SimpleNamespace(config=config, end_tokens=[2], run=run, data=SimpleNamespace(train=train))
    engine, added, in_callbacks = Engine(chat, seconds), [], []
    with RewardPool("gsm8k", WORKERS, 60, redacts_output=False) as rewards:
        collector = BatchCollector(engine, chat, rewards, heartbeat=Heartbeat(run))
        feed = RolloutFeed(job, collector, Guards(Events(run.events_file)))
        for step in range(1, STEPS + 1):
            started = time.perf_counter()
            feed.for_step(step).metrics()
            added.append(time.perf_counter() - started - engine.waited)
            in_callbacks.append(engine.called_back)
    return f"{1000 * median(added):.1f} ms a step, {1000 * median(in_callbacks):.1f} in callbacks"


if __name__ == "__main__":
    chat = Chat(AutoTokenizer.from_pretrained(MODEL))
    with tempfile.TemporaryDirectory() as scratch:
        print("Scored as they end:", measure(Path(scratch), chat, 0.25))
        print("Scored at the end: ", measure(Path(scratch), chat, 0))
