"""Rows through the `datasets` library: hub names, its folders and Parquet files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from coati.errors import UserError, brief

HELD_OUT_SPLITS = ("test", "validation", "test_prefs", "test_sft")
TRAINING_SPLITS = ("train", "train_prefs", "train_sft")


def hub_rows(name: str, label: str, subset: str | None, held_out: bool) -> Iterable[dict[str, Any]]:
    splits = _load(name, label, subset)
    wanted = (*HELD_OUT_SPLITS, *TRAINING_SPLITS) if held_out else TRAINING_SPLITS
    split = next((split for split in wanted if split in splits), None)
    if split is None and len(splits) > 1:
        raise UserError(f"{label} has the splits {', '.join(splits)}, but no 'train'. Save the one you want apart.")
    return splits[split or next(iter(splits))]


def has_held_out_split(dataset: Any, flag: str, subset: str | None) -> bool:
    if not isinstance(dataset, str | Path) or (Path(dataset).exists() and not Path(dataset).is_dir()):
        return False
    splits = _load(str(dataset), f"{flag} {dataset}", subset)
    return len(splits) > 1 and any(split in splits for split in HELD_OUT_SPLITS)


def _load(name: str, label: str, subset: str | None) -> dict[str, Any]:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{label} needs the datasets library. Install it with: pip install datasets") from None
    path = Path(name)
    folder = path / subset if subset and (path / subset).is_dir() else path
    try:
        if path.is_file():
            loaded = datasets.load_dataset("parquet", data_files=name)
        elif (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(folder))
        elif subset and subset in datasets.get_dataset_config_names(name):
            loaded = datasets.load_dataset(name, subset)
        else:
            loaded = datasets.load_dataset(name, data_dir=subset)
    except Exception as error:  # the hub, Arrow and datasets each have their own kinds
        problem = "cannot be loaded" if path.exists() else "is no file or folder, and cannot be loaded from the hub"
        raise UserError(f"{label} {problem}: {brief(error)}. Check the name and --subset.") from error
    return loaded if isinstance(loaded, dict) else {"train": loaded}
