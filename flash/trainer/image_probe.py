"""Trains on images only after seeing that this model reads them from Flash as it does itself."""

import numpy as np
import torch

from flash.data.images import Image
from flash.errors import FlashError, RunError, first_line
from flash.models.adapted import LanguageModel
from flash.trainer.interface import TrainSequence
from flash.trainer.logprobs import TokenScorer
from flash.trainer.micro_batches import lay_out

ROUNDING = 0.05


@torch.no_grad()
def check_images(model: LanguageModel, scorer: TokenScorer, image: Image) -> None:
    inputs = image.processor.process(image.open(), "Look: ", " What is it?")
    tokens = inputs["input_ids"][0].numpy()
    sequence = TrainSequence(tokens, np.arange(1, len(tokens)), 0.0, images=(image,))
    own = {name: value.to(model.device) for name, value in inputs.items()}
    own.pop("attention_mask", None)
    try:
        found = scorer.hidden_states(lay_out([sequence], False, model.device)).float()
        expected = scorer.before_head(own).float()
        is_same = (found - expected).norm() <= ROUNDING * expected.norm()
        problem = None if is_same else "its own forward pass gives other results"
    except (torch.OutOfMemoryError, FlashError):
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, KeyError, IndexError) as error:
        problem = first_line(error)
    if problem:
        raise RunError(
            f"{type(model.module).__name__} reads images in a way that Flash does not reproduce "
            f"({problem}). Check data.image_processor_kwargs, or choose a model such as SmolVLM "
            "or Qwen-VL.",
            "bad_config",
        )
