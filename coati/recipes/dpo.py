"""Direct preference optimization."""

from collections.abc import Sequence

from coati.config import DPOConfig
from coati.data import encode_preferences
from coati.data.splits import pair_rows
from coati.errors import UserError
from coati.models import ActorNetwork
from coati.recipes.builders import codec_of, spec_of
from coati.recipes.policy import open_policy
from coati.recipes.run import running
from coati.recipes.session import Result
from coati.trainer import Batching, Callback, DPOTrainer


def train_dpo(config: DPOConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Tune a language model on preference pairs, with no reward model. Under torchrun, call it on every rank."""
    with running(config, "dpo", callbacks) as run:
        with run.world.sync_errors():
            if config.loss_fn == "ipo" and config.label_smoothing:
                raise UserError("--label_smoothing applies only to --loss_fn sigmoid. Leave one of them out.")
            (train, held_out), source = pair_rows(config), open_policy(config)
            max_len, codec = run.max_len(source), codec_of(source, config)
            codec.choose_template(config.template, (pair.chosen for pair in train))
            examples = encode_preferences(train, codec, max_len, "--dataset")
            checks = encode_preferences(held_out, codec, max_len, "--eval_dataset") if held_out else ()
        del train, held_out  # and with them their temporary files
        spec, batching = spec_of(ActorNetwork, source, run.tuning), Batching(config, len(examples), run.ranks)
        engine = run.strategy.prepare(spec, run.optimizer(source, batching.total_steps))
        return run.train(DPOTrainer(engine, batching, examples, checks), {"": (spec, engine)})
