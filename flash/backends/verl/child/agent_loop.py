"""Flash's episode loop, as one of verl's agent loops."""

from dataclasses import replace
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import (
    AgentLoopBase,
    AgentLoopMetrics,
    AgentLoopOutput,
    register,
)
from verl.workers.rollout.replica import TokenOutput

from flash.data.images import Image
from flash.data.store import Example
from flash.engines.interface import Sampling
from flash.rollouts.episode import Episode, Generate, Stage
from flash.rollouts.turns import Turn


class TurnClient:
    """What verl calls a server manager, for an engine that Flash's loop drives."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate

    async def generate(
        self,
        request_id: str,
        *,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_data: tuple[Image, ...] = (),
    ) -> TokenOutput:
        turn = await self._generate(prompt_ids, Sampling(**sampling_params), image_data)
        extra = {"steps": turn.steps}
        return TokenOutput(token_ids=turn.tokens, log_probs=turn.logprobs, extra_fields=extra)


@register("flash_episode")
class EpisodeLoop(AgentLoopBase):
    def __init__(self, stage: Stage, server_manager: TurnClient) -> None:
        # Not verl's constructor, whose tokeniser of turns the embedded backend could not share.
        self._stage, self.server_manager = stage, server_manager

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        request = uuid4().hex

        async def generate(
            prompt: list[int], sampling: Sampling, images: tuple[Image, ...]
        ) -> Turn:
            output = await self.server_manager.generate(
                request, prompt_ids=prompt, sampling_params=vars(sampling), image_data=images
            )
            return Turn(output.token_ids, output.log_probs, output.extra_fields["steps"])

        episode = await self._stage.play(row["example"], Sampling(**sampling_params), generate)
        return AgentLoopOutput(
            prompt_ids=episode.example.tokens,
            response_ids=episode.tokens,
            response_mask=episode.mask,
            response_logprobs=episode.logprobs,
            reward_score=episode.score.value,
            num_turns=1 + max(1, len(episode.turns)),
            metrics=AgentLoopMetrics(),
            extra_fields={"episode": episode},
        )

    async def play(self, example: Example, sampling: Sampling) -> Episode:
        output = await self.run(vars(sampling), example=example)
        episode: Episode = output.extra_fields["episode"]
        return replace(
            episode,
            tokens=output.response_ids,
            mask=output.response_mask,
            logprobs=output.response_logprobs,
        )
