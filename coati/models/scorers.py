"""The networks whose head gives one number: the critic for each token, and reward models for each row."""

import logging

import torch
from torch import Tensor, nn

from coati.batch import Row, TokenBatch, trial_batch
from coati.deferred import only_looking
from coati.errors import UserError
from coati.models.architectures import head_names
from coati.models.heads import ScalarHead
from coati.models.network import Network, announce_plain_route
from coati.models.source import Source
from coati.models.tuning import Tuning

log = logging.getLogger(__name__)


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


class RewardNetwork(Network):
    """A sequence classifier, read just where `transformers` reads it."""

    role = "RewardModel"

    def __init__(self, source: Source, tuning: Tuning | None = None, label: str | None = None) -> None:
        tuning = tuning or Tuning()
        super().__init__(tuning.load(source), source)
        self.label = _rewarded_label(source, label)
        self.pad_id = self.model.config.get_text_config().pad_token_id
        self.reads_last = self.causal and isinstance(getattr(self.model, "score", None), nn.Linear)
        if self.reads_last:
            self.model.score.__class__ = ScalarHead
        if self.reads_last or self.family.packs:
            self.choose_route()
        else:
            announce_plain_route(self.model.config.model_type, "padded batches", "its own forward pools the tokens")
        self.tune(tuning, "SEQ_CLS", head_names(self.model))

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """One score for each row: [B], fp32. With several labels, it is the log-odds of the rewarded one."""
        logits = self._logits(batch).float()
        if logits.shape[1] == 1:
            return logits.squeeze(1)
        others = torch.cat([logits[:, : self.label], logits[:, self.label + 1 :]], dim=1)
        return logits[:, self.label] - others.logsumexp(1)

    def _logits(self, batch: TokenBatch[Row]) -> Tensor:
        model = self.transformer
        if self.reads_last:
            last = [start + self._last_real(row) for start, row in zip(batch.starts, batch.rows, strict=True)]
            return model.score(self.hidden_states(batch, batch.index(last)))
        if not self.pads:
            return self.family.classify_first(model, self.hidden_states(batch, batch.index(batch.starts)))
        tokens, mask = batch.padded(self.pad_id or 0)
        with self.vision.right_padded([row.tokens for row in batch.rows], mask) as inputs:
            return model(input_ids=tokens, attention_mask=mask.long(), **inputs).logits

    def _last_real(self, row: Row) -> int:
        """A classifier from elsewhere whose pad id is its EOS was trained on the token before EOS."""
        return next((i for i in reversed(range(len(row.tokens))) if row.tokens[i] != self.pad_id), 0)


class MeanRewardNetwork(Network):
    """A reward model of ColossalChat's. Its score is the mean of a value head over all positions but the last."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.load().base_model, source)
        assert source.state_dict is not None
        weight, bias = source.state_dict.value_head()
        self.value_head = nn.utils.skip_init(ScalarHead, weight.shape[1], 1)
        self.value_head.load_state_dict({"weight": weight, "bias": bias})
        self.choose_route()

    def forward(self, batch: TokenBatch[Row]) -> Tensor:
        """[B], fp32"""
        rows = self.value_head(self.hidden_states(batch)).squeeze(-1).split(batch.lengths)
        return torch.stack([values[: max(1, len(values) - 1)].mean() for values in rows])


def _rewarded_label(source: Source, asked: str | None) -> int:
    names = [str(source.config.id2label[index]) for index in range(source.config.num_labels)]
    lowered = [name.lower() for name in names]
    wanted = "positive" if asked is None else asked.lower()
    if wanted in lowered:
        label = lowered.index(wanted)
    elif asked is None and len(names) <= 2:
        label = len(names) - 1
    else:
        raise UserError(f"{source.label} has the labels {', '.join(names)}. Name the one to reward with --rm_label.")
    if len(names) > 1:
        log.info("The reward is the log-odds of the label %s.", names[label])
    return label
