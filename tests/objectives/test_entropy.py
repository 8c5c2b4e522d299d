import pytest
import torch

from coati.models import entropy
from coati.models.entropy import TeacherDistribution
from coati.models.heads import LogitTransform, VocabularyHead


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(1.3), LogitTransform(4.0, 0.4)])
def test_tiled_entropies_kls_and_their_gradients_equal_torchs_own(monkeypatch, transform):
    monkeypatch.setattr(entropy, "tile_width", lambda rows, device: 7)
    torch.manual_seed(0)
    head, targets, weights = VocabularyHead(8, 30), torch.tensor([0, 6, 7, 29, 13]), torch.randn(5, 3)
    hidden = (4 * torch.randn(5, 8)).requires_grad_()
    raw = torch.nn.functional.linear(hidden, head.weight, head.bias)
    logits = transform.outer * ((raw * transform.inner).tanh() if transform.inner else raw)
    plain = torch.distributions.Categorical(logits=logits)
    teacher = TeacherDistribution(torch.randn(5, 3), torch.randn(30, 3), torch.randn(30), LogitTransform(2.0))
    taught = torch.distributions.Categorical(logits=2 * (teacher.hidden @ teacher.weight.T + teacher.bias))
    wanted = torch.stack(
        [plain.log_prob(targets), plain.entropy(), torch.distributions.kl_divergence(plain, taught)], 1
    )

    def with_gradients(output):
        return output, torch.autograd.grad((output * weights).sum(), [hidden, *head.parameters()], retain_graph=True)

    tiled = head(hidden, targets, transform, entropy.TiledWithEntropy, teacher)
    for got in (tiled, entropy.with_entropy(logits, targets, teacher)):
        torch.testing.assert_close(with_gradients(got), with_gradients(wanted))
