"""`flash.Run` and `flash.report`."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from flash import launch
from flash.api.objects import SavedObjects, saved_for_now
from flash.api.results import Evaluation, Plan, Rescoring
from flash.api.values import PathLike, Values, plain
from flash.config.load import Draft
from flash.display.observer import ConsoleObserver
from flash.display.output import hushed
from flash.display.progress import waiting
from flash.errors import InputError
from flash.evaluation.request import EVALUATION_KEYS, Request
from flash.evaluation.request import Options as EvaluationOptions
from flash.launch.trained import MODEL_KEYS, SERVING_KEYS, Trained, find_trained
from flash.remote.current import bring_up_to_date, find_current_run
from flash.report.page import SAMPLE_MEGABYTES, write_report
from flash.runs.catalog import named_step, summarize
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.runs.samples import read_samples
from flash.runs.setup import read_config, read_plan

if TYPE_CHECKING:
    from flash.serving.server import Server


class Run:
    """A run's directory. Everything is read afresh, so it follows a run in progress."""

    def __init__(self, name: PathLike | None = None) -> None:
        """By directory, by name under ./runs, or as RUN/step-N. Without a name, the newest."""
        text = None if name is None else os.fspath(name)
        self._directory = find_current_run(text, warnings.warn)
        self._step = named_step(text, self._directory)

    @property
    def _run(self) -> RunDirectory:
        bring_up_to_date(self._directory, warnings.warn)
        return self._directory

    def __fspath__(self) -> str:
        """So that a run can be the value of lora.init_from."""
        return str(self.path if self._step is None else self.path / f"step-{self._step}")

    def __repr__(self) -> str:
        return f"Run({os.fspath(self)!r})"

    @property
    def path(self) -> Path:
        return self._directory.path

    @property
    def state(self) -> Literal["running", "succeeded", "failed", "cancelled"]:
        state: Literal["running", "succeeded", "failed", "cancelled"] = self._run.record()["state"]
        return state

    @property
    def adapter(self) -> Path | None:
        """A folder that peft and vLLM load. None until the run has succeeded."""
        folder = self._run.adapter if self._step is None else self._run.checkpoint(self._step)
        return folder if folder.is_dir() else None

    @property
    def summary(self) -> Record:
        """What `flash runs show --json` prints."""
        return summarize(self._run)

    @property
    def config(self) -> Record:
        """By dotted key."""
        return read_config(self._run)

    @property
    def plan(self) -> Plan:
        try:
            return Plan.of(read_plan(self._run))
        except (KeyError, TypeError):
            raise InputError(f"{self.path / 'plan.json'}: is missing or damaged.") from None

    @property
    def checkpoints(self) -> dict[int, "Run"]:
        return {step: Run(self.path / f"step-{step}") for step in self._run.checkpoint_steps()}

    def metrics(self, split: Literal["train", "eval"] = "train") -> list[Record]:
        """A line for each step, or for each evaluation. pandas.DataFrame takes the list."""
        _check_split(split)
        return self._run.metrics(split)

    def samples(
        self, step: int | None = None, split: Literal["train", "eval"] | None = None
    ) -> list[Record]:
        """One step's scored completions, by default the last's."""
        _check_split(split or "train")
        return read_samples(self._run, self._step if step is None else step, split, False)

    def evaluate(
        self,
        values: Values | None = None,
        *,
        data: PathLike | Iterable[Any] | None = None,
        samples: int = 1,
        against: PathLike = "base",
        measure: Literal["reward", "loss", "teacher_kl", "margin"] | None = None,
        pass_mark: float = 1.0,
        quiet: bool = False,
    ) -> Evaluation:
        """As `flash eval`."""
        from flash.display.evaluation import run_evaluation

        with saved_for_now(values or {}, {"data.eval": data}) as (named, rows), hushed(quiet):
            baseline = os.fspath(against)
            options = EvaluationOptions(rows["data.eval"], samples, baseline, measure, pass_mark)
            request = Request(self._trained(named, EVALUATION_KEYS), options)
            return Evaluation.of(run_evaluation(request))

    def rescore(
        self,
        values: Values | None = None,
        *,
        steps: int | range | str | None = None,
        split: Literal["train", "eval"] | None = None,
        quiet: bool = False,
    ) -> Rescoring:
        """As `flash runs rescore`."""
        from flash.evaluation.rescoring.request import Request, step_range
        from flash.evaluation.rescoring.rescore import rescore

        chosen = step_range(self._step if steps is None else steps)
        with saved_for_now(values or {}) as (named,), hushed(quiet):
            request = Request(self._run, named, chosen, split)
            with waiting("reading the samples and the rows") as observe:
                return Rescoring.of(rescore(request, observe))

    def export(
        self,
        to: PathLike,
        values: Values | None = None,
        *,
        merge: bool = False,
        dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto",
        overwrite: bool = False,
        push: str | None = None,
        public: bool = False,
        quiet: bool = False,
    ) -> Path:
        """As `flash export`. Returns the folder."""
        from flash.export.export import Options, export

        trained = self._trained(values, MODEL_KEYS)
        options = Options(merge, dtype, overwrite, push, public)
        with hushed(quiet), waiting("reading the model") as observe:
            return Path(export(trained, Path(to), options, observe)["path"])

    @contextmanager
    def serve(
        self,
        values: Values | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str = "",
        name: str | None = None,
        vllm: str = "",
        quiet: bool = False,
    ) -> Iterator["Server"]:
        """As `flash serve`, for the length of a `with` block. The server has `url` and `model`."""
        from flash.serving.server import Options, serving

        trained = self._trained(values, SERVING_KEYS)
        options = Options(host, port, api_key, name, vllm)
        with ExitStack() as stack:
            with hushed(quiet), waiting("reading the model") as observe:
                server = stack.enter_context(serving(trained, options, observe))
            yield server

    def report(self, to: PathLike | None = None) -> Path:
        """As `flash runs report`. Returns the file."""
        return report(self, to=to)

    def resume(
        self, values: Values | None = None, *, update_code: bool = False, quiet: bool = False
    ) -> "Run":
        """As `flash runs resume`."""
        objects, attempts = SavedObjects(self._run.objects), self._run.record().get("attempts")
        try:
            words, observer = _assignments(*objects.replace_in(values or {})), ConsoleObserver()
            with hushed(quiet):
                launch.resume(self._run, self._step, words, observer, update_code=update_code)
        finally:
            if len(self._directory.written_record().get("attempts", ())) == len(attempts or ()):
                objects.discard()  # It was refused, or had nothing to do.
        return Run(self.path)

    def cancel(self, now: bool = False) -> None:
        """As `flash runs cancel`, for a run that another process owns."""
        launch.cancel(self._directory, now, ConsoleObserver())

    def _trained(self, values: Values | None, usable_keys: tuple[str, ...]) -> Trained:
        return find_trained(os.fspath(self)).changed(plain(values or {}), usable_keys)


def report(
    *runs: PathLike, to: PathLike | None = None, samples_mb: float = SAMPLE_MEGABYTES
) -> Path:
    """Writes one HTML file that overlays the runs, and returns it."""
    names = [os.fspath(run) for run in runs]
    return write_report(names, None if to is None else Path(to), samples_mb)


def _check_split(split: str) -> None:
    if split not in ("train", "eval"):
        raise InputError(f"split is {split!r}. It should be 'train' or 'eval'.")


def _assignments(values: Values) -> list[str]:
    draft, words = Draft.read(None).set(plain(values), ""), []
    for key in draft.origins.on_top:
        value = reduce(getitem, key.split("."), draft.given)
        words.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    return words
