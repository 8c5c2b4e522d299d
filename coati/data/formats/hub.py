"""Load data sets through the `datasets` library: names on the hub, and folders that only it understands."""

import re
import sys
from pathlib import Path
from typing import Any

from coati.errors import CoatiError, UserError, brief

_LOG_IN = "If it is gated or private, ask for access on its page, and log in with `hf auth login` or set HF_TOKEN"


def is_datasets_folder(folder: Path) -> bool:
    """Whether `datasets` saved the folder, or it is a hub repository whose card says which files belong together."""
    card = folder / "README.md"
    return _is_saved(folder) or (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None)


def hub_splits(name: str, label: str, subset: str | None, revision: str | None = None) -> dict[str, Any]:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{label} needs the datasets library. Install it with: pip install datasets") from None
    path = Path(name)
    folder = path / subset if subset and (path / subset).is_dir() else path
    try:
        if _is_saved(folder):
            loaded = datasets.load_from_disk(str(folder))
        else:
            options = {**_subset_option(name, subset, revision), "revision": revision}
            if revision and _is_other_revision(datasets.load_dataset_builder(name, **options), name, revision):
                raise UserError(f"{label} cannot be fetched, and the cache holds another revision. Go online once.")
            loaded = datasets.load_dataset(name, **options)
    except CoatiError:
        raise
    except Exception as error:  # the hub, Arrow and datasets each have their own kinds
        problem = "cannot be loaded" if path.exists() else "is no file or folder, and cannot be loaded from the hub"
        advice = f" {_LOG_IN}." if re.search("gated|cannot be accessed|401 Client", str(error)) else ""
        raise UserError(f"{label} {problem}: {brief(error)}. Check the name and --subset.{advice}") from error
    return loaded if isinstance(loaded, dict) else {"train": loaded}


def folders_of(name: str) -> list[Path]:
    """The folders that hold a data set's files: its own, or the caches in which `hub_splits` has put them."""
    if Path(name).exists() or "datasets" not in sys.modules:
        return [Path(name)]
    from datasets import config
    from huggingface_hub import constants

    folder = "datasets--" + name.partition("@")[0].replace("/", "--")
    return [Path(constants.HF_HUB_CACHE, folder), Path(config.DOWNLOADED_DATASETS_PATH)]


def _subset_option(name: str, subset: str | None, revision: str | None) -> dict[str, Any]:
    """Take --subset as a configuration, or else as a sub-folder. It is tried, since no list can be had offline."""
    import datasets

    if not subset:
        return {}
    try:
        datasets.load_dataset_builder(name, subset, revision=revision)
    except (ValueError, FileNotFoundError):
        return {"data_dir": subset}
    return {"name": subset}


def _is_other_revision(builder: Any, name: str, revision: str) -> bool:
    """Whether `datasets` would load the wrong revision. Offline, it takes the newest copy in its cache."""
    from huggingface_hub import try_to_load_from_cache

    if type(builder).__name__ != "Cache":
        return False
    card = try_to_load_from_cache(name, "README.md", revision=revision, repo_type="dataset")
    commit = Path(card).parent.name if isinstance(card, str) else revision
    return Path(builder.cache_dir).name != commit


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))
