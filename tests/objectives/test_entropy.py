import pytest
import torch

from coati.models import entropy
from coati.models.heads import LogitTransform, VocabularyHead


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(1.3), LogitTransform(4.0, 0.4)])
def test_tiled_entropies_and_their_gradients_equal_torchs_own(monkeypatch, transform):
    monkeypatch.setattr(entropy, "tile_width", lambda rows, device: 7)
    torch.manual_seed(0)
    head, targets, weights = VocabularyHead(8, 30), torch.tensor([0, 6, 7, 29, 13]), torch.randn(5, 2)
    hidden = (4 * torch.randn(5, 8)).requires_grad_()
    raw = torch.nn.functional.linear(hidden, head.weight, head.bias)
    logits = transform.outer * ((raw * transform.inner).tanh() if transform.inner else raw)
    plain = torch.distributions.Categorical(logits=logits)
    wanted = torch.stack([plain.log_prob(targets), plain.entropy()], 1)

    def with_gradients(output):
        return output, torch.autograd.grad((output * weights).sum(), [hidden, *head.parameters()], retain_graph=True)

    for got in (head(hidden, targets, transform, entropy.TiledWithEntropy), entropy.with_entropy(logits, targets)):
        torch.testing.assert_close(with_gradients(got), with_gradients(wanted))
