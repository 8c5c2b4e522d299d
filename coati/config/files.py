"""The YAML files that users write: flags, sweeps and placements."""

from pathlib import Path
from typing import Any

import yaml

from coati.errors import UserError, brief


def read_yaml(path: str | Path, loader: type[yaml.BaseLoader | yaml.SafeLoader], label: str, wanted: str) -> Any:
    try:
        return yaml.load(Path(path).read_bytes(), loader)
    except (OSError, yaml.YAMLError) as error:
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{label} cannot be read{line}: {brief(error)}. Give {wanted}.") from None
