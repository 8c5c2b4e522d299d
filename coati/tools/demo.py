"""All three stages on the embedded data, with the policy assessed before and after PPO."""

from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Any

from coati.config import DemoConfig, PPOConfig, RewardConfig, SFTConfig
from coati.config.data import BUILT_IN
from coati.distributed.world import World
from coati.embedded import helpdesk
from coati.recipes.builders import open_source, start_strategy
from coati.recipes.training import build_trainer, train_reward_model, train_sft
from coati.runs.console import console
from coati.runs.inputs import open_folder
from coati.runs.settings import settings_of
from coati.sampling.metrics import summarize
from coati.seeding import derive
from coati.trainer import PPOTrainer
from coati.trainer.base import running

SAMPLES_PER_PROMPT = 4


@dataclass(frozen=True)
class DemoResult:
    """`before` and `after` hold `helpful`, `well_formed`, `reward` and `kl`, on held-out prompts."""

    path: Path
    before: dict[str, float]
    after: dict[str, float]
    replies: list[tuple[str, str, str]]  # a prompt, the reply before and the reply after


def demo(config: DemoConfig) -> DemoResult:
    """Train into `sft/`, `reward/` and `ppo/` under `config.save_path`."""
    world = World.join()
    with console(world), ExitStack() as stack:
        folder, path = open_folder(config, "demo", world)
        if folder:
            stack.callback(folder.release)
        with world.sync_errors():  # find mistakes before an earlier demo is moved aside
            start_strategy(config, world)
            if config.pretrain is not None:
                open_source(config, config.pretrain, "--pretrain").as_language_model().load()
        with world.sync_errors():
            if folder:
                folder.note(settings=settings_of(config))
                folder.claim()

        def stage(name: str, **settings: Any) -> dict[str, Any]:
            shared = {setting.name: getattr(config, setting.name) for setting in fields(config)}
            return shared | {"save_path": path / name} | settings

        # A pretrained model knows English already: it needs fewer steps, at rates that suit its size.
        rate = 10 if config.lora_rank else 1
        short: dict[str, Any] = {"max_steps": 60, "batch_size": 8, "lr": 1e-4 * rate} if config.pretrain else {}
        gentle: dict[str, Any] = {"num_episodes": 12, "lr": 1e-5 * rate}
        # With the default batches, gradient noise garbles up to a tenth of the tiny model's replies.
        steady: dict[str, Any] = {"experience_batch_size": 64, "train_batch_size": 32}
        pace = gentle if config.pretrain else steady
        sft = train_sft(SFTConfig(**stage("sft", dataset=BUILT_IN, **short)))
        reward = train_reward_model(RewardConfig(**stage("reward", pretrain=sft.path, dataset=BUILT_IN, **short)))
        models = {"pretrain": sft.path, "rm_path": reward.path}
        ppo = PPOConfig(**stage("ppo", **models, prompt_dataset=BUILT_IN, max_new_tokens=40, **pace))

        trainer = build_trainer(PPOTrainer, ppo)
        with running(trainer):
            before, old = _assess(trainer)
            trainer.train_to_the_end()
            after, new = _assess(trainer)
        if folder:
            folder.note(status="finished", before=before, after=after)
        prompts = [str(item.prompt.original) for item in trainer.setup.tasks[0].data.held_out]
        return DemoResult(path, before, after, list(zip(prompts, old, new, strict=False)))


def _assess(trainer: PPOTrainer) -> tuple[dict[str, float], list[str]]:
    prompts = list(trainer.setup.tasks[0].data.held_out) * SAMPLES_PER_PROMPT
    samples = trainer.sampler.play(trainer.setup.tasks[0].draw(prompts, derive(trainer.config.seed, "demo")))
    summary = summarize(samples)
    scores = {
        "helpful": fmean(helpdesk.is_helpful(str(s.prompt), s.text) for s in samples),
        "well_formed": fmean(sample.ended and helpdesk.is_well_formed(sample.text) for sample in samples),
    }
    return scores | {"reward": summary["reward"], "kl": summary["kl"]}, [sample.text for sample in samples]
