"""A vision-language model's processor, which decides an image's pixels and tokens."""

import json
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

from flash.data.tokenizer_folder import tokenizer_folder
from flash.errors import InputError, first_line, suggest

OPTIONS_KEY = "data.image_processor_kwargs"


@dataclass(frozen=True)
class Processor:
    """Small enough to travel with every image. A process loads the real one on first use."""

    folder: Path
    options: str = "{}"
    """As JSON."""
    trust_remote_code: bool = False
    template: str | None = None
    """In place of its own."""

    @property
    def reads_images_as_tokens(self) -> bool:
        """Of a causal prompt. A model with its own code can be judged only once it is loaded."""
        from transformers import CONFIG_MAPPING, MODEL_MAPPING

        kind = _model_type(self.folder)
        if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_MAPPING:
            return True
        model = MODEL_MAPPING[CONFIG_MAPPING[kind]]
        # By these, an image's tokens see later ones, or reach the layers through cross-attention.
        masks = {"token_type_ids", "cross_attention_mask"} & set(
            signature(model.forward).parameters
        )
        return hasattr(model, "get_image_features") and not masks

    @property
    def loaded(self) -> Any:
        """transformers' own."""
        return _load(self)

    @property
    def chat_template(self) -> Any:
        """The tokenizer's own may know nothing of images."""
        return self.template or _load(self).chat_template

    @property
    def placeholder(self) -> str:
        """The token that the template writes for an image, and that then fills its places."""
        return str(_load(self).image_token)

    def process(self, picture: Any, before: str = "", after: str = "") -> dict[str, Any]:
        """The model's inputs for one image, with any text around it."""
        return dict(
            _load(self)(
                text=[before + self.placeholder + after],
                images=[[picture]],
                add_special_tokens=False,
                return_tensors="pt",
                **json.loads(self.options),
            )
        )


@cache
def _load(spec: Processor) -> Any:
    options = json.loads(spec.options)
    load = _with_transformers if find_spec("torchvision") else _without_torchvision
    folder = tokenizer_folder(spec.folder)
    try:
        # Some options act only when given here, and others only in a call.
        processor = load(
            folder, trust_remote_code=spec.trust_remote_code, **json.loads(spec.options)
        )
    except Exception as error:  # Each family checks its files in its own way.
        advice = f"Check {OPTIONS_KEY}." if options else "Add the model's processor files."
        advice = "Install that beside Flash." if isinstance(error, ImportError) else advice
        raise InputError(
            f"{spec.folder}: its image processor did not load: {first_line(error):.200}\n  {advice}"
        ) from None
    if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
        raise InputError(
            f"{spec.folder}: has no processor that puts an image's tokens into a prompt. Add its "
            "preprocessor_config.json, or choose a model such as SmolVLM or Qwen-VL."
        )
    known = getattr(processor.image_processor.valid_kwargs, "__annotations__", options)
    for name in options.keys() - known.keys():
        advice = suggest(name, known, f"It has: {', '.join(sorted(known))}.")
        raise InputError(f"{OPTIONS_KEY}: the model's image processor has no '{name}'. {advice}")
    return processor


def _with_transformers(folder: Path, **options: Any) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder, **options)


def _without_torchvision(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    """transformers asks for torchvision to load a video processor, and even to find some image
    processors that use only Pillow. Flash needs neither, so it puts the parts together itself."""
    from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, AutoTokenizer
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    kind = _model_type(folder)
    name = IMAGE_PROCESSOR_MAPPING_NAMES.get(kind, {}).get("pil")
    # Later families use the image processor of an earlier one.
    families = [k for k, names in IMAGE_PROCESSOR_MAPPING_NAMES.items() if name in names.values()]
    modules = (f"transformers.models.{k}.image_processing_pil_{k}" for k in families)
    module = next(filter(_exists, modules), None) if name else None
    if module is None:
        raise ImportError("it needs torchvision.")
    whole, parts = PROCESSOR_MAPPING[CONFIG_MAPPING[kind]], ["image_processor", "tokenizer"]
    still = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: list(parts))})
    arguments = [
        getattr(import_module(module), name).from_pretrained(folder, **options),
        AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code),
    ]
    return still.from_args_and_dict(arguments, whole.get_processor_dict(folder)[0])  # type: ignore[attr-defined]


def _model_type(folder: Path) -> str:
    return str(json.loads((folder / "config.json").read_bytes()).get("model_type"))


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
