"""--push_to_hub. The address and the token are those of `huggingface_hub`."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi

from coati.errors import CoatiError, TrainingError, UserError, brief

# A server that finds one of these, left by an earlier model, may take it in place of the new one's.
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*", "adapter_*", "consolidated*", "params.json"),
    *("config.json", "*_config.json", "tokenizer*", "tekken.json", "vocab.*", "merges.txt", "*.model"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)


def open_repository(name: str, public: bool) -> None:
    """Before the export, so that a missing token costs no time."""
    api = HfApi()
    with _explained(UserError, f"--push_to_hub {name} cannot be opened", "Check the name, and `hf auth login`"):
        api.create_repo(name, private=not public, exist_ok=True)
        is_private = public or api.repo_info(name).private
    if not is_private:
        raise UserError(f"--push_to_hub {name} exists, and anyone can read it. Add --public, or choose another name.")


def upload(folder: Path, name: str) -> str:
    """Replace the repository's model, and give its address. Its other files stay."""
    api, again = HfApi(), f"try `hf upload {name} {folder}`, and delete any earlier weights there"
    with _explained(TrainingError, "The upload failed", f"The export in {folder} is whole: {again}"):
        outdated = [glob.escape(file) for file in api.list_repo_files(name) if _is_of_a_model(file)]
        api.upload_folder(
            repo_id=name, folder_path=folder, delete_patterns=outdated or None, commit_message="Export with coati"
        )
    return f"{api.endpoint}/{name}"


def _is_of_a_model(file: str) -> bool:
    if "/" in file:
        return file.startswith("additional_chat_templates/")
    return any(fnmatch(file, pattern) for pattern in _MODEL_FILES)


@contextmanager
def _explained(kind: type[CoatiError], problem: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its own, or those of its HTTP client
        raise kind(f"{problem}: {brief(error)}. {cure}.") from error
