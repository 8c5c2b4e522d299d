import pytest
import torch
from torch.testing import assert_close

from coati.batch import Row
from coati.models import ActorNetwork, Tuning
from coati.rollout import NativeRollout, Sampling, native, plain, weights
from coati.rollout.cache import KVCache
from coati.rollout.scheduler import Scheduler
from coati.strategies.spec import OptimizerConfig
from tests.support import families
from tests.support.models import CAUSAL, plain_lm, plain_log_probs, random_tokens
from tests.support.runs import engine_of

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([1, 50, 7, 7, 3, 19, 2, 11, 4])]
SEEDS = list(range(len(PROMPTS)))
MANY_STOPS = frozenset(range(2, 400, 9))  # so that rows end at different times


def tokens_of(replies):
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize("family", CAUSAL)
def test_greedy_decoding_equals_generate_on_each_prompt_alone(tiny, family):
    engine = engine_of(
        ActorNetwork, tiny.causal(family), Tuning(grad_checkpoint=True), optimizer=OptimizerConfig(1, 1), budget=90
    )
    replies = NativeRollout(engine).generate(PROMPTS, SEEDS, Sampling(12, MANY_STOPS, temperature=0))
    model = plain_lm(tiny.causal(family))
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 12, "eos_token_id": list(MANY_STOPS)}
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        if family == "roberta":  # left to itself, `generate` counts from 0, where RoBERTa's own forward counts from 2
            options["position_ids"] = torch.arange(len(prompt))[None] + 2
        assert reply.tokens == model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    assert [reply.ended for reply in replies] == [reply.tokens[-1] in MANY_STOPS for reply in replies]
    assert engine.module.training


@pytest.mark.parametrize("family", CAUSAL)
def test_the_sampler_reports_the_models_own_log_probs(tiny, family):
    sampling = Sampling(10, MANY_STOPS, temperature=0.7, top_k=50, top_p=0.9)
    replies = NativeRollout(engine_of(ActorNetwork, tiny.causal(family))).generate(PROMPTS, SEEDS, sampling)
    model = plain_lm(tiny.causal(family))
    assert len({len(reply.tokens) for reply in replies}) > 1
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        wanted = plain_log_probs(model, Row.reply(prompt, reply.tokens), 0.7)
        assert_close(torch.tensor(reply.log_probs), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_reply_depends_on_its_prompt_and_seed_only(tiny, family, monkeypatch):
    rollout, sampling = NativeRollout(engine_of(ActorNetwork, tiny.causal(family))), Sampling(20, MANY_STOPS)
    together = tokens_of(rollout.generate(PROMPTS, SEEDS, sampling))
    assert together != tokens_of(rollout.generate(PROMPTS, SEEDS[::-1], sampling))
    assert together == tokens_of(rollout.generate(PROMPTS[::-1], SEEDS[::-1], sampling))[::-1]
    monkeypatch.setattr(native, "CPU_CACHE_BYTES", 1)  # a row at a time
    assert together == tokens_of(rollout.generate(PROMPTS, SEEDS, sampling))


def passes_of(engine):
    """The shapes of the tokens of all forward passes from now on."""
    shapes = []
    embeddings = engine.module.transformer.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def warm(engine):
    """A rollout that has made its trial passes."""
    rollout = NativeRollout(engine)
    rollout.generate([], [], Sampling(1, frozenset()))
    return rollout


def assert_exact(model, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = plain_log_probs(model, Row.reply(prompt, reply.tokens), temperature=1)
        assert_close(torch.tensor(reply.log_probs), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_finished_rows_leave_the_batch(tiny, family):
    engine, rows = engine_of(ActorNetwork, tiny.causal(family)), []
    rollout = warm(engine)
    engine.module.model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][..., 0].numel()))
    replies = rollout.generate(PROMPTS * 4, range(36), Sampling(60, MANY_STOPS))
    assert sum(rows) <= 8 / 7 * sum(map(len, tokens_of(replies))) < 36 * len(rows) / 2


def test_a_finished_rows_place_goes_to_a_waiting_prompt(tiny, monkeypatch):
    engine, prompts = engine_of(ActorNetwork, tiny.causal("llama")), [p for p in PROMPTS for _ in range(6)]
    rollout, task = warm(engine), (prompts, range(54), Sampling(60, MANY_STOPS))
    wanted, passes = tokens_of(rollout.generate(*task)), passes_of(engine)
    monkeypatch.setattr(NativeRollout, "_most_rows", lambda *_: 4)
    assert tokens_of(rollout.generate(*task)) == wanted
    steps = [rows for rows, length in passes if length == 1]
    assert max(steps) == 4 and sum(steps) > 3 * len(steps)
    in_waves = sum(max(map(len, wanted[start : start + 4])) for start in range(0, 54, 4))
    assert len(passes) < 0.7 * in_waves


@pytest.mark.parametrize("blocks", [6, 11])
def test_rows_that_outgrow_the_cache_wait_and_get_the_same_replies(tiny, monkeypatch, blocks):
    rollout, sizes, resize = warm(engine_of(ActorNetwork, tiny.causal("llama"))), [], KVCache.resize
    task = [PROMPTS[1]] * 3 + PROMPTS[:3], range(6), Sampling(100, frozenset([7]))
    wanted = tokens_of(rollout.generate(*task))
    monkeypatch.setattr(KVCache, "resize", lambda self, size: sizes.append(size) or resize(self, size))
    monkeypatch.setattr(native, "CPU_CACHE_BYTES", blocks * rollout.cache.place_bytes)
    assert tokens_of(rollout.generate(*task)) == wanted and max(sizes) == blocks


@pytest.mark.parametrize(("prompt_length", "most_rows"), [(300, 64), (20, 24)])
def test_the_caches_peak_is_within_twice_the_tokens_held(tiny, monkeypatch, prompt_length, most_rows):
    """Replies of about 100 tokens under a cap of 2,000. A group's prompt counts once."""
    folder = tiny.causal("llama", max_position_embeddings=2400, num_hidden_layers=1, initializer_range=0.01)
    rollout, held, taken, pause = NativeRollout(engine_of(ActorNetwork, folder)), [], [], Scheduler.pause_finished
    token_bytes = 2 * 2 * 8 * 4  # a key and a value, for two heads of eight fp32 numbers

    def count(scheduler):
        prompts = {tuple(row.request.prompt) for row in scheduler.running}
        held.append(sum(map(len, prompts)) + sum(len(row.new_tokens) for row in scheduler.running))
        taken.append(sum(pool.untyped_storage().nbytes() for pool in rollout.cache.pools))
        return pause(scheduler)

    monkeypatch.setattr(Scheduler, "pause_finished", count)
    monkeypatch.setattr(NativeRollout, "_most_rows", lambda *_: most_rows)
    prompts = [random_tokens(prompt_length, row // 8) for row in range(64)]
    stops = frozenset(range(5, 5 + round(rollout.engine.module.vocabulary / 100)))
    lengths = [len(reply.tokens) for reply in rollout.generate(prompts, range(64), Sampling(2000, stops))]
    assert 70 < sum(lengths) / 64 < 140 and max(lengths) > 250
    assert max(held) * token_bytes <= max(taken) <= 2 * max(held) * token_bytes
    assert rollout.cache.size == 1, "the update gets the memory back"


@pytest.mark.parametrize("family", families.FAMILIES)
def test_todays_families_decode_with_the_log_probs_of_transformers(family, tmp_path, messages):
    """Windows are shorter than the rows, and the prompts take several passes."""
    folder = families.build(family, tmp_path, initializer_range=0.2)
    rollout, prompts = NativeRollout(engine_of(ActorNetwork, folder, budget=100)), [*PROMPTS[:6], PROMPTS[1]]
    model = families.plain(family, folder)
    replies = rollout.generate(prompts, range(7), Sampling(20, MANY_STOPS))
    assert_exact(model, prompts, replies)
    assert rollout.engine.module.pads == families.is_padded(family), messages.text


def test_layers_that_share_their_keys_share_their_cache(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    folder = families.build("gemma4_text", tmp_path, num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    rollout = NativeRollout(engine_of(ActorNetwork, folder))
    replies = rollout.generate(PROMPTS[:3], range(3), Sampling(20, frozenset()))
    assert_exact(families.plain("gemma4_text", folder), PROMPTS[:3], replies)
    assert len(rollout.cache.pools) == 4, "keys and values for two layers"


def test_the_plain_route_reads_prompts_in_parts_and_decodes_them_together(tiny):
    engine, prompts = engine_of(ActorNetwork, tiny.causal("bloom"), budget=60), [random_tokens(30, n) for n in range(8)]
    rollout, passes = warm(engine), passes_of(engine)
    rollout.generate(prompts * 2, range(16), Sampling(3, frozenset()))
    assert passes == [(2, 30)] * 4 + [(16, 1)] * 2


def test_a_cache_that_fails_its_trial_is_left_to_generate(tiny, monkeypatch):
    engine, task = engine_of(ActorNetwork, tiny.causal("bloom")), (PROMPTS, SEEDS, Sampling(20, MANY_STOPS))
    wanted, joined = tokens_of(NativeRollout(engine).generate(*task)), plain._joined
    monkeypatch.setattr(plain, "_joined", lambda caches: joined(caches[::-1]))
    rollout = NativeRollout(engine)
    assert tokens_of(rollout.generate(*task)) == wanted and rollout.needs_generate


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom"])
@pytest.mark.parametrize("is_large, is_trained", [(False, True), (True, True), (True, False)])
def test_the_matmul_for_few_rows_gives_the_same_numbers(tiny, family, is_large, is_trained, monkeypatch):
    engine, calls = engine_of(ActorNetwork, tiny.causal(family)), []
    engine.module.requires_grad_(is_trained)
    model = plain_lm(tiny.causal(family))
    for each in (engine.module, model):
        for name, bias in each.named_parameters():
            if name.endswith("bias"):
                bias.data = torch.linspace(-0.3, 0.3, len(bias))
    monkeypatch.setattr(weights, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(weights, "ONEDNN_WEIGHTS", 1 if is_large else 2**30)
    name = "_weight_first" if not is_trained else "_onednn" if is_large else "linear"
    route = getattr(weights, name)
    monkeypatch.setattr(weights, name, lambda *given, **named: calls.append(1) or route(*given, **named))
    assert_exact(model, PROMPTS, NativeRollout(engine).generate(PROMPTS, SEEDS, Sampling(12, MANY_STOPS)))
    assert bool(calls) == torch.backends.mkldnn.is_available()
    assert not any("forward" in vars(layer) for layer in engine.module.modules())
