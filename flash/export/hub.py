"""Pushes an export to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from flash.errors import FlashError, InputError, RunError, first_line

# Left beside the new files, a loader would take these in their place.
_REPLACED = ["adapter_config.json", "*.safetensors", "*.safetensors.index.json", "config.json"]


class Destination:
    """Making one checks it, so that a refusal comes before the export's work."""

    def __init__(self, repository: str, is_public: bool, overwrite: bool) -> None:
        self._api, self._is_public = HfApi(), is_public
        with _explained(InputError, f"Cannot push to {repository}"):
            user = self._api.whoami()["name"]
            self.name = repository if "/" in repository else f"{user}/{repository}"
            try:
                earlier = self._api.model_info(self.name)
            except RepositoryNotFoundError:
                return
        if earlier.private == is_public:
            fix = "Remove --public" if is_public else "Add --public"
            state = "private" if earlier.private else "public"
            raise InputError(f"{self.name} exists, and is {state}. {fix}, or name another.")
        files = {file.rfilename for file in earlier.siblings or ()} - {".gitattributes"}
        if files and not overwrite:
            raise InputError(f"{self.name} already holds files. Name another, or add --overwrite.")

    def push(self, folder: Path) -> str:
        with _explained(RunError, f"The export is in {folder}, but did not reach {self.name}"):
            url = self._api.create_repo(self.name, private=not self._is_public, exist_ok=True)
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message="Export from Flash",
                delete_patterns=_REPLACED,
            )
        return str(url)


@contextmanager
def _explained(kind: type[FlashError], problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Hub, HTTP and disk errors share no base class.
        raise kind(
            f"{problem}: {first_line(error)}\n  Check the name and the network, and log in with "
            "'hf auth login' or HF_TOKEN, with the right to write."
        ) from None
