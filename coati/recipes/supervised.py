"""Supervised fine-tuning and the reward model."""

import logging
from collections.abc import Sequence
from pathlib import Path

from coati.config import RewardConfig, SFTConfig, SupervisedConfig
from coati.data import encode_answers, encode_pairs
from coati.data.splits import answer_rows, pair_rows
from coati.models import ActorNetwork, RewardNetwork, Source
from coati.recipes.builders import codec_of, open_model, open_reward_model, spec_of, with_state_dict
from coati.recipes.defaults import embedded_stage
from coati.recipes.run import Run, running
from coati.recipes.session import Result
from coati.strategies.spec import ModelSpec
from coati.trainer import Batching, Callback, RewardTrainer, SFTTrainer
from coati.trainer.supervised import Example, SupervisedTrainer

log = logging.getLogger(__name__)


def train_sft(config: SFTConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Fine-tune a language model on answers. Under torchrun, call it on every rank."""
    with running(config, "sft", callbacks) as run:
        with run.world.sync_errors():
            train, held_out = answer_rows(config)
            source = open_model(config, config.pretrain, config.model).as_language_model()
            source = with_state_dict(config, source, config.model_path, "--model_path")
            max_len, codec = run.max_len(source), codec_of(source, config)
            codec.choose_template(config.template, train)
            examples = encode_answers(train, codec, max_len, "--dataset")
            checks = encode_answers(held_out, codec, max_len, "--eval_dataset") if held_out else ()
        del train, held_out  # and with them their temporary files
        return _train(run, config, SFTTrainer, source, spec_of(ActorNetwork, source, run.tuning), examples, checks)


def train_reward_model(config: RewardConfig, callbacks: Sequence[Callback] = ()) -> Result:
    """Train a reward model on preference pairs. Under torchrun, call it on every rank."""
    with running(config, "reward", callbacks) as run:
        with run.world.sync_errors():
            train, held_out = pair_rows(config)
            source = _reward_source(config).as_classifier(new_head=True)
            max_len, codec = run.max_len(source), codec_of(source, config)
            codec.choose_template(config.template, (pair.chosen for pair in train))
            examples = encode_pairs(train, codec, max_len, "--dataset")
            checks = encode_pairs(held_out, codec, max_len, "--eval_dataset") if held_out else ()
        del train, held_out  # and with them their temporary files
        return _train(run, config, RewardTrainer, source, spec_of(RewardNetwork, source, run.tuning), examples, checks)


def _train(
    run: Run,
    config: SupervisedConfig,
    kind: type[SupervisedTrainer],
    source: Source,
    spec: ModelSpec,
    examples: Sequence[Example],
    held_out: Sequence[Example],
) -> Result:
    batching = Batching(config, len(examples), run.ranks)
    engine = run.strategy.prepare(spec, run.optimizer(source, batching.total_steps))
    return run.train(kind(engine, batching, examples, held_out), {"": (spec, engine)})


def _reward_source(config: RewardConfig) -> Source:
    if config.model_path is not None and not Path(config.model_path).is_file():
        source = open_reward_model(config, config.model_path, "--model_path", config.seed)
        source.load()  # refuses a folder without a head, which training would otherwise replace
        return source.expect_family(config.model, "--model")
    is_default = config.pretrain is None and config.model is None
    source = open_model(config, embedded_stage("sft") if is_default else config.pretrain, config.model)
    if config.model_path is not None:
        log.info("--model_path was trained on the mean over positions. From here on it is read as transformers does.")
    return with_state_dict(config, source, config.model_path, "--model_path")
