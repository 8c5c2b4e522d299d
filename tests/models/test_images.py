"""Rows with images, against each family's own processor and forward in plain transformers."""

from functools import cache

import pytest
import torch

from coati.batch import Row, TokenBatch
from coati.images import Image
from coati.models import ActorNetwork, Source
from tests.support.models import CPU
from tests.support.vision import SEEING, build, picture, plain_inputs, plain_model, plain_processor, row_tokens

PICTURES = [picture(0), picture(1), picture(2, 17, 45), picture(3, 9, 9)]
QUESTION = "Please tell me, what is in @ and how can I reset my password? "
# A text with @ for each image, its pictures, and the number of trained tokens at its end.
ROWS = [
    (QUESTION + "It is a cat.", [0], 4),
    (QUESTION + "Sorry, I cannot help.", [0], 5),
    (QUESTION + "It is a cat.", [1], 4),
    ("There is no image here, only a text.", [], 3),
    ("\n@ @ or @\nwhich is your order?", [2, 3, 2], 6),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


def rows_of(source):
    rows = []
    for text, numbers, trained in ROWS:
        images = [Image.of(PICTURES[number]) for number in numbers]
        tokens = row_tokens(source, text.replace("@", source.processor.marker), images)
        rows.append(Row(tokens, range(len(tokens) - trained, len(tokens))))
    return rows


def plain_rows(folder):
    processor = plain_processor(folder)
    for text, numbers, _ in ROWS:
        yield plain_inputs(processor, text.replace("@", processor.image_token), [PICTURES[n] for n in numbers])


def plain_log_probs(model, folder):
    parts = []
    for inputs, (*_, trained) in zip(plain_rows(folder), ROWS, strict=True):
        log_probs = model(**inputs).logits[0, -trained - 1 : -1].log_softmax(-1)
        parts.append(log_probs.gather(1, inputs["input_ids"][0, -trained:, None])[:, 0])
    return torch.cat(parts)


@pytest.mark.parametrize("name", SEEING)
def test_first(folders, name):
    source = Source.open(folders(name), "--pretrain")
    rows, actor = rows_of(source), ActorNetwork(source)
    assert [list(map(int, r.tokens)) for r in rows] == [i["input_ids"][0].tolist() for i in plain_rows(folders(name))]
    assert not actor.pads
    wanted = plain_log_probs(plain_model(folders(name)), folders(name))
    torch.testing.assert_close(actor(TokenBatch(rows, CPU)), wanted, atol=1e-5, rtol=1e-5)
    actor._use("sdpa")
    torch.testing.assert_close(actor(TokenBatch(rows, CPU)), wanted, atol=1e-5, rtol=1e-5)
