"""--push_to_hub. The address and the token are those of `huggingface_hub`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from coati.errors import CoatiError, TrainingError, UserError, brief


def open_repository(name: str, public: bool) -> None:
    """Before the export, so that a missing token costs no time."""
    api = HfApi()
    with _explained(UserError, f"--push_to_hub {name} cannot be opened", "Check the name, and `hf auth login`"):
        api.create_repo(name, private=not public, exist_ok=True)
        is_private = public or api.repo_info(name).private
    if not is_private:
        raise UserError(f"--push_to_hub {name} exists, and anyone can read it. Add --public, or choose another name.")


def upload(folder: Path, name: str) -> str:
    """Gives the repository's address."""
    api = HfApi()
    with _explained(TrainingError, "The upload failed", f"The export is whole: try `hf upload {name} {folder}`"):
        api.upload_folder(repo_id=name, folder_path=folder, commit_message="Export with coati")
    return f"{api.endpoint}/{name}"


@contextmanager
def _explained(kind: type[CoatiError], problem: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its own, or those of its HTTP client
        raise kind(f"{problem}: {brief(error)}. {cure}.") from error
