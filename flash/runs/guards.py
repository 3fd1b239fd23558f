"""Watches a run for signs that it is learning nothing, or the wrong thing."""

from collections.abc import Sequence

from flash.environments.reward import Score
from flash.errors import RunError, count
from flash.runs.events import Events
from flash.runs.jsonl import Record

PATIENCE = 3
MOSTLY = 0.9
# bfloat16 rounding gives about 0.001, and an fp8 cache about ten times that.
ROLLOUT_KL_LIMIT = 0.1
_DIVERGED = "The model has diverged: lower train.learning_rate."


class Guards:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._streaks: dict[str, int] = {}
        self._reward_has_worked = False
        self._has_learnt = False
        self._compares_rewards = False
        self._has_scored = False
        self._groups_differed = False

    def check_scores(self, scores: Sequence[Score], places: Sequence[str]) -> None:
        errors = [(s.error, place) for s, place in zip(scores, places, strict=True) if s.error]
        self._reward_has_worked |= len(errors) < len(scores)
        keeps_failing = self._persists("errors", 2 * len(errors) > len(scores))
        if not errors:
            return
        error, place = errors[0]
        account = (
            f"The reward failed on {len(errors)} of {count(len(scores), 'completion')}. "
            f"The first was for {place}:\n{error}"
        )
        if keeps_failing or not self._reward_has_worked:
            raise RunError(account)
        self._events.warn("errors", f"{account}\nSuch completions are left out, not scored 0.")

    def check_step(self, line: Record) -> None:
        self._has_learnt |= bool(line["grad_norm"])
        self._compares_rewards |= "flat_groups" in line
        self._has_scored |= line.get("reward") is not None
        self._groups_differed |= line.get("flat_groups", 1) < 1
        if self._persists("flat", line.get("flat_groups") == 1):
            self._events.warn(
                "flat", f"Nothing to learn from for {PATIENCE} steps: {self._why_flat()}"
            )
        if self._persists("untaught", line.get("teacher_coverage", 1) < MOSTLY):
            self._events.warn(
                "untaught",
                f"Only {line['teacher_coverage']:.0%} of the tokens get a signal from the teacher. "
                "Check its context length and its endpoint, or use one with the same tokenizer.",
            )
        if self._persists("truncated", line.get("truncated", 0) > MOSTLY):
            self._events.warn(
                "truncated",
                "Nearly every completion is cut off at the token limit. If answers need more "
                "room, raise rollout.max_completion_tokens.",
            )
        if line["grad_norm"] is None:
            self._events.warn("finite", f"Step {line['step']}'s gradient was not finite. Skipped.")
        if self._persists("finite", line["grad_norm"] is None):
            raise RunError(
                f"The gradient was not finite for {PATIENCE} steps in a row. {_DIVERGED}"
            )
        gap = line.get("rollout_kl")
        if gap is not None and self._persists("gap", gap > ROLLOUT_KL_LIMIT):
            raise RunError(
                f"Completions do not come from the policy being trained: the KL between the "
                f"sampler and the trainer is {gap:.3f}, and should be near 0.001. If the cache "
                "is fp8, set engine.kv_cache_dtype=auto; else try engine.enforce_eager=true."
            )

    def check_evaluation(self, line: Record) -> None:
        if any(line.get(name, 0) is None for name in ("eval_loss", "eval_teacher_kl")):
            raise RunError(f"At step {line['step']} the held-out loss is not finite. {_DIVERGED}")

    def check_learnt(self) -> None:
        if self._streaks.get("finite"):
            raise RunError(f"The last step's gradient was not finite. {_DIVERGED}")
        # A KL or entropy term gives a gradient even when the reward never does.
        if self._has_learnt and (self._groups_differed or not self._compares_rewards):
            return
        if not self._compares_rewards:
            why = "no step gave a usable gradient. Is the student already equal to its target?"
        elif self._groups_differed:
            why = "no step gave a usable gradient. If completions are cut off, grpo.mask_truncated "
            why += "leaves them out: raise rollout.max_completion_tokens."
        else:
            why = self._why_flat()
        raise RunError(f"The run learnt nothing, so there is no adapter: {why}")

    def _why_flat(self) -> str:
        if self._groups_differed:
            return "every group's rewards are now equal. If they are high, the task is learnt."
        if not self._has_scored:
            return "the reward returned None for every completion. 'flash check grpo' shows some."
        return (
            "within each group, every completion got the same reward, and GRPO learns from "
            "differences. Give partial credit, raise rollout.group_size or rollout.temperature, "
            "or use prompts that the model gets right only some of the time."
        )

    def _persists(self, topic: str, holds: bool) -> bool:
        self._streaks[topic] = self._streaks.get(topic, 0) + 1 if holds else 0
        return self._streaks[topic] >= PATIENCE
