"""Import a Python file that the user has named."""

import hashlib
import importlib.util
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

from coati.config.paths import check_path
from coati.errors import UserError, brief


def import_file(file: str | Path, label: str) -> ModuleType:
    check_path(file, label)
    path = Path(file).resolve()
    # The name must be the same on every rank, because classes defined there are pickled by it.
    spec = importlib.util.spec_from_file_location(
        f"coati_plugin_{hashlib.sha256(path.name.encode()).hexdigest()[:8]}", path
    )
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"{label}: there is no Python file {file}. Check the path.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{label} cannot be imported: {located(error)}. Fix the file.") from error
    return module


def located(error: BaseException) -> str:
    """An error in the user's code, and its last line there. That says more than a line deep inside a library."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<")]
    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    frames = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__} ({brief(error)}){place}"
