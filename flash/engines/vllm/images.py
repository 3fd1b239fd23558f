"""Turns tokens and images into vLLM's prompt, and checks that it will see what the trainer sees."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from vllm.inputs import tokens_input

from flash.data.images import Image, image_spans
from flash.data.processor import OPTIONS_KEY
from flash.engines.patches import count_whole_images
from flash.errors import RunError, first_line

# A group's requests are neighbours, and an episode's turns follow soon. Each entry holds pixels.
REMEMBERED_PROMPTS = 32


class EnginePrompts:
    def __init__(self, renderer: Any) -> None:
        """`renderer` is the engine's, whether that is an LLMEngine or an AsyncLLM."""
        self._renderer = renderer
        self._rendered = lru_cache(REMEMBERED_PROMPTS)(self._render)
        self._checked_lengths: set[int] = set()

    def prompt(self, tokens: Sequence[int], images: Sequence[Image] = ()) -> Any:
        """What `process_inputs` and `AsyncLLM.generate` take. Tokens are as in `Example.tokens`."""
        if not images:
            return tokens_input(list(tokens))
        # What follows the last image may have been sampled, so vLLM must not search or redo it.
        end = image_spans(tokens, images)[-1][1]
        rendered = self._rendered(tuple(tokens[:end]), tuple(images))
        return rendered | {"prompt_token_ids": list(tokens), "arrival_time": time.time()}

    def _render(self, tokens: tuple[int, ...], images: tuple[Image, ...]) -> dict[str, Any]:
        """vLLM expands placeholders itself, so they go back to one for each image."""
        count_whole_images()
        collapsed, position = [], 0
        for image, (start, end) in zip(images, image_spans(tokens, images), strict=True):
            collapsed += [*tokens[position:start], image.expansion.placeholder]
            position = end
        prompt = {
            "prompt_token_ids": collapsed,
            "multi_modal_data": {"image": [image.open() for image in images]},
            # vLLM's caches of prompts and of features tell images apart by these.
            "multi_modal_uuids": {"image": [image.digest for image in images]},
        }
        try:
            rendered = dict(self._renderer.process_for_engine(prompt, time.time()))
        except (ValueError, RuntimeError) as error:
            raise _differs(images[0], f"refused it ({first_line(error):.200})") from error
        if tuple(rendered["prompt_token_ids"]) != tokens:
            raise _differs(images[0], "gives it other tokens than the trainer does")
        for image, item in zip(images, rendered["mm_kwargs"]["image"], strict=True):
            self._check_pixels(image, item["pixel_values"].data)
        return rendered

    def _check_pixels(self, image: Image, theirs: torch.Tensor) -> None:
        """Once for each length of image, since the check costs as much as the processing."""
        if (length := len(image.expansion.tokens)) not in self._checked_lengths:
            ours = image.process()["pixel_values"].to(theirs.dtype)
            if not torch.equal(ours.flatten(), theirs.flatten()):
                raise _differs(image, "gives it other pixels than the trainer does")
            self._checked_lengths.add(length)


def _differs(image: Image, how: str) -> RunError:
    return RunError(
        f"{image.place}: has an image, and vLLM {how}. Check {OPTIONS_KEY} and verl_overrides, "
        "or set worker.backend=embedded.",
        "bad_config",
    )
