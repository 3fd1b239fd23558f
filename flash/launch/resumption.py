"""Goes on with a run that was stopped, killed or has finished."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flash.config.algorithms import algorithm_spec
from flash.config.load import Draft, LoadedConfig, load_draft
from flash.config.paths import code_files
from flash.config.rules import unread_keys
from flash.errors import InputError
from flash.launch.oom_replan import changes
from flash.launch.planning import PlannedRun
from flash.launch.records import RecordedInputs, dotted, job_record, write_inputs
from flash.launch.recovery import Recovery
from flash.launch.relocation import stored_draft
from flash.launch.snapshots import (
    edit_warnings,
    save_snapshot,
    stored_snapshot,
    with_current_code,
    with_snapshot,
)
from flash.remote.hosting import host_folder
from flash.runs.catalog import summarize
from flash.runs.checkpoints import damage, newest_intact, set_aside
from flash.runs.code_versions import code_version
from flash.runs.directory import RunDirectory
from flash.runs.held_out import HeldOut
from flash.runs.job import Job
from flash.runs.rewind import rewind
from flash.runs.setup import lacks_a_secret
from flash.snapshot.store import UPDATE_FLAG
from flash.supervision.supervisor import EventHandler
from flash.training.schedule import warmup_steps


class Resumption:
    """Its caller owns the run. Nothing in the directory changes until every check has passed."""

    def __init__(
        self,
        run: RunDirectory,
        step: int | None,
        assignments: Sequence[str],
        config_file: Path | None = None,
        update_code: bool = False,
    ) -> None:
        """`config_file` takes the place of the run's own, and with `update_code` the user's files
        take the place of its snapshot."""
        self.update_code, self._snapshot = update_code, stored_snapshot(run)
        self._code_version = code_version(run)
        self.run, self._summary, self._recorded = run, summarize(run), RecordedInputs(run)
        self._has_succeeded = self._summary["state"] == "succeeded" and run.adapter.is_dir()
        if step is not None and (problem := damage(run.checkpoint(step))):
            raise InputError(
                f"{run.checkpoint(step)}: is damaged: {problem}. Name the run alone, and Flash "
                "takes its newest whole checkpoint."
            )
        self.named_step = step
        self.step = newest_intact(run)[0] if step is None else step
        loaded = self._load(
            assignments, Draft.read(config_file) if config_file else stored_draft(run)
        )
        self._recorded.check_config(loaded)
        self.loaded = self._recorded.at_its_commits(loaded)
        self._warnings: list[str] = []

    def is_finished(self, steps: int | None = None) -> bool:
        """Whether nothing is left to do. Without the planned `steps`, whether that is certain."""
        if not self._has_succeeded or self.named_step is not None:
            return False
        has_reached_its_end = (steps or self.loaded.config.train.steps) == self._summary["step"]
        return has_reached_its_end or (self._is_out_of_patience() and not self._takes_edits())

    def edit_warnings(self) -> list[str]:
        """A remote worker leaves these to the machine that has the originals."""
        if self.update_code or host_folder():
            return []
        return edit_warnings(self._snapshot, f"resume with {UPDATE_FLAG}")

    def to_extend(self) -> str:
        """The values with which a finished run would go on."""
        step, words = self._summary["step"], []
        if step >= self._summary["steps"]:
            words.append(f"train.steps={2 * step}")
        if self._is_out_of_patience():
            words.append("train.early_stop_patience=null")
        return " ".join(words + [UPDATE_FLAG] * self.update_code)

    def check(self, job: Job, planned: PlannedRun) -> None:
        self._warnings = self._recorded.check_inputs(job, planned) + self.edit_warnings()
        if change := self._scoring_change(job):
            self._code_version = max([self._code_version, *self.run.code_versions()]) + 1
            after = (
                f", so results after step {self.step} are not comparable with earlier ones. The "
                "best checkpoint and early stopping start afresh from that step."
            )
            self._warnings.append(change + (after if self.step else "."))
        if job.steps < self.step:
            raise InputError(
                f"The run is at step {self.step}, past the {job.steps} asked for. Raise "
                "train.steps, or name an earlier checkpoint as RUN/step-N."
            )
        schedule = job.config.train.schedule
        if job.steps != self._summary["steps"] and schedule != "constant" and self.step:
            self._warnings.append(
                f"The {schedule} schedule now spans {job.steps} steps instead of "
                f"{self._summary['steps']}, so the learning rate jumps after step {self.step}."
            )
        was, now = (warmup_steps(job.config.train, n) for n in (self._summary["steps"], job.steps))
        if was != now and 0 < self.step < max(was, now):
            self._warnings.append(
                f"train.warmup_ratio now gives a warm-up of {now} steps instead of {was}, so the "
                f"learning rate jumps after step {self.step}."
            )

    def execute(self, job: Job, planned: PlannedRun, observe: EventHandler) -> None:
        """Leaves the run succeeded, or raises after marking it failed or cancelled."""
        run, warnings = self.run, self._warnings
        try:
            run.log_file.parent.mkdir(exist_ok=True)
            run.job_handle_file.unlink(missing_ok=True)  # It goes on here now.
            if run.adapter.is_dir():
                step = self._summary.get("adapter_step") or self._summary["step"]
                kept = set_aside(run.adapter, f"adapter-step-{step}")
                warnings.append(f"The adapter so far is kept as {kept.name}.")
            # A new version counts only once inputs.json names it.
            job = save_snapshot(replace(job, code_version=self._code_version))
            write_inputs(job, planned)
            changed = changes(self._recorded.plan, planned.plan.as_json())
            run.begin_attempt({"from_step": self.step, "changes": changed}, **job_record(job))
            warnings += rewind(run, self.step)[1]
        except OSError as error:
            raise InputError(
                f"{run.path}: cannot be written ({error.strerror}). Mend that, and resume again."
            ) from None
        job = replace(job, start_step=self.step)
        Recovery(job, planned, observe).run(warnings)

    def _takes_edits(self) -> bool:
        if self._snapshot is None:
            return False
        is_held = all(map(self._snapshot.holds, code_files(self.loaded.config)))
        return not is_held or (self.update_code and bool(self._snapshot.changed()))

    def _scoring_change(self, job: Job) -> str | None:
        if change := self._recorded.scoring_change(job):
            return change
        if job.snapshot and self._snapshot:
            differs = self.update_code and job.snapshot.differs_from(self._snapshot)
            return "The code that scores has changed" if differs else None
        if job.snapshot and self.run.code_versions():
            return "The run's copy of your code is damaged, so it takes your files as they are"
        return None

    def _is_out_of_patience(self) -> bool:
        patience = self.loaded.config.train.early_stop_patience
        held_out = HeldOut(self.loaded.algorithm, self.run.metrics())
        return patience is not None and held_out.since_best >= patience

    def _load(self, assignments: Sequence[str], stored: Draft) -> LoadedConfig:
        run, written = self.run, dotted(stored.given)
        given = {assignment.partition("=")[0] for assignment in assignments}
        own = {"output": str(run.path)}
        if run.start_adapter.is_dir():
            own["lora.init_from"] = str(run.start_adapter)
        if fixed := given & own.keys():
            raise InputError(f"A resume cannot set {min(fixed)}. For that, start a new run.")
        for key, value in dotted(stored.assigned(assignments).given).items():
            if key not in own and lacks_a_secret(run, key, value):
                raise InputError(
                    f"{key} held a secret, which Flash did not write down. Give it again, in "
                    f"{run.config_file} (from which it will be removed) or as {key}=..."
                )
        if "train.keep_checkpoints" not in written.keys() | given:
            own["train.keep_checkpoints"] = "0"  # As the release that started the run did.
        if "data.ignore_image_column" not in written.keys() | given:
            own["data.ignore_image_column"] = "true"  # Likewise.
        assignments = [*assignments, *(f"{key}={value}" for key, value in own.items())]
        draft = (with_current_code if self.update_code else with_snapshot)(stored, self._snapshot)
        idle = tuple(unread_keys(algorithm_spec(algorithm := self._summary["algorithm"])))
        draft = replace(draft, origins=replace(draft.origins, idle=idle))
        return load_draft(algorithm, draft.assigned(assignments))
