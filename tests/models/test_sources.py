"""A model is the same from its folder and from memory, and a change to either is noticed."""

import pytest
import torch
from torch.testing import assert_close

from coati.models import Source
from tests.support import families
from tests.support.models import random_tokens

TOKENS = torch.tensor([random_tokens(12)])


@pytest.mark.parametrize("name", [*families.FAMILIES, *families.OTHER_WRAPPERS])
def test_a_loaded_model_equals_its_folder_as_a_language_model_and_under_a_new_head(tmp_path, name):
    model = families.plain(name, families.build(name, tmp_path))
    wanted = model(TOKENS).logits
    stored, loaded = (Source.of(given, None, "model") for given in (tmp_path, model.bfloat16()))
    assert stored.stop_tokens == loaded.stop_tokens
    for source in (stored, loaded):
        assert_close(source.as_language_model().load()(TOKENS).logits, wanted, atol=0, rtol=0)
    first, second = (source.as_classifier(new_head=True).load() for source in (stored, loaded))
    assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert first(TOKENS).logits.shape == (1, 1)
    assert loaded.as_classifier(new_head=True).empty_model().state_dict().keys() == first.state_dict().keys()
