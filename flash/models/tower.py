"""Shows images to a language model, through its frozen vision tower."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flash.data.images import Image, image_spans
from flash.errors import RunError
from flash.models.facts import IMAGE_CACHE


@dataclass(frozen=True)
class ImageSequence:
    """A sequence with images, in a batch."""

    tokens: np.ndarray
    images: tuple[Image, ...]
    places: np.ndarray
    """Of each token, in the flattened batch. Sequences that share a prompt share its places."""

    def slots(self) -> list[np.ndarray]:
        """For each image, the positions in the sequence that its features fill."""
        spans = image_spans(self.tokens.tolist(), self.images)
        return [
            start + np.flatnonzero(self.tokens[start:end] == image.expansion.placeholder)
            for image, (start, end) in zip(self.images, spans, strict=True)
        ]


class Tower:
    """The model is never given pixels. Its own forward would encode an image once for each
    completion, and take a placeholder that it had sampled for one more image.

    Names end in their shape: N slots, H hidden units, R rows of width W, A axes of a position, and
    L levels: the embedding, and then what some models add after each of their first layers.
    """

    def __init__(self, module: Any, autocast: Callable[[], torch.autocast]) -> None:
        self._module, self._autocast = module, autocast
        self._cache: OrderedDict[Image, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self.on_image: Callable[[], None] = lambda: None
        """Told of each image, since one pass can wait long for all of its own."""

    @contextmanager
    def showing(self, shown: list[ImageSequence]) -> Iterator[None]:
        """For one forward pass."""
        if not shown:
            yield
            return
        found = {
            int(one.places[slots[0]]): (image, one.places[slots])
            for one in shown
            for image, slots in zip(one.images, one.slots(), strict=True)
        }
        images, places = zip(*(found[first] for first in sorted(found)), strict=True)
        features_LNH = torch.cat([self._cached(image) for image in images], 1)
        places_N = torch.from_numpy(np.concatenate(places)).to(features_LNH.device)

        def fill(_: Any, __: Any, embedded: Tensor) -> Tensor:
            flat = embedded.flatten(0, 1)
            return flat.index_copy(0, places_N, features_LNH[0].to(flat.dtype)).view_as(embedded)

        def add_levels(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            mask_RW = torch.zeros_like(kwargs["inputs_embeds"][..., 0], dtype=torch.bool)
            mask_RW.view(-1)[places_N] = True
            levels = list(features_LNH[1:])
            return args, kwargs | {"visual_pos_masks": mask_RW, "deepstack_visual_embeds": levels}

        with ExitStack() as hooks:
            hooks.enter_context(self._module.get_input_embeddings().register_forward_hook(fill))
            if len(features_LNH) > 1:
                decoder = self._module.get_decoder()
                hooks.enter_context(decoder.register_forward_pre_hook(add_levels, with_kwargs=True))
            yield

    def positions(self, shown: list[ImageSequence], positions_RW: Tensor) -> Tensor | None:
        """With an axis each for time, height and width (M-RoPE). None where plain ones hold."""
        number = getattr(self._module.base_model, "get_rope_index", None)
        if not shown or number is None:
            return None
        flat = positions_RW.flatten().cpu().repeat(3, 1)
        for one in shown:
            tokens = torch.from_numpy(one.tokens).long()[None]
            kinds = torch.zeros_like(tokens)
            kinds[0, np.concatenate(one.slots())] = 1
            grids = torch.tensor([image.expansion.grid for image in one.images])
            own, _ = number(tokens, mm_token_type_ids=kinds, image_grid_thw=grids)
            flat[:, one.places] = own[:, 0]
        return flat.view(3, *positions_RW.shape).to(positions_RW.device)

    @torch.no_grad()
    def encode(self, image: Image) -> Tensor:
        """One image at a time, so that its features do not depend on its neighbours."""
        self.on_image()
        encoder, embeddings = self._module.base_model, self._module.get_input_embeddings().weight
        wanted = inspect.signature(encoder.get_image_features).parameters
        inputs = {k: v.to(embeddings.device) for k, v in image.process().items() if k in wanted}
        with self._autocast():
            output = encoder.get_image_features(**inputs, return_dict=True)
        first = output.pooler_output
        levels = [first if isinstance(first, Tensor) else torch.cat(list(first))]
        levels += output.get("deepstack_features") or []
        features_LNH = torch.stack([level.flatten(0, -2).to(embeddings.dtype) for level in levels])
        if features_LNH.shape[1] != image.expansion.slots:
            raise RunError(
                f"{image.place}: its image has {image.expansion.slots} tokens, but the vision "
                f"tower gave {features_LNH.shape[1]}. Check data.image_processor_kwargs.",
                "bad_config",
            )
        return features_LNH

    def _cached(self, image: Image) -> Tensor:
        """The tower never learns, so features stay good for the whole run."""
        if image not in self._cache:
            self._cache[image] = self.encode(image)
            self._cached_bytes += self._cache[image].nbytes
        self._cache.move_to_end(image)
        features_LNH = self._cache[image]
        while self._cached_bytes > IMAGE_CACHE:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return features_LNH
