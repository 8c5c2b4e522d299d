import pytest
import torch

import coati

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
def test_the_demo_learns(tmp_path, messages, compiled):
    result = coati.demo(coati.DemoConfig(save_path=tmp_path, compile=compiled))
    before, after = result.before["helpful"], result.after["helpful"]
    print(f"\nlearned | helpful replies went from {before:.0%} to {after:.0%}")
    assert after > before + 0.4 and "failed" not in messages.text
