"""Hub names, and the folders that only the `datasets` library understands."""

import re
from pathlib import Path
from typing import Any

from coati.errors import UserError, brief


def is_datasets_folder(folder: Path) -> bool:
    """One that the library saved, or a copy of a hub repository whose card says which files belong together."""
    card = folder / "README.md"
    return _is_saved(folder) or (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None)


def hub_splits(name: str, label: str, subset: str | None) -> dict[str, Any]:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{label} needs the datasets library. Install it with: pip install datasets") from None
    path = Path(name)
    folder = path / subset if subset and (path / subset).is_dir() else path
    try:
        if _is_saved(folder):
            loaded = datasets.load_from_disk(str(folder))
        elif subset and subset in datasets.get_dataset_config_names(name):
            loaded = datasets.load_dataset(name, subset)
        else:
            loaded = datasets.load_dataset(name, data_dir=subset)
    except Exception as error:  # the hub, Arrow and datasets each have their own kinds
        problem = "cannot be loaded" if path.exists() else "is no file or folder, and cannot be loaded from the hub"
        raise UserError(f"{label} {problem}: {brief(error)}. Check the name and --subset.") from error
    return loaded if isinstance(loaded, dict) else {"train": loaded}


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))
