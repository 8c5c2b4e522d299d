"""The HTML page. Jinja escapes all text, and the page's policy lets it run and fetch nothing."""

import json
import math
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from coati.tools.report.charts import pen, svg
from coati.tools.report.curves import available
from coati.tools.report.groups import RunGroup, StageRuns, compare_settings
from coati.tools.report.runs import LoggedRun, json_lines

_RESULTS = ("reward", "kl", "loss", "accuracy", "eval/reward", "eval/kl", "eval/loss", "eval/accuracy")

_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>coati report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; }
body { max-width: 76rem; margin: auto; padding: 1rem; overflow-wrap: break-word; }
h2 { margin-top: 2.5rem; border-bottom: 2px solid #222; }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: .5rem 0; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #ddd; }
small, .note { color: #666; }
.finding { border-left: 4px solid #d55e00; background: #fdf3ec; padding: .5rem .8rem; }
.finding.good { border-color: #009e73; background: #ecf8f4; }
.pen { display: inline-block; width: 1.5rem; margin-right: .4rem; vertical-align: middle; }
.legend { position: sticky; top: 0; background: #fff; padding: .3rem 0; display: flex; flex-wrap: wrap; gap: 0 1.5rem; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: .5rem; }
.charts svg { width: 100%; height: auto; }
.answers { font-size: 1.15rem; }
details { margin: 1rem 0; }
.samples, .held-out { display: table; table-layout: fixed; width: 100%; }
.prompt, .completion { white-space: pre-wrap; max-height: 16rem; overflow: auto; }
.prompt { color: #666; }
</style>
{% macro name(group, index) %}
{% set colour, dashes = pen(index) %}
<span><span class="pen" style="border-top: 3px {{ dashes }} {{ colour }}"></span>{{ group.label }}</span>
{% endmacro %}
{% macro heads(groups) %}
<tr><th></th>{% for group in groups %}<th>{{ name(group, loop.index0) }}</th>{% endfor %}</tr>
{% endmacro %}
{% macro replies(pairs, first, second) %}
<tr><th>{{ first }}</th><th>{{ second }}</th></tr>
{% for pair in pairs %}
<tr>{% for sample in pair %}<td>{% if sample %}
<div class="prompt">{{ sample.prompt }}</div><div class="completion">{{ sample.completion }}</div>
<small>step {{ sample.step }}, reward {{ number(sample.reward) }}</small>
{% endif %}</td>{% endfor %}</tr>
{% endfor %}
{% endmacro %}
<h1>coati report</h1>

{% if answers %}
<h2>Before and after</h2>
<table class="answers">
<tr><th>run</th><th>measure</th><th>before</th><th>after</th><th>change</th></tr>
{% for answer in answers %}
<tr><td>{{ answer.label }}</td><td>{{ answer.measure }}</td><td>{{ spread(answer.before) }}</td>
<td>{{ spread(answer.after) }}</td><td><b>{{ spread(answer.changes, "+") }}</b></td></tr>
{% endfor %}
</table>
<p class="note">
{% if answers | rejectattr("is_held_out") | list %}
A training measure is the mean over the first or last tenth of the steps; --eval_dataset gives held-out ones.
{% endif %}
Whether a change in reward is more than noise, <code>coati eval --baseline</code> tells.</p>
{% endif %}

<h2>Findings</h2>
{% for run, step, finding in findings %}
<p class="finding{{ '' if finding.is_fault else ' good' }}">
<b>{{ run.name }}, step {{ step }}.</b> {{ finding.message }}</p>
{% else %}
<p>None.</p>
{% endfor %}

<h2>Runs</h2>
<table class="runs">
<tr><th>run</th><th>command</th><th>seed</th><th>steps</th><th>status</th></tr>
{% for run in runs %}
<tr><td>{{ run.name }}</td><td>{{ run.command }}</td><td>{{ run.settings.get("seed", "-") }}</td>
<td>{{ run.steps }}</td><td>{{ run.status }}
{%- if run.record.get("stop_reason") %}: {{ run.record.stop_reason }}{% endif %}
{%- if not run.record %}: run.json is damaged{% endif %}
{%- if run.damaged_lines %} (damaged lines left out of metrics.jsonl: {{ run.damaged_lines }}){% endif %}</td></tr>
{% endfor %}
</table>

{% for title, groups, keys in stages %}
<h2>{{ title }}</h2>
{% set differing, shared = compare_settings(groups) %}
{% set measured = results(groups) %}
{% if measured %}
<h3>Results</h3>
<table class="results">
{{ heads(groups) }}
{% for key in measured %}
<tr><th>{{ key }}</th>{% for group in groups %}<td>{{ result(group, key) }}</td>{% endfor %}</tr>
{% endfor %}
</table>
<p class="note">The last evaluation, or the mean over the last tenth of the steps. In brackets, the seeds' range.</p>
{% endif %}
{% if differing %}
<h3>Settings that differ</h3>
<table class="differing">
{{ heads(groups) }}
{% for setting, values in differing.items() %}
<tr><th>{{ setting }}</th>{% for value in values %}<td>{{ value }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% endif %}
<details><summary>Shared settings</summary><table class="shared">
{% for setting, value in shared.items() %}
<tr><th>{{ setting }}</th><td>{{ value }}</td></tr>
{% endfor %}
</table></details>

{% if keys %}
<h3>Curves</h3>
<div>
<div class="legend">{% for group in groups %}{{ name(group, loop.index0) }}{% endfor %}</div>
<div class="charts">{% for key in keys %}{{ svg(groups, key) | safe }}{% endfor %}</div>
</div>
{% if groups | selectattr("runs.1", "defined") | list %}
<p class="note">A line is the mean of the seeds that reached the step. Its band runs from the lowest to the highest.</p>
{% endif %}
{% endif %}

{% for group in groups %}
{% set run = group.runs | max(attribute="steps") %}
{% set held_out, pairs = before_and_after(run), early_and_late(run) %}
{% if held_out %}
<h3>Held-out replies from {{ run.name }}</h3>
<table class="held-out">{{ replies(held_out, "early" if held_out[0][0].step else "before", "after") }}</table>
{% endif %}
{% if pairs %}
<details{{ "" if held_out else " open" }}><summary>Training samples from {{ run.name }}</summary>
<table class="samples">{{ replies(pairs, "early", "late") }}</table>
</details>
{% endif %}
{% endfor %}
{% endfor %}
</html>
"""
# The first of these measures that a run has logged is its main one.
_MEASURES = {
    "eval/reward": "held-out reward",
    "eval/teacher_kl": "held-out KL from the teacher",
    "eval/accuracy": "held-out accuracy",
    "eval/loss": "held-out loss",
    "reward": "training reward",
    "teacher_kl": "training KL from the teacher",
    "loss": "training loss",
}
SHOWN = 5


def page(stages: Sequence[StageRuns]) -> str:
    runs = [run for _, groups, _ in stages for group in groups for run in group.runs]
    findings = [(run, step, finding) for run in runs for step, finding in run.findings()]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals.update(pen=pen, svg=svg, compare_settings=compare_settings, early_and_late=early_and_late)
    environment.globals.update(results=_results, result=_result, number=_number, spread=_spread)
    environment.globals.update(before_and_after=before_and_after)
    return environment.from_string(_PAGE).render(stages=stages, runs=runs, findings=findings, answers=answers(stages))


def _results(groups: Sequence[RunGroup]) -> list[str]:
    keys = available(groups)
    return [key for key in _RESULTS if key in keys]


def _result(group: RunGroup, key: str) -> str:
    return _spread([value for run in group.runs if (value := run.result(key)) is not None])


def _spread(seeds: Sequence[float], sign: str = "-") -> str:
    ends = f" ({_number(min(seeds), sign)} to {_number(max(seeds), sign)})" if len(seeds) > 1 else ""
    return _number(fmean(seeds) if seeds else None, sign) + ends


def _number(value: Any, sign: str = "-") -> str:
    return f"{value:{sign}.3g}" if isinstance(value, int | float) else "-"


class Answer(NamedTuple):
    """What the page opens with: a group's main measure before and after training, with a value for each seed."""

    label: str
    measure: str
    is_held_out: bool
    before: list[float]
    after: list[float]
    changes: list[float]


def answers(stages: Sequence[StageRuns]) -> list[Answer]:
    """Rewards come first."""
    groups = [(key, group) for stage in stages for group in stage.groups if (key := _main_key(group))]
    return [_answer(group, key) for key, group in sorted(groups, key=lambda pair: list(_MEASURES).index(pair[0]))]


def _main_key(group: RunGroup) -> str | None:
    return next((key for key in _MEASURES if any(run.result(key) is not None for run in group.runs)), None)


def _answer(group: RunGroup, key: str) -> Answer:
    seeds = [(run.before(key), after) for run in group.runs if (after := run.result(key)) is not None]
    paired = [(before, after) for before, after in seeds if before is not None]
    before, changes = [before for before, _ in paired], [after - before for before, after in paired]
    return Answer(group.label, _MEASURES[key], key.startswith("eval/"), before, [after for _, after in seeds], changes)


class Sample(NamedTuple):
    step: int
    prompt: str
    completion: str
    reward: Any


def before_and_after(run: LoggedRun) -> list[tuple[Sample, Sample]]:
    """Replies to the same held-out prompts: of the starting model, else the first evaluation, and of the last."""
    start = run.start("samples") if isinstance(run.start("samples"), list) else []
    rows = [{**row, "step": 0} for row in start if isinstance(row, dict)]
    samples = list(map(_sample, [*rows, *filter(None, json_lines(run.path / "eval_samples.jsonl"))]))
    steps = sorted({sample.step for sample in samples})
    if len(steps) < 2:
        return []
    first, last = ([sample for sample in samples if sample.step == step] for step in (steps[0], steps[-1]))
    return [(old, new) for old, new in zip(first, last, strict=False) if old.prompt == new.prompt]


def early_and_late(run: LoggedRun) -> list[tuple[Sample | None, Sample | None]]:
    """From the first and the last tenth of the steps. Pairs that answer the same prompt come first."""
    file = run.path / "samples.jsonl"
    steps = sorted({row["step"] for row in json_lines(file) if row})
    count = math.ceil(len(steps) / 10)
    first, last = set(steps[:count]), set(steps[1:][-count:])
    early: dict[str, Sample] = {}
    late: dict[str, Sample] = {}
    for row in filter(None, json_lines(file)):
        sample = _sample(row)
        if sample.step in first:
            early.setdefault(sample.prompt, sample)
        elif sample.step in last:
            late[sample.prompt] = sample
    same = [(early.pop(prompt), late.pop(prompt)) for prompt in list(early) if prompt in late]
    return [*same, *zip_longest(early.values(), sorted(late.values(), key=lambda sample: -sample.step))][:SHOWN]


def _sample(row: dict[str, Any]) -> Sample:
    """A logged row as text. A trajectory of several turns shows them all."""
    reply = _text(row.get("messages") or row.get("completion"))
    broke = f"\n(its environment broke: {row['fault']})" if row.get("fault") else ""
    return Sample(row["step"], _text(row.get("prompt")), reply + broke, row.get("reward"))


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, dict) and "content" in turn for turn in value):
        return "\n".join(map(_turn, value))
    return str(value)


def _turn(message: dict[str, Any]) -> str:
    thought = f"(thinks: {message['reasoning_content']})" if message.get("reasoning_content") else ""
    calls = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    called = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    parts = [thought, message["content"], *(f"(calls {json.dumps(call, ensure_ascii=False)})" for call in called)]
    return f"{message.get('role')}: {' '.join(str(part) for part in parts if part)}"
