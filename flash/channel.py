"""Which release this is. scripts/release.py sets the two constants in the copy that it builds."""

from flash import __version__

CHANNEL = "stable"
IMAGE_REPOSITORY = "flash-worker"


def release_name() -> str:
    return f"{__version__} ({CHANNEL})"


def default_image() -> str:
    return f"{IMAGE_REPOSITORY}:{image_tag(CHANNEL, __version__)}"


def image_tag(channel: str, version: str) -> str:
    return version if channel == "stable" else f"{channel}-{version}"
