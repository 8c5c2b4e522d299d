"""What `coati data` lets through to a terminal."""

import json
import re
from contextlib import suppress

import pytest

from coati.cli import main
from tests.support.files import lines, saved

CODES = "\x1b[2J\x9b2J\x07\x7f"


@pytest.mark.parametrize("flags", [[], ["--skip_bad_rows", "True"]])
@pytest.mark.parametrize("rows", [[{"text": CODES, CODES: 1}], [{"text": CODES}, {CODES: 1}]])
def test_escape_codes_in_rows_columns_and_file_names_stay_text(tmp_path, capsys, rows, flags):
    with suppress(SystemExit):
        main(["data", str(saved(tmp_path / f"{CODES}.jsonl", lines(rows))), *flags])
    out, err = capsys.readouterr()
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", out + err)
    assert "[2J" in err
    assert list(map(json.loads, out.splitlines())) == ([{"text": CODES}] if flags or len(rows) == 1 else [])
