"""Finds a model's files, on disk or on the Hub."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from flash.errors import InputError, KeyRefused, first_line

_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def locate_model(model: str, needs_config: bool = True, revision: str | None = None) -> Path:
    """The folder with the model's config and tokenizer. No weights are fetched."""
    is_local = Path(model).is_absolute()
    folder = Path(model) if is_local else _download(model, revision, _DESCRIPTION_FILES)
    if needs_config and not (folder / "config.json").is_file():
        raise InputError(
            f"The model '{model}' has no config.json. Name a model in Hugging Face's layout; "
            "an adapter goes in lora.init_from."
        )
    return folder


def commit_of(model: str, folder: Path) -> str | None:
    """The commit that a Hub model was found at. The Hub's cache names each snapshot by it."""
    return None if Path(model).is_absolute() else folder.name


def fetch_weights(model: str, revision: str | None = None) -> Path:
    """The folder with the whole model. safetensors files are preferred."""
    for pattern in _WEIGHT_FILES:
        is_local, patterns = Path(model).is_absolute(), [*_DESCRIPTION_FILES, pattern]
        folder = Path(model) if is_local else _download(model, revision, patterns)
        if any(folder.glob(pattern)):
            for path in folder.glob("*.safetensors"):
                _check_readable(path)
            return folder
    raise InputError(f"The model '{model}' has no weights. Add its .safetensors files.")


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def _check_readable(path: Path) -> None:
    try:
        with safe_open(path, "numpy"):
            pass
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path}: is not a whole safetensors file ({first_line(error)}). Download it again; "
            "in a git clone, run 'git lfs pull'."
        ) from None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # They are drawn even for cached files, and outlive the download.
    disable_progress_bars()
    # consolidated.* repeats the weights in another layout.
    skipped = ["*/*", "consolidated*"]
    download = partial(
        snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns=skipped
    )
    try:
        return Path(download())
    except Exception as error:  # Hub, HTTP and disk errors share no base class.
        if _COMMIT.fullmatch(revision or ""):
            # Without the Hub, the library turns to its cache for a branch, but not for a commit.
            with suppress(OSError):
                return Path(download(local_files_only=True))
        if isinstance(error, RevisionNotFoundError):
            raise KeyRefused(
                "revision",
                f"The model '{name}' has no revision '{revision or 'main'}' on the Hub. Name one "
                "of its branches, tags or commits, or a folder with a copy of the model.",
            ) from None
        at = f" at revision '{revision}'" if revision else ""
        raise InputError(
            f"The model '{name}' is not a folder here, and did not download from the Hub{at}: "
            f"{first_line(error)}\n  Check the name and the network, and 'hf auth login' if it "
            "is gated or private."
        ) from None
