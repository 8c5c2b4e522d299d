"""Trainers that are built by hand."""

import copy
import json
import runpy
from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoTokenizer

import coati
from coati.cli.parser import parse
from coati.models import Actor, Critic, RewardModel
from coati.strategies import create_strategy
from coati.trainer import DPOTrainer, GRPOTrainer, PPOTrainer, RewardModelTrainer, SFTTrainer
from tests.support.forks import on_ranks, run_commands
from tests.support.models import plain_classifier, plain_lm
from tests.support.runs import ANSWERS, PAIRS, PROMPTS, ROOT, count_vowels, outcome

RL = {"num_episodes": 2, "max_new_tokens": 4, "experience_batch_size": 8, "train_batch_size": 8, "lr": 1e-3}
SUPERVISED = {"max_steps": 3, "batch_size": 4, "lr": 1e-3}


@pytest.fixture
def strategy():
    return create_strategy("naive", precision="fp32")


@pytest.fixture
def start(tiny):
    return tiny.causal("llama")


def build_and_fit(command):
    name, config = parse(command)
    strategy, start = create_strategy(config.strategy, precision="fp32"), config.pretrain
    bare = replace(config, strategy=None, precision="auto", pretrain=None, eval_dataset=None)
    if name in ("ppo", "grpo"):
        parts = {"critic": Critic(config.rm_path)} if name == "ppo" else {}
        bare, kind = replace(bare, rm_path=None, prompt_dataset=None), PPOTrainer if name == "ppo" else GRPOTrainer
        trainer = kind(strategy, Actor(start), **parts, reward=RewardModel(config.rm_path), config=bare)
        return trainer.fit(config.prompt_dataset, eval_dataset=config.eval_dataset)
    kind = {"sft": SFTTrainer, "reward": RewardModelTrainer, "dpo": DPOTrainer}[name]
    model = RewardModel(start) if name == "reward" else Actor(plain_lm(start), AutoTokenizer.from_pretrained(start))
    return kind(strategy, model, config=replace(bare, dataset=None)).fit(config.dataset, config.eval_dataset)


def both_ways(commands, folder):
    for number, command in enumerate(commands):
        run_commands([[*command, "--save_path", str(folder / f"command {number}")]])
        build_and_fit([*command, "--save_path", str(folder / f"by hand {number}")])


@pytest.mark.parametrize("name", ["colossalai_zero2", "fsdp"])
def test_on_two_ranks_each_trainer_built_by_hand_gives_its_commands_weights(cases, tmp_path, name):
    commands = [cases.command(case, name, 2) for case in ("sft", "reward", "dpo", "ppo", "grpo")]
    on_ranks(2, both_ways, commands, tmp_path)
    for number in range(len(commands)):
        assert outcome(tmp_path / f"by hand {number}") == outcome(tmp_path / f"command {number}")


def test_a_loaded_model_with_the_users_lora_config_and_a_list_of_rewards(tiny, start, strategy, tmp_path):
    model, scorer = plain_lm(start), tiny.classifier("llama")
    before = copy.deepcopy(model.state_dict())
    actor = Actor(model, AutoTokenizer.from_pretrained(start), lora=peft.LoraConfig(r=8, target_modules=["q_proj"]))
    config = coati.PPOConfig(**RL, reward_weights=[2, 1], save_path=tmp_path)
    result = PPOTrainer(strategy, actor, Critic(scorer), reward=[count_vowels, RewardModel(scorer)], config=config).fit(
        PROMPTS
    )
    line = result.metrics[0]
    assert line["reward"] == pytest.approx(2 * line["reward/count_vowels"] + line[f"reward/{scorer.name}"])
    changed = {name for name, weight in plain_lm(tmp_path).state_dict().items() if not weight.equal(before[name])}
    assert changed == {name for name in before if "q_proj" in name}
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").peft_config["default"].r == 8


def test_a_configs_pretrain_and_rm_path_take_loaded_models(tiny, start, tmp_path):
    def train(name, policy, scorer):
        config = coati.PPOConfig(
            pretrain=policy, rm_path=scorer, prompt_dataset=PROMPTS, save_path=tmp_path / name, **RL
        )
        return outcome(coati.train_ppo(config).path)["model.safetensors"]

    scorer = tiny.classifier("llama")
    assert train("loaded", plain_lm(start), plain_classifier(scorer)) == train("named", start, scorer)


class Doubled(SFTTrainer):
    def token_losses(self, log_probs, batch):
        return -2 * log_probs


class Fail(coati.Callback):
    def on_step(self, step, metrics):
        assert step != 2


def test_a_subclassed_loss_trains_and_resumes(start, strategy, tmp_path):
    def trainer(kind, name, callbacks=()):
        config = coati.SFTConfig(**SUPERVISED, resume=True, save_path=tmp_path / name)
        return kind(strategy, Actor(start), config=config, callbacks=callbacks)

    plain, doubled = (trainer(kind, kind.__name__).fit(ANSWERS).metrics[0] for kind in (SFTTrainer, Doubled))
    assert [doubled["loss"], doubled["grad_norm"]] == pytest.approx([2 * plain["loss"], 2 * plain["grad_norm"]])
    with pytest.raises(AssertionError):
        trainer(Doubled, "broken", [Fail()]).fit(ANSWERS)
    assert outcome(trainer(Doubled, "broken").fit(ANSWERS).path) == outcome(tmp_path / "Doubled")


@pytest.mark.parametrize(
    ("base", "model", "config"),
    [(RewardModelTrainer, RewardModel, coati.RewardConfig), (DPOTrainer, Actor, coati.DPOConfig)],
)
def test_the_pair_trainers_take_the_mean_of_a_subclasss_losses(start, strategy, tmp_path, base, model, config):
    class Constant(base):
        def pair_losses(self, chosen, rejected, batch):
            return 0 * (chosen - rejected) + 7 * (batch.chosen_lengths > 0)

    settings = config(**SUPERVISED, micro_batch_tokens=60, save_path=tmp_path)
    metrics = Constant(strategy, model(start), config=settings).fit(PAIRS).metrics
    assert [(line["loss"], line["grad_norm"]) for line in metrics] == [(pytest.approx(7), 0)] * 3


def test_a_subclass_shapes_scores_as_a_reward_function_would(start, strategy, tmp_path):
    class Halved(PPOTrainer):
        def set_scores(self, trajectories):
            super().set_scores(trajectories)
            for trajectory in trajectories:
                trajectory.score /= 2

    def half(prompts, completions, **columns):
        return [reward / 2 for reward in count_vowels(prompts, completions, **columns)]

    def weights(name, kind, reward):
        config = coati.PPOConfig(**RL, save_path=tmp_path / name)
        return outcome(kind(strategy, Actor(start), reward=reward, config=config).fit(PROMPTS).path)[
            "model.safetensors"
        ]

    assert (
        weights("a", Halved, count_vowels) == weights("b", PPOTrainer, half) != weights("c", PPOTrainer, count_vowels)
    )


def test_the_example_algorithm_learns_its_reward(start, strategy, tmp_path):
    kind = runpy.run_path(str(ROOT / "examples/raft.py"))["RAFTTrainer"]
    sizes = {"num_episodes": 12, "experience_batch_size": 16, "train_batch_size": 16, "lr": 1e-2}
    config = coati.GRPOConfig(**RL | sizes, kl_coef=0, reference=False, save_path=tmp_path)
    first, *_, last = kind(strategy, Actor(start), reward=count_vowels, config=config).fit(PROMPTS[:2]).metrics
    assert last["reward"] > 1.3 * first["reward"] and not [key for key in last if "kl" in key]


def test_no_reference_is_held_when_none_is_asked_for(start, strategy, tmp_path, monkeypatch):
    def train(name, **settings):
        config = coati.PPOConfig(**RL, kl_coef=0, save_path=tmp_path / name, **settings)
        return outcome(PPOTrainer(strategy, Actor(start), reward=count_vowels, config=config).fit(PROMPTS).path)

    wanted = train("with")
    monkeypatch.setattr(coati.strategies.base, "frozen_engine", pytest.fail)
    assert train("without", reference=False)["model.safetensors"] == wanted["model.safetensors"]


def test_callbacks_reach_the_trainer_and_its_live_model(start, strategy, tmp_path):
    class Watcher(coati.Callback):
        def on_step(self, step, metrics):
            self.seen = self.trainer.step, self.trainer.model.transformer.lm_head.weight.detach().clone()

    config = coati.SFTConfig(**SUPERVISED, save_path=tmp_path)
    SFTTrainer(strategy, Actor(start), config=config, callbacks=[watcher := Watcher()]).fit(ANSWERS)
    assert watcher.seen[0] == 3 and watcher.seen[1].equal(plain_lm(tmp_path).lm_head.weight)


def test_the_config_settles_what_the_strategy_leaves_open(start, tmp_path):
    config = coati.SFTConfig(**SUPERVISED, precision="fp16", pretrain=start, save_path=tmp_path)
    SFTTrainer(create_strategy(micro_batch_tokens=99), Actor(start), config=config).fit(ANSWERS)
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (settings["precision"], settings["micro_batch_tokens"]) == ("fp16", 99)


class Reduced(SFTTrainer):
    def token_losses(self, log_probs, batch):
        return -log_probs.mean()


LORA = peft.LoraConfig(r=2, target_modules=["q_proj"])
MISTAKES = {
    "strategy must be a Strategy, not str": lambda s, m: SFTTrainer("ddp", Actor(m)),
    "model must be an Actor, not LlamaForCausalLM. Wrap it": lambda s, m: SFTTrainer(s, plain_lm(m)),
    "critic must be a coati.models.Critic, not Actor": lambda s, m: PPOTrainer(s, Actor(m), Actor(m), count_vowels),
    "config must be a .*DPOConfig, not SFTConfig": lambda s, m: DPOTrainer(s, Actor(m), config=coati.SFTConfig()),
    "config must be .*SFTConfig, not dict": lambda s, m: coati.train_sft({"lr": 1}),
    "reward must be a RewardModel, a function": lambda s, m: GRPOTrainer(s, Actor(m), reward=3),
    "GRPO needs a reward": lambda s, m: GRPOTrainer(s, Actor(m)),
    "callbacks must be a list": lambda s, m: SFTTrainer(s, Actor(m), callbacks=coati.Callback()),
    "lora must be a peft.LoraConfig, not int": lambda s, m: Actor(m, lora=8),
    "takes no precison": lambda s, m: create_strategy(precison="bf16"),
    "^precision is 'half'": lambda s, m: create_strategy(precision="half"),
    "^strategy 'fsdpp' is unknown": lambda s, m: create_strategy("fsdpp"),
    "^lr is -1, but must be at least 0": lambda s, m: coati.SFTConfig(lr=-1),
    "^save_path is 3, but must be a path": lambda s, m: coati.SFTConfig(save_path=3),
    "^reference False leaves nothing": lambda s, m: coati.PPOConfig(reference=False),
    "config.strategy is fsdp, but": lambda s, m: SFTTrainer(s, Actor(m), coati.SFTConfig(strategy="fsdp")),
    "config.precision is bf16, but": lambda s, m: SFTTrainer(s, Actor(m), coati.SFTConfig(precision="bf16")),
    "config.pretrain is other, but": lambda s, m: SFTTrainer(s, Actor(m), coati.SFTConfig(pretrain="other")),
    "config.lora_rank is 4, but": lambda s, m: SFTTrainer(s, Actor(m, lora=LORA), coati.SFTConfig(lora_rank=4)),
    "config.reward_fn is len, but": lambda s, m: GRPOTrainer(
        s, Actor(m), count_vowels, coati.GRPOConfig(reward_fn=len)
    ),
    "config.dataset is a, but": lambda s, m: SFTTrainer(s, Actor(m), coati.SFTConfig(dataset="a")).fit(ANSWERS),
    r"token_losses must return a tensor of shape \[\d+\]": lambda s, m: Reduced(s, Actor(m)).fit(ANSWERS),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_its_arguments_name(start, strategy, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(coati.UserError, match=message) as raised:
        MISTAKES[message](strategy, start)
    assert " --" not in str(raised.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({"kl_coef": 0, "kl_target": 2, "eval_every": 1}, ["kl_target has no effect", "eval_every has no effect"]),
        ({"ptx_coef": 0.5, "lora_alpha": 4, "top_k": 1}, ["ptx_coef has no", "lora_alpha has no", "top_k 1"]),
        ({"kl_target": 2, "eval_every": 1, "eval_dataset": PROMPTS, "lora_rank": 2, "lora_alpha": 4}, []),
    ],
)
def test_settings_that_do_nothing_are_warned_of(start, strategy, tmp_path, messages, settings, warnings):
    config = coati.GRPOConfig(**RL | {"num_episodes": 1}, **settings, save_path=tmp_path)
    GRPOTrainer(strategy, Actor(start), count_vowels, config).fit(PROMPTS)
    said = [record.getMessage() for record in messages.records if record.levelname == "WARNING"]
    said = [message for message in said if "were cut off" not in message]
    assert len(said) == len(warnings) and all(warning in "".join(said) for warning in warnings)


def test_a_row_with_a_token_that_has_no_embedding_is_refused(start, strategy, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(start, mask_token="<hole>")
    trainer = SFTTrainer(strategy, Actor(start, tokenizer), coati.SFTConfig(save_path=tmp_path))
    with pytest.raises(coati.UserError, match="no embedding for <hole>"):
        trainer.fit([{"text": "My <hole>"}])


def test_a_critic_from_a_language_model_whose_config_has_one_label_starts_at_zero(tiny, strategy, tmp_path):
    """The real GPT-2's config has one."""
    folder = tiny.causal("gpt2", num_labels=1)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def first_line(name, critic):
        config = coati.PPOConfig(**RL, save_path=tmp_path / name)
        return PPOTrainer(strategy, Actor(folder), critic, count_vowels, config).fit(PROMPTS).metrics[0]

    wanted = first_line("default", None)["value_loss"]
    assert first_line("named", Critic(folder))["value_loss"] == wanted
    assert first_line("loaded", Critic(plain_lm(folder), tokenizer))["value_loss"] == wanted
