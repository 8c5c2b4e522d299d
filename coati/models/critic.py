import torch
from torch import Tensor, nn

from coati.batch import Row, TokenBatch, trial_batch
from coati.deferred import only_looking
from coati.models.heads import ScalarHead
from coati.models.network import Network
from coati.models.source import Source
from coati.models.tuning import Tuning


class CriticNetwork(Network):
    """A causal backbone under a value head. The head starts as a reward model's, or else at zero."""

    role = "Critic"

    def __init__(self, source: Source, tuning: Tuning | None = None) -> None:
        whole = source.load()
        super().__init__(whole.base_model, source)
        self.choose_route()
        with only_looking():
            width = self.hidden_states(trial_batch()).shape[-1]  # not always the config's hidden size
        with torch.no_grad():
            self.value_head = nn.utils.skip_init(ScalarHead, width, 1)
            self.value_head.weight.zero_()
            self.value_head.bias.zero_()
            score = getattr(whole, "score", None)
            if isinstance(score, nn.Linear) and score.out_features == 1:
                self.value_head.weight.copy_(score.weight)
        self.tune(tuning or Tuning(), None, heads=[])

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """The value of the state in which each trained token was chosen: [N], fp32."""
        return self.value_head(self.hidden_states(batch, batch.trained - 1)).squeeze(-1)
