"""Any LoRA adapter means in coati what it means in peft: merged, trained further, or new from the user's config."""

import copy
import json
import shutil

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import coati
from coati.batch import Row, TokenBatch
from coati.embedded.tokenizer import built_in_tokenizer
from coati.errors import UserError
from coati.models import ActorNetwork, CriticNetwork, Source, Tuning, export
from coati.models.lora import merged_weights
from coati.runs.disk import rebase_adapters
from tests.support import families
from tests.support.models import CPU, plain_classifier, plain_lm, plain_log_probs, random_tokens
from tests.support.runs import ANSWERS, PAIRS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # peft's, about tied layers

ROW = Row.reply([5, 6], random_tokens(9))
KINDS = {
    "plain": {"lora_dropout": 0.5},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "layers_to_transform": [1]},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "biases": {"bias": "all"},
    "norms": {"modules_to_save": ["norm"]},
    "whole head": {"modules_to_save": ["lm_head"]},
    "tied copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "embeddings": {"target_modules": ["q_proj", "embed_tokens"]},
    "tokens": {"trainable_token_indices": [5, 6]},
}


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **settings})


def nudge(model):
    """In place of training. Returns the weights that have moved."""
    torch.manual_seed(1)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.data += 0.1 * torch.randn_like(weight)
    return trained


def trained_adapter(base, config, folder):
    adapted = peft.get_peft_model(base, config).eval()
    nudge(adapted)
    adapted.save_pretrained(folder)
    return adapted


def log_probs(model):
    return model(TokenBatch([ROW], CPU)) if isinstance(model, ActorNetwork) else plain_log_probs(model, ROW)


def assert_same(*models):
    for model in models[1:]:
        assert_close(log_probs(model), log_probs(models[0]), atol=1e-4, rtol=0)


def assert_exports(build, folder, load=plain_lm):
    """The trained network, its merged export, and its adapter in peft and in coati are one model."""
    live = build()
    start, trained = log_probs(live), nudge(live)
    assert (log_probs(live) - start).abs().max() > 0.01
    export(build(), trained, folder)
    named = json.loads((folder / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    base, merged = load(named), load(folder)
    if base.get_input_embeddings().num_embeddings != (size := merged.get_input_embeddings().num_embeddings):
        base.resize_token_embeddings(size)
    in_peft = peft.PeftModel.from_pretrained(base, folder / "adapter").eval()
    assert_same(live, merged, in_peft, Source.open(folder / "adapter", "--pretrain").load())
    assert_close(merged_weights(live.transformer), dict(merged.state_dict()))
    return live


@pytest.fixture(scope="module")
def tied(tiny):
    return tiny.causal("qwen2", tie_word_embeddings=True)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_merged_or_continued_from_its_folder_and_from_memory(tied, tmp_path, kind):
    adapted = trained_adapter(plain_lm(tied), lora(**KINDS[kind]), tmp_path / "adapter")
    stored, loaded = (Source.of(given, None, "model") for given in (tmp_path / "adapter", adapted))
    assert stored.inputs() == [tmp_path / "adapter", tied]
    for index, (source, tuning) in enumerate([(stored, Tuning(continue_adapter=True)), (loaded, Tuning())]):
        assert tuning.adapts(source) and not tuning.base_is_reference(source)
        assert_same(adapted, source.load(), ActorNetwork(source), ActorNetwork(source, tuning))
        live = assert_exports(lambda: ActorNetwork(source, tuning), tmp_path / str(index))  # noqa: B023
        assert live.model.get_nb_trainable_parameters() == adapted.get_nb_trainable_parameters()
        critic = CriticNetwork(source, tuning)
        assert_close(critic.transformer.norm.weight, source.load().model.norm.weight)


@pytest.mark.parametrize("kind", KINDS)
def test_the_users_config_is_trained_as_given_and_the_reference_stays_the_start(tied, tmp_path, kind):
    config, source = lora(**KINDS[kind]), Source.open(tied, "--pretrain")
    untouched, tuning = copy.deepcopy(config), Tuning(lora=config)
    assert_same(plain_lm(tied), ActorNetwork(source, tuning).train())
    live = assert_exports(lambda: ActorNetwork(source, tuning).train(), tmp_path)
    assert tuning.base_is_reference(source) == (kind in ("plain", "patterns", "head", "embeddings"))
    if tuning.base_is_reference(source):
        with live.as_reference():
            assert_same(plain_lm(tied), live)
    saved = peft.PeftConfig.from_pretrained(tmp_path / "adapter")
    assert config == untouched and all(getattr(saved, name) == getattr(config, name) for name in KINDS[kind])
    with torch.device("meta"):
        empty = tuning.apply(source.empty_model(), source, "Actor", "CAUSAL_LM", [])
    assert empty.get_nb_trainable_parameters() == live.model.get_nb_trainable_parameters()


@pytest.mark.parametrize(("kind", "size"), [("plain", -3), ("tied copies", 3), ("head", 3)])
def test_an_adapter_brings_another_vocabulary(tmp_path, size, kind):
    base = plain_lm(families.build("qwen2", tmp_path / "base", tie_word_embeddings=True)).float()
    base.resize_token_embeddings(base.config.vocab_size + size)
    adapted = trained_adapter(base, lora(**KINDS[kind]), tmp_path / "adapter")
    source, tuning = Source.open(tmp_path / "adapter", "--pretrain"), Tuning(continue_adapter=True)
    assert_same(adapted, source.load(), ActorNetwork(source, tuning))
    assert_exports(lambda: ActorNetwork(source, tuning), tmp_path / "run", lambda path: families.plain("qwen2", path))


@pytest.mark.parametrize("name", ["llama", "gemma3_mm", "gemma4_text"])
def test_added_tokens_get_embeddings_that_lora_trains(tmp_path, name):
    tokenizer, folder = built_in_tokenizer(), families.build(name, tmp_path / "model")
    tokenizer.add_tokens([f"<new{index}>" for index in range(10)])
    source, before = Source.of(folder, tokenizer, "model"), families.plain(name, folder).get_input_embeddings().weight
    grown = source.load().get_input_embeddings().weight
    assert_close(grown, torch.cat([before, before.mean(0).expand(2, -1)]))
    assert not Tuning(2).base_is_reference(source)
    assert_exports(lambda: ActorNetwork(source, Tuning(2)), tmp_path / "run", lambda path: families.plain(name, path))
    exported = families.plain(name, tmp_path / "run")
    assert exported(torch.tensor([[len(tokenizer) - 1]])).logits.shape[-1] == len(tokenizer)
    assert not exported.get_input_embeddings().weight[-1].equal(grown[-1])
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == (name != "llama")
    assert_close(source.bare().load().get_input_embeddings().weight, before)


def test_a_reward_model_pads_with_an_added_token_and_its_adapter_is_continued(tiny, tmp_path):
    tokenizer, folder = built_in_tokenizer(), shutil.copytree(tiny.causal("llama"), tmp_path / "start")
    tokenizer.add_special_tokens({"pad_token": "<added>"})
    tokenizer.save_pretrained(folder)
    settings = {"dataset": PAIRS, "eval_dataset": PAIRS, "precision": "fp32", "max_steps": 1}
    first = coati.train_reward_model(
        coati.RewardConfig(pretrain=folder, lora_rank=2, lr=0.01, save_path=tmp_path / "a", **settings)
    )
    assert plain_classifier(first.path).config.pad_token_id == len(tokenizer) - 1
    again = {"pretrain": first.path / "adapter", "continue_adapter": True, "lr": 0, "save_path": tmp_path / "b"}
    second = coati.train_reward_model(coati.RewardConfig(**again, **settings))
    assert second.metrics[0]["loss"] == pytest.approx(first.metrics[-1]["eval/loss"], abs=1e-5)
    assert_close(plain_classifier(second.path).state_dict(), plain_classifier(first.path).state_dict())


@pytest.mark.parametrize("trained_on", ["wrapper", "text model"])
def test_an_adapter_fits_a_wrapper_whichever_class_it_was_trained_on(tmp_path, trained_on):
    folder, load = families.build("qwen3_5_mm", tmp_path / "model"), lambda path: families.plain("qwen3_5_mm", path)
    base = load(folder) if trained_on == "wrapper" else AutoModelForCausalLM.from_pretrained(folder).float()
    adapted = trained_adapter(base, lora(target_modules="all-linear"), tmp_path / "adapter")
    source, tuning = Source.open(tmp_path / "adapter", "--pretrain"), Tuning(continue_adapter=True)
    assert_close(log_probs(source.load()), log_probs(adapted), atol=1e-4, rtol=0)
    live = assert_exports(lambda: ActorNetwork(source, tuning), tmp_path / "run", load)
    assert not any("visual" in name for name, _ in live.named_parameters())
    if trained_on == "wrapper":
        assert_close(
            load(tmp_path / "run").model.visual.state_dict(), adapted.merge_and_unload().model.visual.state_dict()
        )


@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "gpt_oss", "gemma3_mm", "gemma4_mm"])
def test_lora_leaves_routers_and_towers_alone(tmp_path, name):
    source = Source.open(families.build(name, tmp_path / "model"), "--pretrain")
    assert_exports(lambda: ActorNetwork(source, Tuning(2)), tmp_path / "run", lambda path: families.plain(name, path))
    before, after = (families.plain(name, tmp_path / folder).state_dict() for folder in ("model", "run"))
    moved = [key for key in before if not before[key].equal(after[key])]
    assert not [
        key for key in moved if "vision" in key or "router" in key or "gate.weight" in key.replace("input_gate", "")
    ]
    assert any(".experts." in key for key in moved) == (name in ("qwen3_next", "deepseek_v3"))


def test_the_flags_choose_layers_and_continue_an_adapter(tied, tmp_path):
    settings = {"dataset": ANSWERS, "precision": "fp32", "max_steps": 2, "lr": 0.01}
    first = coati.SFTConfig(pretrain=tied, lora_rank=2, lora_targets=["v_proj"], save_path=tmp_path / "a", **settings)
    adapter = coati.train_sft(first).path / "adapter"
    coati.train_sft(coati.SFTConfig(pretrain=adapter, continue_adapter=True, save_path=tmp_path / "b", **settings))
    start, once, twice = (plain_lm(folder).state_dict() for folder in (tied, tmp_path / "a", tmp_path / "b"))
    moved = [name for name in start if not start[name].equal(twice[name])]
    assert moved == [f"model.layers.{index}.self_attn.v_proj.weight" for index in (0, 1)]
    assert not once[moved[0]].equal(twice[moved[0]])
    assert torch.linalg.matrix_rank(twice[moved[0]] - start[moved[0]], atol=1e-5) == 2
    assert not (tmp_path / "b/base").exists()


def test_what_cannot_be_done_is_refused_with_its_cause(tiny, tied, tmp_path):
    def opened(config, base=tied, **changes):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        trained_adapter(plain_lm(base), config, folder)
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return Source.open(folder, "--pretrain")

    whole, narrow, shallow = Source.open(tied, "--pretrain"), {"hidden_size": 16}, {"num_hidden_layers": 1}
    for attempt, cause in [
        (lambda: opened(lora(), base_model_name_or_path=str(tiny.causal("qwen2", **narrow))).load(), "size mismatch"),
        (
            lambda: opened(lora(), base_model_name_or_path=str(tiny.causal("qwen2", **shallow))).load(),
            r"lacks.*layers\.1",
        ),
        (lambda: opened(lora(), base_model_name_or_path="/gone/model"), "its base, /gone/model.*no such folder"),
        (lambda: opened(lora(), base_model_name_or_path=None), "names no base"),
        (lambda: opened(lora(), alora_invocation_tokens=[5]), "aLoRA"),
        (lambda: opened(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "learned prompt"),
        (lambda: ActorNetwork(opened(lora()), Tuning(8, continue_adapter=True)), "lora_rank is 8, but .* has 2"),
        (lambda: ActorNetwork(whole, Tuning(continue_adapter=True)), "is a whole model"),
        (lambda: ActorNetwork(whole, Tuning(2, lora_targets=("q_proj", "vproj"))), "no layer vproj.*v_proj"),
        (lambda: ActorNetwork(whole, Tuning(lora=lora(target_modules=["o_proj"], lora_bias=True))), "have no bias"),
        (lambda: Tuning(lora=lora(init_lora_weights=False)), "get_peft_model yourself"),
        (lambda: Tuning(lora={"r": 2}), "not dict"),
        (lambda: coati.SFTConfig(lora_targets="q_proj"), "needs lora_rank"),
    ]:
        with pytest.raises(UserError, match=cause):
            attempt()


def test_an_adapter_that_transformers_has_loaded_itself_is_trained_further(tied, tmp_path):
    adapted = trained_adapter(plain_lm(tied), lora(), tmp_path)
    source = Source.of(AutoModelForCausalLM.from_pretrained(tmp_path), built_in_tokenizer(), "model")
    assert Tuning().continues(source)
    assert_same(adapted, ActorNetwork(source, Tuning()))


def test_the_adapter_of_a_moved_run_finds_its_own_base(tiny, tmp_path):
    for family in ("llama", "qwen2"):  # the second run takes the first one's place
        source = Source.of(plain_lm(tiny.causal(family)), None, "model")
        export(ActorNetwork(source, Tuning(2)), nudge(ActorNetwork(source, Tuning(2))), tmp_path / "run")
        if family == "llama":
            fingerprint = Source.open(tmp_path / "run/adapter", "--pretrain").fingerprint()
            moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert_same(plain_lm(moved), Source.open(moved / "adapter", "--pretrain").load())
    rebase_adapters(moved, tmp_path / "run", moved)
    assert_same(plain_lm(moved), peft.AutoPeftModelForCausalLM.from_pretrained(moved / "adapter"))
    assert Source.open(moved / "adapter", "--pretrain").fingerprint() == fingerprint
