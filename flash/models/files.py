"""Finds a model's files, on disk or on the Hub."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from flash.errors import InputError, first_line

_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


def locate_model(model: str, needs_config: bool = True) -> Path:
    """The folder with the model's config and tokenizer. No weights are fetched."""
    folder = Path(model) if Path(model).is_absolute() else _download(model, _DESCRIPTION_FILES)
    if needs_config and not (folder / "config.json").is_file():
        raise InputError(
            f"The model '{model}' has no config.json. Name a model in Hugging Face's layout; "
            "an adapter goes in lora.init_from."
        )
    return folder


def fetch_weights(model: str) -> Path:
    """The folder with the whole model. safetensors files are preferred."""
    for pattern in _WEIGHT_FILES:
        is_local = Path(model).is_absolute()
        folder = Path(model) if is_local else _download(model, [*_DESCRIPTION_FILES, pattern])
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


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # They are drawn even for cached files, and outlive the download.
    disable_progress_bars()
    # consolidated.* repeats the weights in another layout.
    skipped = ["*/*", "consolidated*"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=skipped))
    except Exception as error:  # Hub, HTTP and disk errors share no base class.
        raise InputError(
            f"The model '{name}' is not a folder here, and did not download from the Hub: "
            f"{first_line(error)}\n  Check the name and the network, and 'hf auth login' if it "
            "is gated or private."
        ) from None
