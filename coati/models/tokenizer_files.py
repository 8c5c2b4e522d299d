"""Save a model's tokenizer, together with the files that llama.cpp's converter reads."""

import json
import logging
import shutil
from pathlib import Path

from coati.errors import UserError, brief
from coati.models.origins import Stored
from coati.models.source import Source

log = logging.getLogger(__name__)

SENTENCEPIECE = "tokenizer.model"


def save_tokenizer(source: Source, folder: Path) -> None:
    """transformers writes only tokenizer.json, but llama.cpp converts Gemma and others from the SentencePiece file."""
    tokenizer = source.tokenizer
    tokenizer.save_pretrained(folder)
    original = _sentencepiece_file(source)
    if original is None:
        return
    shutil.copyfile(original, folder / SENTENCEPIECE)
    # That file lacks the added tokens, and does not say which are control tokens. llama.cpp looks for both here.
    config_file = folder / "tokenizer_config.json"
    config = json.loads(config_file.read_text("utf-8"))
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {index: token.__getstate__() for index, token in added.items()}
    config_file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _sentencepiece_file(source: Source) -> Path | None:
    """Look for the file where the tokenizer came from, which need not be where the weights came from."""
    try:
        if source.tokenizer_print:
            location = source.tokenizer.name_or_path
            return Stored.find(location, location).file(SENTENCEPIECE) if location else None
        places = filter(None, [source.adapter.stored if source.adapter else None, source.origin])
        return next(filter(None, (place.file(SENTENCEPIECE) for place in places)), None)
    except (UserError, OSError, ValueError) as error:  # a hub that cannot be reached must not cost the trained model
        log.warning("The tokenizer is saved without any %s, which llama.cpp may need: %s.", SENTENCEPIECE, brief(error))
        return None
