"""The adapter that a command was pointed at, with the config that it was trained under."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flash.config.algorithms import algorithm_spec
from flash.config.load import Draft
from flash.config.origins import COMMAND_LINE
from flash.config.revisions import folder_has_no_revision
from flash.config.rules import token_limit
from flash.config.schema import RunConfig
from flash.errors import InputError
from flash.launch.relocation import stored_draft
from flash.launch.snapshots import names_code, stored_snapshot, with_current_code, with_snapshot
from flash.models.adapter_spec import CONFIG_FILE, WEIGHTS_FILE
from flash.remote.current import Warn, find_current_run
from flash.runs.catalog import named_step, summarize
from flash.runs.checkpoints import checksum, damage, while_it_exists
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.runs.setup import lacks_a_secret, read_object

MODEL_KEYS = (
    *("model", "revision", "trust_remote_code"),
    *("data.system_prompt", "data.chat_template_kwargs"),
)
SERVING_KEYS = (
    *MODEL_KEYS,
    *("quantization", "data.image_processor_kwargs"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.min_p"),
    *("rollout.stop", "worker", "engine"),
)
CHAT_KEYS = (*SERVING_KEYS, "environment", "tools", "rollout.max_turns")
_OF_THE_TRAINING_MACHINE = ("worker", "engine", "verl_overrides")


@dataclass(frozen=True)
class Trained:
    run: RunDirectory
    summary: Record
    step: int
    adapter: Path
    draft: Draft
    """The run's config less what was for the machine that trained it, and the user's changes."""

    @property
    def algorithm(self) -> str:
        return str(self.summary["algorithm"])

    @property
    def name(self) -> str:
        is_result = self.adapter == self.run.adapter
        return self.run.path.name if is_result else f"{self.run.path.name}/step-{self.step}"

    @property
    def config(self) -> RunConfig:
        """Only the model has to exist still."""
        config, origins = self.draft.parsed(self.algorithm), self.draft.origins
        folder = (origins.folder("model") / Path(config.model).expanduser()).resolve()
        if (folder / "config.json").is_file():
            if config.revision:
                raise origins.refuse("revision", folder_has_no_revision("revision", str(folder)))
            return config.model_copy(update={"model": str(folder)})
        if Path(config.model).is_absolute() or folder.exists():
            raise origins.refuse(
                "model", f"{folder} holds no model. If the base model has moved, add model=FOLDER."
            )
        return config

    @property
    def checksum(self) -> int:
        """Tells this adapter from the one that a resume may give the same step."""
        with while_it_exists(self.adapter):
            return checksum(self.adapter / WEIGHTS_FILE)

    def changed(self, values: Mapping[str, Any], usable: tuple[str, ...]) -> "Trained":
        """`usable` are the keys and sections that the command acts on."""
        draft = self.draft.set(values, COMMAND_LINE)
        draft.parsed(self.algorithm)
        for key in draft.origins.on_top:
            if not f"{key}.".startswith(tuple(f"{name}." for name in usable)):
                raise InputError(
                    f"{key} has no effect on this command. These do: {', '.join(usable)}."
                )
        if names_code(draft.origins.on_top):
            draft = with_current_code(draft, stored_snapshot(self.run))
        return replace(self, draft=draft)

    def fingerprints(self) -> Record:
        """Flash 0.1.0 wrote none."""
        return read_object(self.run, "inputs.json")

    @property
    def token_limit(self) -> int:
        """The longest sequence that training allowed, whatever the user has changed since."""
        return token_limit(self.algorithm, Draft.read(self.run.config_file).parsed(self.algorithm))

    def longrope_warnings(self, short_context: int | None, context: int) -> list[str]:
        """SFT trains each row under the frequencies of its own length."""
        if not short_context or not algorithm_spec(self.algorithm).generates:
            return []
        if (context > short_context) == (self.token_limit > short_context):
            return []
        return [
            f"This model has other rotary frequencies past {short_context:,} tokens. The adapter "
            f"was trained with a limit of {self.token_limit:,}, and now has {context:,}."
        ]

    def warnings(self, model_folder: Path) -> list[str]:
        from flash.launch.records import weights_checksum

        config, warnings = self.config, []
        if self.fingerprints().get("model") not in (None, weights_checksum(model_folder)):
            warnings.append(f"{config.model} has other weights than the adapter was trained on.")
        if lacks_a_secret(self.run, "data.system_prompt", config.data.system_prompt):
            warnings.append(
                "The system prompt held a secret, which Flash did not write down. Give it again "
                "as data.system_prompt=..."
            )
        return warnings


def find_trained(name: str | None, warn: Warn = warnings.warn) -> Trained:
    """A run's adapter, or with RUN/step-N a checkpoint's."""
    name = name and _without_inner_folder(Path(name))
    run = find_current_run(name, warn)
    summary, step = summarize(run), named_step(name, run)
    adapter = run.adapter if step is None else run.checkpoint(step)
    with while_it_exists(adapter):
        if step is not None and (problem := damage(adapter)):
            raise InputError(f"{adapter}: is damaged: {problem}. Name another checkpoint.")
    if not all((adapter / file).is_file() for file in (CONFIG_FILE, WEIGHTS_FILE)):
        name, advice = name or run.path.name, "It has no checkpoint either."
        if steps := summary["checkpoints"]:
            advice = f"Name a checkpoint, such as {Path(name, f'step-{steps[-1]}')}."
        raise InputError(f"{name} has no adapter: its state is {summary['state']}. {advice}")
    step = step or summary.get("adapter_step") or summary["step"]
    draft = with_snapshot(stored_draft(run), stored_snapshot(run))
    return Trained(run, summary, step, adapter, _portable(draft))


def _without_inner_folder(path: Path) -> str:
    """A shell's completion leads to RUN/adapter and RUN/checkpoints/step-N."""
    if path.name == "adapter" and (path.parent / "run.json").is_file():
        return str(path.parent)
    if path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file():
        return str(path.parent.parent / path.name)
    return str(path)


def _portable(draft: Draft) -> Draft:
    given = {key: v for key, v in draft.given.items() if key not in _OF_THE_TRAINING_MACHINE}
    # Whoever chose the embedded backend may have a GPU, and no vLLM.
    if (draft.given.get("worker") or {}).get("backend") == "embedded":
        given["worker"] = {"backend": "embedded"}
    if isinstance(data := given.get("data"), dict):  # The adapter holds its template.
        given["data"] = {key: value for key, value in data.items() if key != "chat_template"}
    return replace(draft, given=given)
