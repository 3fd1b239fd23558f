"""The run, from the first evaluation to the adapter. Every algorithm and backend is driven here."""

import math
import time
from pathlib import Path

from flash.algorithms.assembly import StartBackend, assemble
from flash.algorithms.interface import Steps
from flash.errors import RunError, Stopped, count
from flash.models.adapter_spec import TEMPLATE_FILE
from flash.runs import jsonl
from flash.runs.checkpoints import prune, save_checkpoint
from flash.runs.code_versions import VERSION_KEY, edit_warning
from flash.runs.events import Events
from flash.runs.heartbeat import Heartbeat
from flash.runs.held_out import HeldOut
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.snapshot.store import UPDATE_FLAG
from flash.trainer.interface import Trainer
from flash.training.guards import Guards
from flash.training.schedule import is_due, learning_rate


def train(job: Job, start_backend: StartBackend, events: Events) -> None:
    guards, history = Guards(events), job.run.metrics()
    guards.replay(history)
    with assemble(job, start_backend, guards) as (algorithm, trainer):
        if job.start_step:
            events.phase(f"loading step {job.start_step}")
            trainer.load(job.run.checkpoint(job.start_step))
        _Loop(job, algorithm, trainer, events, guards, HeldOut(job.algorithm, history)).run()


class _Loop:
    def __init__(
        self,
        job: Job,
        algorithm: Steps,
        trainer: Trainer,
        events: Events,
        guards: Guards,
        held_out: HeldOut,
    ) -> None:
        self._job, self._config, self._run = job, job.config.train, job.run
        self._algorithm, self._trainer = algorithm, trainer
        self._events, self._guards, self._held_out = events, guards, held_out
        self._heartbeat = Heartbeat(job.run)
        self._step = self._saved = job.start_step
        held_out.use_code(job.code_version)

    def run(self) -> None:
        # A resumed run may have been stopped between saving its step and evaluating it.
        stopped_by = self._close_step(is_out_of_time=False)
        while self._step < self._job.steps and not stopped_by:
            self._take_step()
            self._notice_edits()
            deadline = self._job.deadline
            stopped_by = self._close_step(deadline is not None and time.time() >= deadline)
        self._guards.check_learnt()
        stopped_by = stopped_by if self._step < self._job.steps else None
        self._events.outcome(self._adapter_step(), stopped_by)

    def _take_step(self) -> None:
        self._events.phase("training")
        step = self._step = self._step + 1
        started, rate = time.perf_counter(), learning_rate(self._config, step, self._job.steps)
        line = {"step": step, **self._algorithm.step(step, rate), "learning_rate": rate}
        self._guards.check_step(self._log(line | {"step_seconds": time.perf_counter() - started}))

    def _close_step(self, is_out_of_time: bool) -> str | None:
        """Saves and evaluates as is due. Returns the key of a limit that ends the run here."""
        config, step = self._config, self._step
        last = step if is_out_of_time else self._job.steps
        if is_due(step, config.save_every, last):
            self._save()
        self._stop_if_asked()
        # New code needs a result of its own to compare later ones with.
        has_no_baseline = self._job.code_version > 1 and self._held_out.last_step is None
        if step == 0 or has_no_baseline or is_due(step, config.eval_every, last):
            self._evaluate()
        patience = config.early_stop_patience
        is_stale = patience is not None and self._held_out.since_best >= patience
        if is_stale:
            self._save()
        elif self._held_out.best() == step and (config.save_every or patience):
            self._save(only_as_best=True)
        if self._saved == step:
            # Only now, when it is known whether this step is the best.
            prune(self._run, config.keep_checkpoints, self._best_checkpoint())
        self._stop_if_asked()
        if is_stale:
            return "train.early_stop_patience"
        return "train.max_minutes" if is_out_of_time else None

    def _evaluate(self) -> None:
        if self._job.data.eval is None or self._held_out.last_step == self._step:
            return
        self._events.phase("evaluating")
        measured = self._algorithm.evaluate(self._step)
        line = self._log({"step": self._step} | {f"eval_{k}": v for k, v in measured.items()})
        self._guards.check_evaluation(line)
        self._held_out.add(line)

    def _notice_edits(self) -> None:
        if (snapshot := self._job.snapshot) and (edited := snapshot.edited()):
            advice = f"cancel the run, and resume it with {UPDATE_FLAG}"
            self._events.warn("edits", edit_warning(snapshot, edited, advice))

    def _save(self, only_as_best: bool = False) -> None:
        if self._saved < self._step:
            self._heartbeat.beat("saving")
            save_checkpoint(self._run, self._step, self._write, only_as_best)
            self._saved = self._step

    def _write(self, folder: Path) -> None:
        self._trainer.save(folder)
        if template := self._job.chat_template:
            (folder / TEMPLATE_FILE).write_text(template, "utf-8")

    def _stop_if_asked(self) -> None:
        if self._run.stop_file.exists():
            self._save()
            raise Stopped

    def _best_checkpoint(self) -> int | None:
        return self._held_out.best(self._run.checkpoint_steps())

    def _adapter_step(self) -> int:
        if self._config.early_stop_patience is None:
            return self._step
        if self._held_out.last_improvement == 0:
            raise RunError(
                f"The run learnt nothing, so there is no adapter: in {count(self._step, 'step')}, "
                "no held-out result beat the one from before training. Raise "
                "train.early_stop_patience, or try another train.learning_rate."
            )
        return self._best_checkpoint() or self._step

    def _log(self, line: Record) -> Record:
        # JSON has no NaN.
        line = {key: None if v is None or not math.isfinite(v) else v for key, v in line.items()}
        if self._job.code_version > 1:
            line[VERSION_KEY] = self._job.code_version
        jsonl.append(self._run.metrics_file, [line])
        return line
