"""All that coati knows of what its earlier releases stored, and of how they behaved.

Stored data is brought up to date here as soon as it is read, so other code sees only today's form. A resumed run must
also go on with the tokens and the models that it began with. For that, its `--data_version` becomes `Rules`, and other
code asks those by name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, TypeVar

from coati.config.data import DataOptions
from coati.config.secrets import without_secrets
from coati.errors import UserError

Config = TypeVar("Config", bound=DataOptions)
Stored = dict[str, Any]

# The format of files.

FORMAT = {"format_version": 1}  # goes into run.json, sweep.json, a checkpoint's manifest and generate's progress file


def has_format(stored: object) -> bool:
    """Whether this is the content of a file that some release of coati wrote."""
    return isinstance(stored, dict) and isinstance(stored.get("format_version"), int)


def check_format(stored: Mapping[str, Any], path: object) -> None:
    """Refuse a file that a later coati wrote. A `ValueError` says that coati did not write it at all."""
    if not has_format(stored):
        raise ValueError("its format is not stated")
    if (found := stored["format_version"]) > FORMAT["format_version"]:
        raise UserError(f"{path} has format {found}, from a later coati. Upgrade coati to read it.")


# How runs behaved.


class Rules:
    """The behaviours that have changed between releases, each with the `--data_version` that brought it."""

    def __init__(self, version: int = DataOptions.data_version) -> None:
        self.fills_context = version >= 3  # only the model's context limits a length that is not given
        self.requires_rows = version >= 3  # only the built-in task's models get its rows without asking
        self.prompt_is_context = version >= 3  # answers inside a prompt are not trained, and all after it are
        self.skips_cut_off_answers = version >= 3  # those whose `ended` is false
        self.trains_every_sequence = version >= 3  # of a DPO or KTO answer, where the template rewrites history
        self.strips_arrow_padding = version >= 3  # the nulls that Arrow adds to nested values
        self.checks_call_arguments = version >= 3  # `args` is read too, and arguments under another key are refused
        self.quotes_control_tokens = version >= 3  # one that a user, the system or a tool spells stays text
        self.reads_images = version >= 3  # before, a row with one was refused, or in version 1 read without it
        self.adapts_critic = version >= 3  # if the actor's adapter is trained further, the critic gets one too
        self.distill_loss = "full" if version >= 3 else "sampled"  # the default of that setting

        self.encodes_by_turn = version >= 2  # each answer is rendered after its prompt; else see `SinglePassEncoding`
        self.reads_template_inputs = version >= 2  # tools, calls, reasoning and template variables
        self.reads_continuations = version >= 2  # a prompt may begin the answer, and a completion hold several turns
        self.knows_layouts = version >= 2  # those of other libraries' data sets, and `input` beside `prompt`
        self.checks_guesses = version >= 2  # at a table in a text, at rows in a list, and at a repeated prompt
        self.spares_routers = version >= 2  # LoRA's default targets leave out the routers of experts


def rules_of(config: object) -> Rules:
    """The rules that a config asks for. Anything without `data_version`, such as None, gets today's."""
    return Rules(getattr(config, "data_version", DataOptions.data_version))


def keeping_rules(config: Config, settings: Mapping[str, Any]) -> Config:
    """`config` under the rules of a run that had these `settings`, unless it asks for older ones."""
    return replace(config, data_version=min(config.data_version, settings["data_version"]))


def reward_model_cut(settings: Mapping[str, Any], context: int, rules: Rules) -> int | None:
    """Where a reward model cuts a text, if it does. `settings` are those of the run that trained it, or are empty.

    One that the user trained with --max_len goes on cutting there, so that a text has the same score everywhere.
    """
    trained: int | None = settings.get("max_len")
    if not rules.fills_context:
        return trained or context
    was_default = settings.get("data_version", 1) < 3 and trained == min(1024, context)
    return None if was_default else trained


# What runs stored.


def upgraded_run(stored: Stored) -> Stored:
    """A run.json in today's form. Fingerprints that it lacks are unknown: `data` is None, and `models` is empty."""
    if not isinstance(stored.get("settings"), dict):  # a demo has none, nor has a run that never began
        return stored
    lacking: Stored = {"batch_ranks": stored.get("world_size", 1), "data": None, "models": {}}
    return lacking | stored | {"settings": _upgraded_settings(stored["settings"])}


def upgraded_checkpoint(state: Stored) -> Stored:
    """A checkpoint's state.json in today's form. One of the first release still lacks `chat_template`.

    That release resized no embeddings, and took some text models out of their wrappers. `bare_models` says so, and a
    resumed run hands it on to its later checkpoints.
    """
    began_in_first_release = state.get("first_release", "models" not in state)
    state = {"bare_models": began_in_first_release} | upgraded_run(state)
    if "kl_coef" in (trainer := state.get("trainer", {})) and "shapers" not in trainer:  # it had one task
        order = [{"replaced": trainer.get("replaced_prompts", 0)}]
        state["trainer"] = trainer | {"order": order, "shapers": [trainer["rewards"]]}
    return state


def _upgraded_settings(settings: Stored) -> Stored:
    """A setting that is newer than the run gets the value with which coati does what it did then."""
    lacking: Stored = {"data_version": 1, "train_vision": False}
    if "kl_coef" in settings:
        lacking["reference"] = True  # also with --kl_coef 0
        lacking["prompt_order"] = "shuffled"
    if "tools" in settings:
        lacking |= dict.fromkeys(("mcp_server", "agent", "agent_command"))
    if "teacher" in settings:
        lacking["distill_loss"] = "sampled"
    if "clip_range" in settings and "policy_loss" not in settings:
        lacking |= _first_objective(settings)
    return settings | {name: value for name, value in lacking.items() if name not in settings}


def _first_objective(settings: Stored) -> Stored:
    """The objective of PPO and GRPO before it had options."""
    objective = {
        "policy_loss": "clip",
        "clip_range_high": settings["clip_range"],
        "ratio_cap": 5.0,
        "ratio": "token",
        "loss_weighting": "token",
        "entropy_coef": 0.0,
        "mask_truncated_completions": False,
        "soft_length_penalty": 0.0,
        "normalize_each_reward": False,
        "importance_correction": "token_truncate",
    }
    if "group_size" in settings:
        objective |= {"algorithm": "grpo", "dynamic_sampling": False, "whiten_advantages": False}
        objective["advantage_scale"] = "none" if settings.get("advantage") == "leave_one_out" else "group"
    return objective


def upgraded_sweep(record: Stored) -> Stored:
    """A sweep.json in today's form. Earlier releases kept a reward server's whole URL among a run's flags."""
    for run in record["runs"].values():
        run["flags"] = [without_secrets(flag) if flag.startswith("--reward_url=") else flag for flag in run["flags"]]
    return record


def with_reward_range(lines: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """These lines of metrics.jsonl with a guess at `reward_min` and `reward_max`, if they hold only the means."""
    means = [mean for line in lines if isinstance(mean := line.get("reward"), int | float) and mean == mean]
    if any("reward_max" in line for line in lines) or not all(0 <= mean <= 1 for mean in means):
        return lines
    # Such means come from a check that pays 0 or 1. Means of 0 could hide differences, but hardly ten of them.
    is_always_zero = not any(means) and (len(means) >= 10 or (lines[-1].get("tied_groups") or 0) > 0.9)
    return [{**line, "reward_min": 0.0, "reward_max": 0.0 if is_always_zero else 1.0} for line in lines]


class SinglePassEncoding:
    """The encoding of version 1, which renders a dialogue once and then looks for the answers. It must never change.

    It lies below `coati.data`, so it is given that package's `plain_text`, and takes its `Conversation`s untyped.
    """

    MARK = "\ue000coati\ue000"  # stands in for an answer, to find its place

    def __init__(
        self, tokenizer: Any, stop_tokens: frozenset[int], closing: list[int], plain_text: Callable[[Any, bool], str]
    ) -> None:
        self.tokenizer, self.stop_tokens, self.closing, self.plain_text = tokenizer, stop_tokens, closing, plain_text

    def render(self, conversation: Any, open_reply: bool = False) -> str:
        if not self.tokenizer.chat_template or conversation.is_bare_text:
            return self.plain_text(conversation, open_reply)
        messages = conversation.messages
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_reply))

    def answers(
        self, conversation: Any, tokenize: Callable[[str], list[int]], since: int, limit: int | None
    ) -> tuple[list[int], list[int]]:
        """The tokens of the whole conversation, and the indices of those that are trained."""
        text = self.render(conversation)
        tokens = tokenize(text)
        trained: set[int] = set()
        for index, turn in enumerate(conversation.turns):
            if index < since or not turn.is_trained:
                continue
            start, end = self._span(conversation, index, text)
            before: Any = tokenize(text[:start])
            first, last = len(commonprefix([before, tokens])), len(tokenize(text[:end]))  # noqa: RUF071
            stop = self._stop_near(tokens, last)
            if stop is None and index == len(conversation.turns) - 1:
                stop, tokens = len(tokens), tokens + self.closing
            trained.update(range(max(1, first), min(len(tokens), last if stop is None else stop + 1)))
            if limit is not None and last > limit:
                break
        return tokens, sorted(trained)

    def _span(self, conversation: Any, index: int, text: str) -> tuple[int, int]:
        earlier, (answer, *later) = conversation.turns[:index], conversation.turns[index:]
        marked = self.render(conversation.with_turns(*earlier, type(answer)("assistant", self.MARK), *later))
        before, _, after = marked.partition(self.MARK)
        start = len(before)
        if earlier and text.startswith(prompt := self.render(conversation.with_turns(*earlier), open_reply=True)):
            start = len(prompt)
        return start, len(text) - len(after)

    def _stop_near(self, tokens: list[int], end: int) -> int | None:
        for index in range(max(end - 1, 1), len(tokens)):
            if tokens[index] in self.stop_tokens:
                return index
            if index >= end and self.tokenizer.decode(tokens[index : index + 1]).strip():
                break
        return None
