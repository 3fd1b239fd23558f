"""What each tracker's library is told. All get the names that metrics.jsonl has."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

Metrics = dict[str, float]


@dataclass(frozen=True)
class Opening:
    folder: str
    """This tracker's own, in the run directory."""
    project: str
    name: str
    config: dict[str, Any]
    from_step: int

    @property
    def id_file(self) -> Path:
        """So that a resume goes on in the same tracked run."""
        return Path(self.folder, "id")

    def earlier_id(self) -> str | None:
        return self.id_file.read_text().strip() if self.id_file.is_file() else None


class Wandb:
    def __init__(self, opening: Opening) -> None:
        import wandb

        run_id = opening.earlier_id() or uuid4().hex[:12]
        self._run = wandb.init(
            project=opening.project,
            name=opening.name,
            id=run_id,
            resume="allow",
            dir=opening.folder,
            config=opening.config,
            # It would record this relay's output, code and command as the run's.
            settings=wandb.Settings(
                console="off", save_code=False, disable_git=True, x_disable_meta=True
            ),
        )
        opening.id_file.write_text(run_id)
        # W&B drops a value whose own step counter goes back, as it would after a retry.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def rewind(self, step: int) -> None:
        pass

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


class TensorBoard:
    def __init__(self, opening: Opening) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._events, self._summary = event_pb2, summary_pb2.Summary
        self._writer = EventFileWriter(opening.folder, flush_secs=5)
        self.rewind(opening.from_step)

    def log(self, step: int, metrics: Metrics) -> None:
        values = [self._summary.Value(tag=name, simple_value=v) for name, v in metrics.items()]
        self._write(step, summary=self._summary(value=values))

    def rewind(self, step: int) -> None:
        log = self._events.SessionLog
        self._write(step + 1, session_log=log(status=log.START))

    def close(self, state: str) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))


class Mlflow:
    _STATES = {"succeeded": "FINISHED", "cancelled": "KILLED"}
    _LONGEST_VALUE = 6000

    def __init__(self, opening: Opening) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise ValueError("MLFLOW_TRACKING_URI is not set. Set it to your MLflow server.")
        import mlflow

        self._mlflow, earlier = mlflow, opening.earlier_id()
        mlflow.set_experiment(opening.project)
        run = mlflow.start_run(run_id=earlier, run_name=opening.name)
        opening.id_file.write_text(run.info.run_id)
        # A parameter can be set only once, and a resume may change train.steps.
        values = {key: str(value)[: self._LONGEST_VALUE] for key, value in opening.config.items()}
        known = run.data.params
        mlflow.log_params({key: value for key, value in values.items() if key not in known})
        mlflow.set_tags({k: value for k, value in values.items() if known.get(k, value) != value})

    def log(self, step: int, metrics: Metrics) -> None:
        # A reward's part may have a name that MLflow refuses, along with the rest of the step.
        named = {re.sub(r"[^\w/ -]|/(?=/|$)", "_", name)[:250]: v for name, v in metrics.items()}
        self._mlflow.log_metrics(named, step)

    def rewind(self, step: int) -> None:
        pass

    def close(self, state: str) -> None:
        self._mlflow.end_run(self._STATES.get(state, "FAILED"))


SINKS: dict[str, type[Wandb | TensorBoard | Mlflow]] = {
    "wandb": Wandb,
    "tensorboard": TensorBoard,
    "mlflow": Mlflow,
}
