"""Running out of memory costs time, and changes no result. A hook stands in for a device that is too small."""

import json

import pytest
import torch
from torch.testing import assert_close

import coati
from coati.assembly.builders import spec_of
from coati.batch import Row
from coati.distributed import process_group
from coati.distributed.world import World
from coati.errors import OutOfMemory
from coati.models import Actor, ActorNetwork, Source
from coati.rollout import Sampling, native, plain
from coati.strategies import create_strategy, registry
from coati.strategies.loading import blocks
from coati.strategies.spec import OptimizerConfig
from coati.trainer import SFTTrainer
from tests.rollout.test_decoding import MANY_STOPS, PROMPTS, tokens_of, warm
from tests.rollout.test_turns import Game
from tests.support import families
from tests.support.forks import on_ranks
from tests.support.losses import LikelihoodLoss
from tests.support.models import random_tokens
from tests.support.runs import ANSWERS, engine_of

ROWS = [Row.reply([5], random_tokens(length, length)) for length in (9, 14, 11, 19, 7, 16, 12, 8)]
PAIRS = [ROWS[start : start + 2] for start in range(0, 8, 2)]
LOSS, ADAM = LikelihoodLoss(96), OptimizerConfig(1e-3, 9)


def cramp(module, fits, where="forward"):
    """Let the last block fail unless `fits(tokens)`. Gives a list that gets the size of each pass that has failed."""
    failed = []

    def check(hidden):
        if not fits(tokens := hidden[..., 0].numel()):
            failed.append(tokens)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def hook(_, __, output):
        hidden = output if torch.is_tensor(output) else output[0]
        if where == "forward":
            check(hidden)
        elif hidden.requires_grad:
            hidden.register_hook(check)

    list(blocks(module))[-1].register_forward_hook(hook)
    return failed


def two_steps(engine, loss=LOSS):
    stats = [engine.step(engine.micro_batches(engine.share(PAIRS)), loss) for _ in range(2)]
    numbers = [number for step in stats for number in (step.metrics["loss"], step.grad_norm)]
    return torch.tensor(numbers), {name: weight.clone() for name, weight in engine.named_weights()}


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_step_is_made_again_in_smaller_passes_which_later_steps_keep(family, where, tmp_path):
    folder = families.build(family, tmp_path, output_router_logits=True)
    roomy, cramped = (engine_of(ActorNetwork, folder, optimizer=ADAM) for _ in range(2))
    failed, seen = cramp(cramped.module, lambda tokens: tokens <= 40, where), []
    got = two_steps(cramped, lambda output, batch: seen.append(batch.rows) or LOSS(output, batch))
    assert_close(got, two_steps(roomy), atol=2e-5, rtol=1e-4)
    assert len(failed) == 2 and failed[0] == 104 and cramped.steps == cramped.updates_begun == 2
    assert all(rows[start : start + 2] in PAIRS for rows in seen for start in range(0, len(rows), 2))


def test_one_row_that_does_not_fit_turns_checkpointing_on_before_the_run_gives_up(tiny):
    roomy, cramped, hopeless = (engine_of(ActorNetwork, tiny.causal("llama"), optimizer=ADAM) for _ in range(3))
    cramp(cramped.module, lambda tokens: tokens < 5 or cramped.module.recomputes)
    assert_close(two_steps(cramped), two_steps(roomy), atol=2e-5, rtol=1e-4)
    cramp(hopeless.module, lambda tokens: tokens < 5)
    with pytest.raises(OutOfMemory):
        two_steps(hopeless)
    assert hopeless.module.recomputes and hopeless.updates_begun == 0


def test_scoring_goes_on_in_smaller_passes(tiny):
    engine = engine_of(ActorNetwork, tiny.causal("llama"))
    wanted, failed = engine.infer(ROWS), cramp(engine.module, lambda tokens: tokens <= 30)
    assert_close(engine.infer(ROWS), wanted)
    failed.clear()
    assert_close(engine.infer(ROWS), wanted)
    assert not failed


@pytest.mark.parametrize("family", ["llama", "bloom", "qwen3_5_text"])
def test_decoding_goes_on_with_fewer_rows_and_gives_the_same_replies(tiny, family, tmp_path):
    folder = families.build(family, tmp_path) if family in families.FAMILIES else tiny.causal(family)
    rollout = warm(engine := engine_of(ActorNetwork, folder))
    task = PROMPTS * 2, range(18), Sampling(30, MANY_STOPS)
    wanted, turns = tokens_of(rollout.generate(*task)), tokens_of(Game().play(rollout.interact).flat()[1])
    failed, passes = cramp(engine.module, lambda tokens: tokens <= 90 and len(passes) not in (9, 14)), []
    engine.module.transformer.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    assert tokens_of(rollout.generate(*task)) == wanted and len(failed) >= 2
    assert rollout.lowered["rows"] < 9
    passes.clear()
    rollout.lowered.clear()
    assert tokens_of(Game().play(rollout.interact).flat()[1]) == turns and rollout.lowered
    cramp(engine.module, lambda tokens: tokens < 30)
    with pytest.raises(OutOfMemory):
        rollout.generate(*task)


def test_the_plain_route_makes_room_for_the_tokens_that_come_and_not_for_the_limit(tiny, monkeypatch):
    rollout, waves = warm(engine := engine_of(ActorNetwork, tiny.causal("bloom"))), []
    task = [[5, 6 + row] for row in range(8)], range(8), Sampling(4096, frozenset(range(2, 400, 40)))
    wanted, choose = tokens_of(rollout.generate(*task)), plain.PlainDecoder._choose_batch
    monkeypatch.setattr(plain.PlainDecoder, "_choose_batch", lambda self: waves.append(choose(self)) or waves[-1])
    monkeypatch.setattr(plain, "LEAST_GROWTH", 8)
    monkeypatch.setattr(native, "CPU_CACHE_BYTES", 80 * plain.bytes_per_token(engine.module, torch.float32))
    assert tokens_of(rollout.generate(*task)) == wanted and len(waves[0]) == 8 and len(waves) > 1


def recover_under_each_strategy(folder):
    """Only the second rank is short of memory, at each place where its strategy can recover."""
    world = World.join()
    for name in sorted(registry.STRATEGIES.keys() - {"naive", "colossalai_zero2_cpu"}):
        precision, close = ("bf16", 2e-2) if name == "colossalai_gemini" else ("fp32", 1e-4)
        strategy = create_strategy(name, world, precision=precision)
        roomy, cramped = (strategy.prepare(spec_of(ActorNetwork, Source.open(folder, "")), ADAM) for _ in range(2))

        def fits(tokens):
            return tokens <= 40 or world.is_main

        def loss(output, batch):
            if not fits(sum(batch.lengths)):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return LOSS(output, batch)

        if not cramped.sharded:
            cramp(cramped.module, fits, "forward" if cramped.reduces_every_pass else "backward")
        got, wanted = two_steps(cramped, loss if cramped.sharded else LOSS), two_steps(roomy)
        assert_close(got, wanted, atol=close / 5, rtol=close, msg=lambda text, name=name: f"{name}: {text}")
        assert cramped.compute.micro_batch_tokens < 40, name


def test_when_one_rank_runs_out_all_make_the_step_again(tiny):
    on_ranks(2, recover_under_each_strategy, tiny.causal("llama"))


def fail_in_the_second_step(folder, run, strategy, failing_ranks):
    process_group.QUIET_SECONDS = 60 if len(failing_ranks) == 2 else 0.1

    class Cramp(coati.Callback):
        def on_step(self, step, metrics):
            if self.trainer.world.rank in failing_ranks:
                cramp(self.trainer.engine.module, lambda tokens: tokens < 5)

    config = coati.SFTConfig(max_steps=3, batch_size=2, save_path=run, precision="fp32")
    with pytest.raises(coati.TrainingError, match=r"Out of memory while updating.* Try, in order: .*offload"):
        SFTTrainer(create_strategy(strategy), Actor(folder), config, [Cramp()]).fit(ANSWERS)


@pytest.mark.parametrize(("strategy", "failing_ranks"), [("ddp", [1]), ("fsdp", [0, 1])])
def test_ranks_that_cannot_recover_save_and_say_what_to_set(tiny, tmp_path, strategy, failing_ranks):
    on_ranks(2, fail_in_the_second_step, tiny.causal("llama"), tmp_path, strategy, failing_ranks)
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    assert json.loads((checkpoint / "state.json").read_text())["trainer"]["step"] == 1
