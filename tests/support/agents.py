"""A tiny model that calls the tools of `tool_file`, tuned in plain torch; and a policy that follows a script."""

import random
from contextlib import ExitStack, contextmanager

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from coati.agents import Player
from coati.config.agents import EnvironmentOptions
from coati.config.lengths import Lengths, Limit
from coati.data import Conversation, EncodedPrompt, Prompt, Turn
from coati.data.splits import PromptData
from coati.distributed.world import World
from coati.rewards import RewardContext
from coati.rollout import Reply, Sampling
from coati.rollout.remote import RoundRollout
from coati.sampling import Sampler, ScoringModels, Task
from tests.support import tool_file
from tests.support.templates import codec_for, trl_template

FILE = tool_file.__file__
ROWS = [{"prompt": [{"role": "user", "content": f"Task {start}."}], "start": start} for start in range(1, 5)]
TOOLS = [tool_file.add, tool_file.negate]
MARKS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def tuned_callers(root):
    """The same weights under two real templates: Qwen 2.5's for tools, and Qwen 3's, which drops earlier thoughts."""
    templates, rng = {name: trl_template(name) for name in ("qwen2_5", "qwen3")}, random.Random(0)
    bare = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    texts = []
    for _ in range(200):
        for name, messages, tools in _dialogues(rng):
            texts.append(bare.apply_chat_template(messages, tools, chat_template=templates[name], tokenize=False))
    tokenizer = _tokenizer_for(texts[:60])
    rows = list(map(torch.tensor, tokenizer(texts)["input_ids"]))
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=300, **sizes, **ids))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, (150 - step) / 60)
        labels = pad_sequence(rows[4 * step : 4 * step + 4], batch_first=True, padding_value=-100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    for name, template in templates.items():
        tokenizer.chat_template = template
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return {name: root / name for name in templates}


def _dialogues(rng):
    def said(role, content):
        return {"role": role, "content": content}

    def calls(*choices):
        turns = []
        for name, keys in rng.choices(choices, k=rng.choice([0, 1, 1, 2])):
            function = {"name": name, "arguments": {key: rng.randrange(10) for key in keys}}
            turns += [said("assistant", "") | {"tool_calls": [{"type": "function", "function": function}]}]
            turns += [said("tool", str(rng.randrange(-9, 19)))]
        return [*turns, said("assistant", str(rng.randrange(10)))]

    task, functions = f"Task {rng.randrange(1, 5)}.", [("add", "ab"), ("negate", "a")]
    yield "qwen2_5", [said("user", task), *calls(*functions)], TOOLS
    yield "qwen2_5", [said("user", f"{task} Go."), *calls(*functions, ("put", "a"))], [*TOOLS, tool_file.Tally().put]
    game = [said("user", f"{task} Play.")]
    for turn in range(1, rng.randrange(2, 5)):
        game += [said("assistant", f"<think>\nhm\n</think>\n\n{rng.randrange(10)}"), said("user", f"Again {turn}.")]
    yield "qwen3", game[:-1], None


def _tokenizer_for(texts):
    """Its tokens span whole phrases, which keeps the tools' schemas short."""
    tokenizer, special = Tokenizer(models.BPE()), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    cuts = pre_tokenizers.Split(Regex(r"<[^<>\s]+>|[\d\n-]"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(MARKS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[2], pad_token=special[0])


class Scripted(RoundRollout):
    """Every sample says these turns in order. A list of texts is tokenized part by part."""

    def __init__(self, codec, turns):
        self.codec, self.turns = codec, iter(turns)

    def complete(self, requests, sampling):
        parts = [turn] if isinstance(turn := next(self.turns), str) else turn
        tokens = [token for part in parts for token in self.codec.tokenizer.encode(part, add_special_tokens=False)]
        reply = Reply(tokens, [-1.0] * len(tokens), [1.0] * len(tokens), tokens[-1] in sampling.stop_tokens)
        return [reply.cut(request.max_new_tokens) for request in requests]


@contextmanager
def scripted(template="", max_seq_len=3000, codec=None, **settings):
    """Yields `play(turns, rows)`, which gives the trajectories. Without a template, the built-in one is used."""
    codec = codec or codec_for(template)
    with ExitStack() as resources:
        player = Player(EnvironmentOptions(**settings), codec, max_seq_len, resources, {})

        def play(turns, rows=({},)):
            asked = Conversation((Turn("user", "Hi."),), "dialogue")
            prompts = [EncodedPrompt(Prompt(asked, asked.messages, row), asked, []) for row in rows]
            limit, sampling = Limit(max_seq_len, cuts=False), Sampling(500, codec.stop_tokens)
            task = Task(PromptData(prompts), Lengths(limit, 500, max_seq_len, limit), player)
            rollout, context = Scripted(codec, turns), RewardContext(World())
            sampler = Sampler(World(), codec, rollout, sampling, context, ScoringModels(), lambda: 0)
            return sampler.write(task.draw(prompts, seed=0))

        play.codec, play.player = codec, player
        yield play
