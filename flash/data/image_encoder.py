"""Checks each image before launch, and makes room for it among a conversation's tokens."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flash.config.algorithms import algorithm_spec
from flash.data.chat import Chat
from flash.data.conversations import Conversation
from flash.data.encoders import Encoded
from flash.data.image_files import BrokenImage, decode, read_file
from flash.data.image_sources import is_inline, resolve
from flash.data.images import Expansion, Image, digest_of, expand
from flash.data.processor import OPTIONS_KEY, Processor
from flash.data.prompts import as_parts
from flash.errors import InputError, count, first_line

REMEMBERED_IMAGES = 1 << 16


class ImageEncoder:
    def __init__(self, chat: Chat, scratch: Path, algorithm: str) -> None:
        self._chat, self._folder = chat, scratch / "images"
        self._has_teacher = algorithm_spec(algorithm).has_teacher
        self._processor: Processor | None = None
        self._by_digest: dict[str, Expansion] = {}
        self._by_size: dict[tuple[int, int], Expansion] = {}
        self._distinct: dict[Expansion, Expansion] = {}

    def read(self, conversation: Conversation) -> tuple[Image, ...]:
        if not conversation.images:
            return ()
        processor = self._processor = self._processor or self._admit(conversation)
        place, images = conversation.row.place, []
        for number, value in enumerate(conversation.images, 1):
            name = f"image {number}" if len(conversation.images) > 1 else "its image"
            try:
                source = resolve(value, conversation.folder)
                name += f", {source}," if isinstance(source, Path) else ""
                images.append(self._image(source, place, processor))
            except BrokenImage as error:
                raise InputError(f"{place}: {name} {error}.") from None
        return tuple(images)

    def _admit(self, conversation: Conversation) -> Processor:
        processor, start = self._chat.processor, f"{conversation.row.place}: has an image, but"
        in_column = any(name in conversation.row.values for name in ("image", "images"))
        without = "set data.ignore_image_column=true" if in_column else "remove the images"
        if processor is None and self._chat.reference:
            raise InputError(
                f"{start} the model has no image processor for transformers. If it has a vision "
                f"tower, add its preprocessor_config.json and processor_config.json, or {without}."
            )
        if processor is None:
            raise InputError(
                f"{start} the model reads text alone. Choose a vision-language model, such as "
                f"HuggingFaceTB/SmolVLM-256M-Instruct, or {without}."
            )
        if self._has_teacher:
            raise InputError(
                f"{start} distillation shows its teacher text alone. Train with sft or grpo, "
                f"or {without}."
            )
        if not processor.reads_images_as_tokens:
            raise InputError(
                f"{start} this model does not read one as tokens of a causal prompt, which Flash "
                f"needs. Choose a model such as SmolVLM or Qwen-VL, or {without}."
            )
        if not self._chat.has_template:
            raise InputError(
                f"{start} the model's tokenizer has no chat template to show it in. Choose an "
                "instruction-tuned model, or add a chat_template.jinja to a copy of this one."
            )
        # This loads the processor, whose own faults must not be blamed on a row.
        self._placeholder: int = self._chat.tokenizer.convert_tokens_to_ids(processor.placeholder)
        return processor

    def _image(self, source: Path | bytes, place: str, processor: Processor) -> Image:
        content = read_file(source) if isinstance(source, Path) else source
        digest = digest_of(content)
        if digest not in self._by_digest:
            if len(self._by_digest) == REMEMBERED_IMAGES:
                self._by_digest.clear()
            self._by_digest[digest] = self._expansion(decode(content), processor)
        path = source if isinstance(source, Path) else self._folder / digest
        if isinstance(source, bytes) and not path.exists():
            self._folder.mkdir(exist_ok=True)
            path.write_bytes(content)
        return Image(digest, processor, self._by_digest[digest], path, place)

    def _expansion(self, picture: Any, processor: Processor) -> Expansion:
        """Processing is slow, and the tokens depend on the size alone."""
        if picture.size not in self._by_size:
            try:
                inputs = processor.process(picture)
            except Exception as error:  # Each family checks its input in its own way.
                raise BrokenImage(
                    f"of {picture.width} x {picture.height} pixels was refused by the model's "
                    f"processor ({first_line(error)}). Check its shape, and {OPTIONS_KEY}"
                ) from None
            grid = inputs.get("image_grid_thw")
            expansion = Expansion(
                tuple(inputs["input_ids"][0].tolist()),
                self._placeholder,
                None if grid is None else tuple(grid[0].tolist()),
            )
            if not expansion.slots:
                raise BrokenImage(f"gets no tokens from the model's processor. Check {OPTIONS_KEY}")
            self._by_size[picture.size] = self._distinct.setdefault(expansion, expansion)
        return self._by_size[picture.size]


def with_images(conversation: Conversation, encoded: Encoded, images: tuple[Image, ...]) -> Encoded:
    if encoded.is_clipped:
        return Encoded([], [(0, 0)], True)
    earlier = tuple(with_images(conversation, one, images) for one in encoded.earlier)
    encoded = replace(encoded, earlier=earlier)
    if encoded.messages is not None:
        parts = (part for message in encoded.messages for part in as_parts(message["content"]))
        images = images[: sum(part["type"] == "image" for part in parts)]
    if not images:
        return encoded
    placeholder = images[0].expansion.placeholder
    places = [number for number, token in enumerate(encoded.tokens) if token == placeholder]
    if len(places) != len(images):
        token = images[0].processor.placeholder
        advice = "Remove that token from its text"
        if len(places) < len(images):
            advice = "The model's chat template leaves images out; choose another model"
        raise InputError(
            f"{conversation.row.place}: has {count(len(images), 'image')}, but its rendering has "
            f"{token} {count(len(places), 'time')}. {advice}."
        )

    def moved(edge: int) -> int:
        before = (image for image, place in zip(images, places, strict=True) if place < edge)
        return edge + sum(len(image.expansion.tokens) - 1 for image in before)

    trained = [(moved(start), moved(end)) for start, end in encoded.trained]
    return replace(encoded, tokens=expand(encoded.tokens, images), trained=trained, images=images)


def without_inline(conversation: Conversation, images: tuple[Image, ...]) -> dict[str, Any]:
    """The row goes to a reward with every completion, so a path stands in for an image's bytes."""
    pairs = zip(conversation.images, images, strict=True)
    paths = {id(value): str(image.path) for value, image in pairs if is_inline(value)}

    def lighter(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(lighter, value))
        if not isinstance(value, dict):
            return paths.get(id(value), value)
        if id(value.get("bytes")) in paths:
            return {"bytes": None, "path": paths[id(value["bytes"])]}
        return {key: lighter(inner) for key, inner in value.items()}

    return dict(lighter(conversation.row.values)) if paths else conversation.row.values
