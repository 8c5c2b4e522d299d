"""Samples -> what a reader should know of them, and what to try."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean, median, pstdev

from coati.batch import Row
from coati.config.lengths import Lengths
from coati.config.trials import CheckConfig
from coati.data import Codec
from coati.images import image_tokens
from coati.runs.findings import advice_on_one_reward, advice_on_ties
from coati.sampling.metrics import is_tied
from coati.tools.preview import MARKS, NEXT_SEQUENCE, marked
from coati.trajectory import Trajectory

Finding = tuple[str, str, str]  # a name, what was found, and what to try if anything

SLOW_SECONDS = 1.0
MOST_TIED = 0.5

_FOR_ERRORS = {
    "malformed": "Teach the form with SFT on a few traces, or lower --temperature.",
    "unknown tool": "Give the tools plainer names and docstrings, or teach them with SFT.",
    "exception": "Fix the tool, or say in its docstring what it takes.",
    "time-out": "Make the tool faster, or raise --tool_timeout.",
    "too long": "Have the tool return less, or raise --max_seq_len.",
}
_FOR_CUTS = {
    "max_new_tokens": "Raise --max_new_tokens, or give --stop if the model writes no end token.",
    "max_turns": "Raise --max_turns, unless this limit is part of the task.",
    "max_seq_len": "Raise --max_seq_len, or shorten results and observations.",
    "context": "Shorten the prompts or results, take a model with a longer context, or give --stop.",
    "template": "The chat template cannot show that turn: see the warning above. Use another template.",
}


def transcripts(samples: Sequence[Trajectory], codec: Codec, count: int) -> Iterator[str]:
    """Evenly spread from the best sample to the worst."""
    ranked = sorted(
        (sample for sample in samples if sample.rows),
        key=lambda sample: -sample.reward if sample.is_finite else math.inf,
    )
    count = min(count, len(ranked))
    for place in range(count):
        sample = ranked[place * (len(ranked) - 1) // max(count - 1, 1)]
        has_several = len(sample.turn_rewards) > 1 and not sample.is_by_agent
        turns = f", by turn {' '.join(f'{reward:g}' for reward in sample.turn_rewards)}" * has_several
        title = f"--- Sample {sample.index + 1}: reward {sample.reward:g}{turns}."
        text = NEXT_SEQUENCE.join(_with_short_images(row, codec) for row in sample.rows)
        reasons = "".join(f"\n{name}: {why}" for name, why in sample.extras.items() if name == "judge_reasons")
        yield f"{title} {'Trained'.join(MARKS)} tokens are marked.\n{text}{reasons}"


def _with_short_images(row: Row, codec: Codec) -> str:
    """The row as marked text. A run of an image's placeholders stands once, with its length, as in <image>{64}."""
    text = marked(row, codec)
    for token in {int(token) for _, token in image_tokens(row.tokens)}:
        runs = re.compile(f"({re.escape(codec.tokenizer.decode([token]))}){{2,}}")
        text = runs.sub(lambda run: f"{run[1]}{{{run[0].count(run[1])}}}", text)
    return text


def findings(samples: Sequence[Trajectory], config: CheckConfig, lengths: Lengths, has_tools: bool) -> str:
    intact = [sample for sample in samples if not sample.fault]
    found = list(_faults(samples))
    if intact:
        found += [*_lengths(intact), *(_calls(intact) if has_tools else ())]
        found += [*_cuts(intact, config, lengths), *_rewards(intact, config)]
    return section(f"{len(samples)} samples, {config.group_size} for each prompt", found)


def section(title: str, found: Iterable[Finding]) -> str:
    lines = [f"--- {title}"]
    for name, text, advice in found:
        lines.append(f"{name:<19} {text}")
        lines += textwrap.wrap(advice, 110, initial_indent=f"{'':20}Try: ", subsequent_indent=" " * 25)
    return "\n".join(lines)


def _faults(samples: Sequence[Trajectory]) -> Iterator[Finding]:
    if faults := [sample.fault for sample in samples if sample.fault]:
        yield "dropped", f"{_share(len(faults), len(samples))}, as in: {faults[0]}", "Fix that: these are not trained."


def _lengths(samples: Sequence[Trajectory]) -> Iterator[Finding]:
    if samples[0].is_multi_turn:
        yield "turns", _spread([len(sample.turn_lengths) for sample in samples]), ""
    yield "trained tokens", _spread([sample.length for sample in samples]), ""
    yield "all tokens", _spread([sum(len(row.tokens) for row in sample.rows) for sample in samples]), ""
    if rewritten := sum(len(sample.rows) > 1 for sample in samples):
        yield "rewritten history", f"{_share(rewritten, len(samples))} are trained as several rows", ""


def _calls(samples: Sequence[Trajectory]) -> Iterator[Finding]:
    calls, calling = (
        [call for sample in samples for call in sample.calls],
        sum(bool(sample.calls) for sample in samples),
    )
    advice = "RL can only strengthen what is tried. Ask for the tool in the prompt, or run SFT on a few traces first."
    yield "tool calls", f"{len(calls)}, in {_share(calling, len(samples))} samples", "" if calling else advice
    for error, advice in _FOR_ERRORS.items():
        if failed := [call for call in calls if call.error == error]:
            name = "parse failures" if error == "malformed" else f"error: {error}"
            yield name, f"{_share(len(failed), len(calls))} calls, as in {failed[0].name:.40}: {failed[0].text}", advice
    if calls and not any(call.error for call in calls):
        yield "errors", "no parse failure" + " and no tool error" * (not samples[0].is_by_agent), ""
    own_calls = (call for sample in samples if not sample.is_by_agent for call in sample.calls)
    ran = sorted((call for call in own_calls if call.error not in ("malformed", "unknown tool")), key=lambda c: c.name)
    for name, its_calls in groupby(ran, lambda call: call.name):
        seconds = [call.seconds for call in its_calls]
        advice = "Each turn waits for its slowest call. Cache its results, or lower --tool_timeout."
        text = f"{name}: median {median(seconds):.3f} s, longest {max(seconds):.3f} s"
        yield "tool time", text, advice if max(seconds) > SLOW_SECONDS else ""


def _cuts(samples: Sequence[Trajectory], config: CheckConfig, lengths: Lengths) -> Iterator[Finding]:
    def limit_of(sample: Trajectory) -> str:
        limit = sample.cut_off or ("max_new_tokens" if sample.length >= lengths.reply else "max_seq_len")
        return "context" if limit == "max_seq_len" and config.max_seq_len is None else limit

    reasons = Counter(limit_of(sample) for sample in samples if not sample.ended)
    for reason, count in reasons.most_common():
        limit = f"the {reason}" if reason in ("template", "context") else f"--{reason}"
        yield "cut off", f"{_share(count, len(samples))}, by {limit}", _FOR_CUTS[reason]
    if not reasons:
        yield "cut off", "none", ""


def _rewards(samples: Sequence[Trajectory], config: CheckConfig) -> Iterator[Finding]:
    finite = [sample for sample in samples if math.isfinite(sample.reward)]
    if missing := len(samples) - len(finite):
        yield "no reward", _share(missing, len(samples)), "These are not trained on. Return a finite number for each."
    if not finite:
        return
    rewards = [sample.reward for sample in finite]
    low, high = min(rewards), max(rewards)
    advice = "" if high > low else f"Nothing can be learnt from one value. {advice_on_one_reward(low)}"
    yield "reward", f"{_spread(rewards)}, deviation {pstdev(rewards):.3g}", advice
    for name in finite[0].reward_parts:
        if parts := list(filter(math.isfinite, (sample.reward_parts[name] for sample in finite))):
            yield "", f"{name}: {_spread(parts)}", ""
    groups = [list(group) for _, group in groupby(finite, lambda sample: sample.index // config.group_size)]
    tied = sum(map(is_tied, groups))
    cure = advice_on_ties((fmean(rewards) - low) / (high - low)) if high > low else "See the advice on the reward."
    cure = "--top_k 1 makes a prompt's replies all the same. Raise it, or use 0." if config.top_k == 1 else cure
    advice = f"GRPO learns nothing from such a group. {cure}"
    yield "tied groups", _share(tied, len(groups)), advice if tied > MOST_TIED * len(groups) else ""


def _share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.0%})"


def _spread(values: Sequence[float]) -> str:
    return f"mean {fmean(values):.4g}, from {min(values):.4g} to {max(values):.4g}"
