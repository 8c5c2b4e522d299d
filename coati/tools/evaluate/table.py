"""The result of `coati eval`, for people."""

from collections.abc import Mapping
from typing import Any

from coati.tools.evaluate.estimates import FEWEST_THAT_DIFFER

_NAMES = {
    "response_length": "length, tokens",
    "eos_rate": "replies that end",
    "distinct_bigrams": "distinct bigrams",
    "kl": "KL, nats a reply",
    "reward_difference": "gain in reward",
    "win_rate": "win rate",
}
_PERCENTAGES = ("pass@", "eos_rate", "distinct_bigrams", "win_rate")


def table(result: Mapping[str, Any]) -> str:
    """One table for each task, and last that of all prompts."""
    tasks = [f"=== Task {name}\n{_table(of_task)}" for name, of_task in result.get("tasks", {}).items()]
    return "\n\n".join([*tasks, f"=== All tasks\n{_table(result)}"]) if tasks else _table(result)


def _table(result: Mapping[str, Any]) -> str:
    columns = [result, result["baseline"]] if "baseline" in result else [result]
    rows = [["", "model", "baseline"]] if "baseline" in result else []
    rows += [[_NAMES.get(key, key), *(_cell(column, key) for column in columns)] for key in result["intervals"]]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    size = f"Prompts: {result['prompts']}. Replies to each: {result['samples']}. In brackets: 95% intervals."
    return "\n".join([size, "", *lines, *(["", _verdict(result)] if "verdict" in result else [])])


def _cell(column: Mapping[str, Any], key: str) -> str:
    if key not in column:
        return ""
    style = ".1%" if key.startswith(_PERCENTAGES) else ".1f" if key == "response_length" else ".3f"
    mean, *ends = (format(round(value, 3) + 0.0, style) for value in (column[key], *(column["intervals"][key] or ())))
    return f"{mean} ({ends[0]} to {ends[1]})" if ends else mean


def _verdict(result: Mapping[str, Any]) -> str:
    if result["verdict"] != "tie":
        return f"The model is {result['verdict']} than the baseline: the difference in reward is beyond noise."
    if (count := result["prompts_that_differ"]) == 0:
        return "A tie: both earn the same reward on every prompt, so any difference is within noise."
    why = f"the rewards differ on only {count} of the prompts" if count < FEWEST_THAT_DIFFER else "its interval holds 0"
    return f"A tie: the difference in reward is within noise, as {why}. More prompts would tell more."
