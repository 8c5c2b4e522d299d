"""PPO a step at a time, for people who compute rewards themselves."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from coati.assembly.arguments import require_type
from coati.config import PPOConfig, RLConfig
from coati.config.lengths import Lengths
from coati.data import Codec, EncodedPrompt
from coati.data.splits import PromptData, read_prompts
from coati.distributed.workers import Pending
from coati.distributed.world import World
from coati.errors import TrainingError, UserError
from coati.recipes.builders import ModelBuilder, start_strategy
from coati.recipes.training import models_and_rewards
from coati.runs.console import console
from coati.sampling.turns import record_reply
from coati.seeding import derive
from coati.tools.ppo_loop.loop_inputs import Responses, Text, as_list, as_number, as_query, as_range, with_log_probs
from coati.trainer import Callback, PPOTrainer, Result
from coati.trainer.base import Report, running
from coati.trainer.stages import Stopwatch
from coati.trajectory import Trajectory

_REWARD_SETTINGS = ("rm_path", "rm_pretrain", "rm_model", "reward_fn", "reward_url", "judge_url")


class _SteppedTrainer(PPOTrainer):
    """A trainer for the user's own loop. It needs neither prompts nor a reward, and gets no built-in ones."""

    needs_reward = False

    def read_prompts(self, config: RLConfig, codec: Codec, lengths: Lengths) -> Pending[PromptData]:
        if config.eval_dataset is not None and not any(self.task_rewards.values()):
            raise UserError("eval_dataset needs a reward in the config. Give reward_fn or rm_path, or leave it out.")
        return read_prompts(config, codec, lengths, needs_prompts=False)

    @property
    def longest_trajectory(self) -> int:
        """The user's queries may be longer than any prompt of the data."""
        return self.settings.lengths.reach(self.settings.lengths.prompt.tokens)


class PPOLoop:
    """`generate`, `step` and `log_stats`, then `finish`, which a `with` block calls for you.

    Under a launcher, every rank makes each call, with its own samples.
    """

    def __init__(self, config: PPOConfig, callbacks: Sequence[Callback] = ()) -> None:
        require_type(config, PPOConfig, "config")
        if config.placement or config.overlap:
            raise UserError("A hand-written loop takes neither placement nor overlap. Use train_ppo for those.")
        if config.listed_tasks():
            raise UserError("A hand-written loop has one task. Use train_ppo for several.")
        if config.is_multi_turn:
            raise UserError("A hand-written loop takes neither tools nor an environment. Use train_ppo for those.")
        self._world = world = World.join()
        with console(world), world.sync_errors():
            strategy = start_strategy(config, world)
            has_reward = any(getattr(config, name) for name in _REWARD_SETTINGS)
            models = models_and_rewards(config) if has_reward else {"actor": ModelBuilder(config).actor()}
            self._trainer = trainer = _SteppedTrainer(strategy, **models, config=config, callbacks=callbacks)
        self._stack = ExitStack()
        self._stack.enter_context(running(trainer))
        self.tokenizer = trainer.sampler.codec.tokenizer
        self.rank, self.ranks = world.rank, world.size
        self._vocabulary = trainer.actor.config.get_text_config().vocab_size
        self._unlogged: Report | None = None
        self._result: Result | None = None
        self._start_episode()

    @property
    def episode(self) -> int:
        """How many steps have been made, with those before a resume."""
        return self._trainer.step

    @property
    def done(self) -> bool:
        """Whether `num_episodes` steps have been made, a stream has run out, or training has had to stop."""
        trainer = self._trainer
        is_over = self.episode >= trainer.config.num_episodes or trainer.order.is_used_up_after(self.episode)
        return trainer.stop is not None or is_over

    def prompts(self) -> list[Tensor]:
        """This rank's part of the `prompt_dataset` rows that `fit` would use next, as tokens."""
        if not self._trainer.setup.tasks[0].data.prompts:
            raise UserError("The config has no prompt_dataset. Give one, or bring your own queries to generate().")
        prompts = [prompt for _, prompt in self._trainer.order.draw(self.episode + 1).prompts]
        start, end = (len(prompts) * rank // self.ranks for rank in (self.rank, self.rank + 1))
        return [torch.tensor(prompt.tokens) for prompt in prompts[start:end]]

    def generate(self, queries: Sequence[Text], length: int | tuple[int, int] | None = None) -> list[Any]:
        """A reply to each query, without the query: a text for a text, and a tensor [tokens] for tokens.

        `length` is the most tokens in a reply, or a range from which that is drawn for each.
        """
        self._begin()
        with self._world.sync_errors():
            queries = as_list(queries, "queries")
            prompts, lengths = self._queries(queries), as_range(length, self._trainer.sampler.sampling.max_new_tokens)
        indices, count = self._numbered(len(prompts))
        seeds = [derive(self._trainer.order.seed_of(self.episode + 1), self._drawn + index) for index in indices]
        self._drawn += count
        with self._watch("generate"):
            sampling = replace(self._trainer.sampler.sampling, max_new_tokens=lengths[-1])
            replies = self._trainer.sampler.rollout.generate([p.tokens for p in prompts], seeds, sampling)
        responses: list[Any] = []
        for query, prompt, seed, reply in zip(queries, prompts, seeds, replies, strict=True):
            reply = reply.cut(lengths[derive(seed, "length") % len(lengths)])
            text = self._responses.remember(prompt, reply)
            responses.append(text if isinstance(query, str) else torch.tensor(reply.tokens))
        return responses

    def step(self, queries: Sequence[Text], responses: Sequence[Text], rewards: Sequence[Any]) -> dict[str, float]:
        """One episode's updates on the samples of all ranks. Gives its metrics, over all ranks."""
        self._begin()
        with self._world.sync_errors():
            prompts, responses = self._queries(as_list(queries, "queries")), as_list(responses, "responses")
            numbers = [as_number(item, f"rewards[{i}]") for i, item in enumerate(as_list(rewards, "rewards"))]
            if not len(prompts) == len(responses) == len(numbers):
                counts = f"{len(prompts)} queries, {len(responses)} responses and {len(numbers)} rewards"
                raise UserError(f"step() got {counts}. Give one of each for every sample.")
            known = self._responses.recognise(prompts, responses)
        indices, count = self._numbered(len(prompts))
        if not count:
            raise UserError("step() got no samples on any rank.")
        self._make_room()
        sampler, written = self._trainer.sampler, list[Trajectory]()
        with self._watch("score"):
            replies = with_log_probs(self._trainer.engine, sampler.sampling, prompts, known)
            for index, prompt, reply, reward in zip(indices, prompts, replies, numbers, strict=True):
                written.append(Trajectory(prompt, index=index, reward=reward, policy_version=self.episode))
                record_reply(sampler.codec, written[-1], reply)
            sampler.start_log_probs(written)()
            samples = sampler.gather(written)
        self._unlogged = self._trainer.conclude(self._trainer.learn(samples, self._watch))
        self._start_episode()
        return dict(self._unlogged.metrics)

    def log_stats(self, stats: Mapping[str, Any]) -> None:
        """Record the last step now. Numbers that you have added to `stats` go with it, as means over the ranks."""
        with self._world.sync_errors():
            if (report := self._unlogged) is None:
                raise UserError("log_stats() has no step to record. Call it once, straight after step().")
            added = [key for key in stats if key not in report.metrics and key != "step"]
            numbers = {str(key): as_number(stats[key], f"stats[{key!r}]") for key in added}
        parts = self._world.gather(numbers)
        report.metrics |= {key: fmean(part[key] for part in parts if key in part) for each in parts for key in each}
        self._record()

    def fit(self) -> Result:
        """Run the remaining episodes on the config's prompts and reward, and finish."""
        if not any(self._trainer.task_rewards.values()) or not self._trainer.setup.tasks[0].data.prompts:
            raise UserError("fit() needs a prompt_dataset and a reward in the config. Without them, call step().")
        if self._result is None:
            with self._stack:
                self._record()
                self._result = self._trainer.train_to_the_end()
        return self._result

    def finish(self) -> Result:
        """Save the models, and let go of the folder."""
        if self._result is None:
            with self._stack:
                self._record()
                self._result = self._trainer.finish()
        return self._result

    def __enter__(self) -> "PPOLoop":
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            self.finish()
        else:
            self._stack.__exit__(*failure)

    def _start_episode(self) -> None:
        self._drawn = 0  # replies, on all ranks
        self._responses = Responses(self._trainer.sampler.codec, self._vocabulary, self._trainer.actor.source.context)
        self._watch = Stopwatch()

    def _begin(self) -> None:
        if self._result is not None or self._trainer.run.had_finished:
            raise UserError(
                f"The run in {self._trainer.run.path} has finished. Start a new loop, or raise num_episodes."
            )
        self._record()

    def _record(self) -> None:
        report, self._unlogged = self._unlogged, None
        if report is not None:
            self._trainer.record(report)

    def _make_room(self) -> None:
        """A loop may outlast `num_episodes`, unless the learning rate has run down by then."""
        trainer = self._trainer
        if trainer.stop:
            raise TrainingError(f"{trainer.stop.reason} The models are in {self.finish().path}.")
        if trainer.done and trainer.config.lr_scheduler != "constant":
            problem = f"The {trainer.config.lr_scheduler} rate has reached 0 after num_episodes={trainer.total_steps}"
            raise UserError(f"{problem}. Raise that, or stop when loop.done. The models are in {self.finish().path}.")
        if trainer.done:
            trainer.total_steps *= 2

    def _queries(self, queries: list[Any]) -> list[EncodedPrompt]:
        codec, limit = self._trainer.sampler.codec, self._trainer.settings.lengths.prompt
        return [as_query(item, f"queries[{i}]", codec, self._vocabulary, limit) for i, item in enumerate(queries)]

    def _numbered(self, count: int) -> tuple[range, int]:
        """This rank's places among the samples of all ranks, and how many those are."""
        counts = self._world.gather(count)
        return range(sum(counts[: self.rank]), sum(counts[: self.rank + 1])), sum(counts)
