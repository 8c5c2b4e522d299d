"""The HTML page. Jinja escapes all text, and the page's policy lets it run only its own script."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from coati.config.tasks import DEFAULT_TASK
from coati.runs.findings import task_names
from coati.runs.samples import chosen_samples, readable, thumbnails_in
from coati.tools.report.charts import pen, svg
from coati.tools.report.curves import available, task_of
from coati.tools.report.groups import RunGroup, StageRuns, compare_settings
from coati.tools.report.runs import LoggedRun
from coati.tools.report.samples import Entry, SampleLog, SampleReader, entry_of

_RESULTS = ("reward", "kl", "loss", "accuracy", "eval/reward", "eval/kl", "eval/loss", "eval/accuracy")

_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:;
script-src 'sha256-{{ script_hash }}'{{ " 'strict-dynamic'" | safe if watch else "" }}">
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
.images img { margin: 0 .3rem .3rem 0; border: 1px solid #ddd; vertical-align: top; }
#browser { min-height: 100vh; }
#filters { position: sticky; top: 0; background: #fff; padding: .4rem 0; border-bottom: 1px solid #ddd; }
#filters { display: flex; flex-wrap: wrap; gap: .4rem 1rem; align-items: center; }
#filters input { width: 4.5rem; }
#filters select { max-width: 15rem; }
#filters :is(input, select, button) { font: inherit; }
@media (max-width: 40rem) { #filters { position: static; } }
#live { position: fixed; right: 0; bottom: 0; z-index: 1; background: #ecf8f4; padding: .3rem .8rem; }
.group { margin: 1.2rem 0 2rem; overflow-wrap: anywhere; }
.group h4 { margin: .3rem 0; }
.replies { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(16rem, 100%), 1fr)); gap: .5rem; }
.replies { margin-top: .5rem; }
.reply { border: 1px solid #ddd; border-top: 3px solid #bbb; padding: .4rem .6rem; }
.reply mark { background: #fdf3ec; color: #a04600; white-space: nowrap; }
.group div { scrollbar-width: thin; }
.group .prompt { color: #222; background: #f4f4f4; padding: .4rem .6rem; margin-bottom: .3rem; }
.reply.better { border-top-color: #009e73; }
.reply.worse { border-top-color: #d55e00; }
.reply .completion:empty::before { content: "(empty)"; color: #666; font-style: italic; }
.reply .completion { margin-bottom: .3rem; }
.extra { font-size: .85rem; color: #666; white-space: pre-wrap; max-height: 7rem; overflow: auto; }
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
{% if sample.images %}
<div class="images">{% for url in sample.images %}<img src="{{ url }}" alt="The prompt's image"/>{% endfor %}</div>
{% endif %}
<div class="prompt">{{ sample.prompt }}</div><div class="completion">{{ sample.completion }}</div>
<small>{{ sample.task ~ ", " if sample.task != default_task else "" }}step {{ sample.step }},
{{- " " }}reward {{ number(sample.reward) }}</small>
{% endif %}</td>{% endfor %}</tr>
{% endfor %}
{% endmacro %}
<h1>coati report</h1>
{% if watch %}
<label id="live" data-file="{{ watch.file | urlencode }}" data-version="{{ watch.version }}">
<input type="checkbox" checked/> <span>Follow the run</span></label>
{% endif %}
{% if logs %}
<p><a href="#browser">Read the samples</a></p>
{% endif %}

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
{% for task, of_task in by_task(keys).items() %}
{% if task %}<h4>Task {{ task }}</h4>{% endif %}
<div class="charts">{% for key in of_task %}{{ svg(groups, key) | safe }}{% endfor %}</div>
{% endfor %}
</div>
{% if groups | selectattr("runs.1", "defined") | list %}
<p class="note">A line is the mean of the seeds that reached the step. Its band runs from the lowest to the highest.</p>
{% endif %}
{% endif %}

{% for group in groups %}
{% set run = group.runs | max(attribute="steps") %}
{% set held_out, pairs = before_and_after(run, held_out_logs[run]), early_and_late(training_logs[run]) %}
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

{% if logs %}
<section id="browser">
<h2>Samples</h2>
<noscript>Reading the samples needs JavaScript.</noscript>
<form id="filters" autocomplete="off">
<label>from <select name="log">{% for name in logs %}<option>{{ name }}</option>{% endfor %}</select></label>
<label>task <select name="task"></select></label>
<label>reward <input name="lowest" type="number" step="any"/></label>
<label>to <input name="highest" type="number" step="any"/></label>
<label>replies <select name="cut">
<option value="">all</option><option value="1">cut off</option><option value="0">ended</option></select></label>
<label>step <input name="step" type="number" min="0"/></label>
<label>first <select name="order">
<option value="newest">newest</option><option value="oldest">oldest</option>
<option value="lowest">lowest reward</option><option value="highest">highest reward</option></select></label>
<span><button type="button" name="previous">Previous</button> <button type="button" name="next">Next</button></span>
<output name="count" class="note"></output>
</form>
<div id="groups"></div>
{% for name, log in logs.items() %}
{% if log.blocks | sum("damaged_lines") %}
<p class="note">Damaged lines left out of {{ name }}: {{ log.blocks | sum("damaged_lines") }}.</p>
{% endif %}
<div class="log" hidden>
{% for block in log.blocks %}
<script type="application/json" class="index">{{ block.index | tojson }}</script>
<script type="text/plain">{{ block.packed | safe }}</script>
{% endfor %}
</div>
{% endfor %}
</section>
{% endif %}
{% if logs or watch %}
<script>{{ script | safe }}</script>
{% endif %}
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
SHOWN, SHOWN_HELD_OUT = 5, 8


class Watch(NamedTuple):
    """How a page learns that there is a newer one: a script beside it names the newest version."""

    file: str
    version: str


def page(stages: Sequence[StageRuns], reader: SampleReader, watch: Watch | None = None) -> str:
    runs = [run for _, groups, _ in stages for group in groups for run in group.runs]
    findings = [(run, step, finding) for run in runs for step, finding in run.findings()]
    training = {run: reader.read(run.path / "samples.jsonl") for run in runs}
    held_out = {run: reader.read(run.path / "eval_samples.jsonl") for run in runs}
    logs: dict[str, Any] = {}
    for run in runs:
        logs |= {f"{run.name}, training": training[run], f"{run.name}, held out": held_out[run]}
    script = files("coati.tools.report").joinpath("page.js").read_text("utf-8")

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(pen=pen, svg=svg, compare_settings=compare_settings, early_and_late=early_and_late)
    environment.globals.update(results=_results, result=_result, number=_number, spread=_spread)
    environment.globals.update(before_and_after=before_and_after, by_task=_by_task, default_task=DEFAULT_TASK)
    return environment.from_string(_PAGE).render(
        stages=stages,
        runs=runs,
        findings=findings,
        answers=answers(stages),
        training_logs=training,
        held_out_logs=held_out,
        logs={name: log for name, log in logs.items() if log.blocks},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        watch=watch,
    )


def _by_task(keys: Sequence[str]) -> dict[str, list[str]]:
    tasks = sorted({task_of(key) for key in keys})
    return {task: [key for key in keys if task_of(key) == task] for task in tasks}


def _results(groups: Sequence[RunGroup]) -> list[str]:
    keys = available(groups)
    by_task = [f"{kind}task/{task}/reward" for task in task_names(keys) for kind in ("", "eval/")]
    return [key for key in (*_RESULTS, *by_task) if key in keys]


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
    """Rewards come first. A group's answer is followed by one for each of its tasks."""
    groups = [(key, group) for stage in stages for group in stage.groups if (key := _first_logged(group, _MEASURES))]
    found = []
    for main_key, group in sorted(groups, key=lambda pair: list(_MEASURES).index(pair[0])):
        found.append(_answer(group, main_key, _MEASURES[main_key]))
        for task in task_names(available([group])):
            keys = {f"eval/task/{task}/reward": "held-out reward", f"task/{task}/reward": "training reward"}
            if key := _first_logged(group, keys):
                found.append(_answer(group, key, f"{keys[key]} of {task}"))
    return found


def _first_logged(group: RunGroup, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if any(run.result(key) is not None for run in group.runs)), None)


def _answer(group: RunGroup, key: str, measure: str) -> Answer:
    seeds = [(run.before(key), after) for run in group.runs if (after := run.result(key)) is not None]
    paired = [(before, after) for before, after in seeds if before is not None]
    before, changes = [before for before, _ in paired], [after - before for before, after in paired]
    return Answer(group.label, measure, key.startswith("eval/"), before, [after for _, after in seeds], changes)


class Sample(NamedTuple):
    step: int
    task: str
    prompt: str
    completion: str
    reward: float | None
    images: tuple[str, ...] = ()  # small copies of the prompt's, as data: URLs


def before_and_after(run: LoggedRun, log: SampleLog) -> list[tuple[Sample, Sample]]:
    """Replies to the same held-out prompts: of the starting model, else the first evaluation, and of the last."""
    start = run.start("samples") if isinstance(run.start("samples"), list) else []
    rows, steps = [{**row, "step": 0} for row in start if isinstance(row, dict)], log.steps
    if len(steps) + bool(rows) < 2:
        return []
    first = [(entry_of(row), readable(row) | thumbnails_in(row)) for row in rows] or log.at({steps[0]})
    early, late = _by_prompt(first), _by_prompt(log.at({steps[-1]}))
    return _of_all_tasks([(early[key], late[key]) for key in early if key in late], SHOWN_HELD_OUT)


def early_and_late(log: SampleLog) -> list[tuple[Sample | None, Sample | None]]:
    """From the first and the last tenth of the steps. Pairs that answer the same prompt come first."""
    steps = log.steps
    count = math.ceil(len(steps) / 10)
    early, late = _by_prompt(log.at(set(steps[:count]))), _by_prompt(log.at(set(steps[1:][-count:])), latest=True)
    pairs: list[Any] = [(early.pop(key), late.pop(key)) for key in list(early) if key in late]
    newest = sorted(late.values(), key=lambda sample: -sample.step)
    for task in dict.fromkeys(task for task, *_ in [*early, *late]):
        pairs += zip_longest(*([one for one in side if one.task == task] for side in (early.values(), newest)))
    return _of_all_tasks(pairs, SHOWN)


def _by_prompt(samples: Iterable[tuple[Entry, dict[str, Any]]], latest: bool = False) -> dict[tuple[str, ...], Sample]:
    """The first or the latest sample of each task's prompts. The same text with other images is another prompt."""
    found = {}
    for entry, text in samples:
        images = tuple(text.get("images", ()))
        if (key := (entry.task, text["prompt"], *images)) not in found or latest:
            found[key] = Sample(entry.step, entry.task, text["prompt"], text["reply"], entry.reward, images)
    return found


def _of_all_tasks(pairs: Sequence[Any], count: int) -> list[Any]:
    """The first few pairs, with the tasks taking turns."""
    rows = [{"task": (pair[0] or pair[1]).task, "pair": pair} for pair in pairs]
    return [row["pair"] for row in chosen_samples(rows, count)]
