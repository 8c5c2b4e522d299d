"""The report by task, and its samples in a real browser."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from coati.config.experiments import ReportConfig
from coati.errors import UserError
from coati.runs.findings import findings
from coati.tools.report import report
from coati.tools.report.samples import SampleReader
from tests.support.runs import read_rows, write_rows
from tests.support.waiting import wait_for
from tests.tools.browser import BROWSER, browser_tab
from tests.tools.folders import episodes, page_of, write_run

MARKUP = "</script><!--<script></div><img src='x.png' onerror='document.title=1'> &amp; {{ 7 * 7 }} \u2028 \0 ü"
BRIEF = ("--metrics", "reward")


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if BROWSER is None:
        pytest.skip("needs Chromium")
    with browser_tab(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def samples(steps):
    """In each step, a group of four for each of two tasks. A reply's reward is its place, and the last is cut off."""
    return [
        {"step": step, "task": task, "group": group, "prompt": f"{task}?", "completion": f"{task} {step} {place}"}
        | {"reward": place, "advantage": place - 1.5, "reasons": f"why {step}", "ended": place < 3}
        for step in steps
        for group, task in enumerate(("maths", "sql"))
        for place in range(4)
    ]


def of_task(name, **metrics):
    return {f"task/{name}/{key}": value for key, value in {"samples": 4, **metrics}.items()}


def replies(tab):
    tab.wait("document.querySelector('output').value")
    return tab.texts("#groups .completion")


def choose(tab, **fields):
    """Set filters as a reader does, and give the replies that are then shown."""
    for name, value in fields.items():
        tab.value(f"""{{
            document.querySelector('output').value = '';
            const field = document.querySelector('[name={name}]');
            field.value = {json.dumps(value)};
            field.dispatchEvent(new Event('input', {{bubbles: true}}));
        }}""")
        shown = replies(tab)
    return shown


def press(tab, name):
    tab.value(f"document.querySelector('output').value = ''; document.querySelector('[name={name}]').click()")
    return replies(tab)


def test_curves_results_and_findings_are_by_task(tmp_path):
    flat = of_task("sql", reward=0, reward_min=0, reward_max=0, tied_groups=1)
    lines = [line | flat | of_task("maths", reward=line["step"], tied_groups=0) for line in episodes(10)]
    lines[-1] |= {"eval/task/maths/reward": 7, "eval/task/unseen/reward": 3}
    write_run(tmp_path / "a", lines)
    page = page_of(tmp_path)
    assert page.texts(".//h4") == ["Task maths", "Task sql", "Task unseen"]
    assert {"maths: Reward", "sql: Reward", "unseen: Reward"} <= set(page.texts(".//svg//text"))
    assert page.texts(".//svg//text").count("○ held out") == 2
    assert ["eval/task/maths/reward", "7"] in page.table("results")
    assert ["a", "held-out reward of maths", "-", "7", "-"] in page.table("answers")
    assert ["a", "training reward of sql", "0", "0", "+0"] in page.table("answers")
    [finding] = page.texts(".//p[@class='finding']")
    assert finding.startswith("a, step 5. Task sql: Every reply earns a reward of 0")


def test_a_rare_task_is_judged_by_its_own_episodes_and_a_lone_task_is_not_named():
    tied, absent = of_task("rare", reward=0.5, tied_groups=1), of_task("rare", samples=0)
    lines = [line | of_task("usual", tied_groups=0) | (absent if line["step"] % 4 else tied) for line in episodes(21)]
    assert not findings(lines[:19], {})
    [finding] = findings(lines, {})
    assert finding.message.startswith("Task rare: Most groups are tied")
    [finding] = findings(episodes(tied_groups=1, **tied), {})
    assert finding.message.startswith("Most groups are tied")


def test_a_log_that_was_rewound_is_read_anew_and_only_where_it_changed(tmp_path):
    file, reader = write_rows(tmp_path / "samples.jsonl", samples(range(1, 600))), SampleReader()
    before = reader.read(file)
    write_rows(file, [*samples(range(1, 500)), {"step": 500, "completion": "again"}])
    after = reader.read(file)
    assert after.blocks[0] is before.blocks[0] and after.steps == list(range(1, 501))
    assert [text["reply"] for _, text in after.at({500})] == ["again"]


def test_the_samples_of_earlier_releases_open():
    files = list(Path(__file__).parents[1].glob("fixtures/*/*/samples.jsonl"))
    assert files
    for file in files:
        log = SampleReader().read(file)
        assert [entry.reward for entry, _ in log.at(set(log.steps))] == [row["reward"] for row in read_rows(file)]


def test_the_filters_choose_among_all_samples_and_a_group_is_side_by_side(tab, tmp_path):
    run = write_run(tmp_path / "a", samples=samples(range(1, 601)))  # several blocks
    write_rows(run / "eval_samples.jsonl", [{"step": 600, "prompt": "p", "completion": "held out", "reward": None}])
    page_of(tmp_path, *BRIEF)
    tab.open(tmp_path / "report.html")
    assert replies(tab)[:5] == ["maths 600 0", "maths 600 1", "maths 600 2", "maths 600 3", "sql 600 0"]
    assert tab.texts("output") == ["1 to 10 of 1,200 groups, 4,800 samples"]
    assert tab.texts(".group:first-child .extra") == ["reasons why 600"]
    assert tab.texts(".reply small")[3] == "reward 3, advantage 1.5, cut off"
    boxes = tab.value("[...document.querySelector('.replies').children].map(e => [e.offsetTop, e.offsetLeft])")
    assert len({top for top, _ in boxes}) == 1 and len({left for _, left in boxes}) == 4
    assert choose(tab, task="sql", cut="1") == [f"sql {step} 3" for step in range(600, 590, -1)]
    assert press(tab, "next")[0] == "sql 590 3" and press(tab, "previous")[0] == "sql 600 3"
    assert choose(tab, cut="0", lowest="1", order="oldest")[:3] == ["sql 1 1", "sql 1 2", "sql 2 1"]
    assert choose(tab, highest="1.5", task="", step="300") == ["maths 300 1", "sql 300 1"]
    assert choose(tab, step="", log="a, held out") == [] and tab.texts("output") == ["No sample passes the filters."]
    assert choose(tab, lowest="", highest="") == ["held out"]
    tab.resize(400, 800)
    choose(tab, log="a, training")
    assert tab.value("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
    tab.resize(1200, 800)


def test_whatever_a_sample_holds_stays_text(tab, tmp_path):
    line = {"step": 1, "task": MARKUP, "group": 0, "prompt": MARKUP, "completion": MARKUP, MARKUP: MARKUP, "reward": 1}
    write_run(tmp_path / "<img src=x>", samples=[line])
    page_of(tmp_path, *BRIEF)
    tab.open(tmp_path / "report.html")
    assert replies(tab) == tab.texts("#groups .prompt") == choose(tab, task=MARKUP) == [MARKUP]
    assert tab.texts("#groups .extra") == [f"{MARKUP} {MARKUP}"]
    assert tab.value("[document.title, document.images.length]") == ["coati report", 0]
    asked = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
    assert asked == [(tmp_path / "report.html").as_uri()] and not tab.seen("Runtime.exceptionThrown")


def test_an_older_log_is_grouped_by_its_prompts_and_damage_is_counted(tab, tmp_path):
    old = [{"step": 1, "prompt": prompt, "completion": "c", "reward": 0.5} for prompt in "aab"]
    with open(write_run(tmp_path / "a", samples=old) / "samples.jsonl", "a") as file:
        file.write('damaged\n{"step": 2, "prom')
    page_of(tmp_path, *BRIEF)
    tab.open(tmp_path / "report.html")
    assert replies(tab) == ["c"] * 3 and tab.texts("#groups .prompt") == ["a", "b"]
    assert tab.texts("#browser p") == ["Damaged lines left out of a, training: 1."]


def test_a_watched_page_follows_the_run_and_keeps_the_readers_filters_and_place(tab, tmp_path):
    run, output = write_run(tmp_path / "a", [], status="running"), tmp_path / "a page #1.html"
    record = (run / "run.json").read_text()

    def go_on_to(step, **metrics):
        write_rows(run / "metrics.jsonl", episodes(step, **metrics))
        write_rows(run / "samples.jsonl", samples(range(1, step + 1)))
        tab.wait(f"document.querySelector('output').value.includes(' of {step * groups} groups')")

    where = "Math.round(document.querySelectorAll('.group')[3].getBoundingClientRect().top)"
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(report, ReportConfig(runs=(run,), output=output, metrics="reward", watch=True))
        try:
            wait_for(lambda: output.exists() or watching.done())
            tab.open(output)
            groups = 2
            go_on_to(30)
            assert replies(tab)[0] == "maths 30 0"
            choose(tab, task="sql", lowest="2")
            shown, groups = press(tab, "next"), 1
            tab.value("document.querySelector('details').open = true")
            tab.value("document.querySelectorAll('.group')[3].scrollIntoView(); scrollBy(0, -123)")
            go_on_to(40, tied_groups=1)  # a finding appears above the reader
            assert replies(tab) == shown and shown[:3] == ["sql 20 2", "sql 20 3", "sql 19 2"]
            assert tab.value(where) == 123 and tab.value("document.querySelector('details').open")
            assert tab.texts(".finding")
        finally:
            (run / "run.json").write_text(record.replace("running", "finished"))
        assert watching.result() == output
    tab.wait("!document.getElementById('live') && document.querySelector('output').value")
    assert replies(tab) == shown and sorted(path.name for path in tmp_path.iterdir()) == ["a", output.name]


def test_a_folder_of_runs_is_watched_until_ctrl_c(tmp_path):
    write_run(tmp_path / "runs/first")
    output = tmp_path / "report.html"
    command = [sys.executable, "-m", "coati", "report", tmp_path / "runs", "--watch", "--output", output, *BRIEF]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(output.as_uri() in line for line in process.stderr)
            write_run(tmp_path / "runs/second", lr=1)
            wait_for(lambda: "<td>second</td>" in output.read_text("utf-8"))
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        finally:
            process.kill()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "runs"]


@pytest.mark.parametrize(("name", "output", "message"), [("a", "a.png", "not a picture"), ("b", "a.html", "not a fol")])
def test_watch_refuses_what_it_cannot_follow(tmp_path, name, output, message):
    write_run(tmp_path / "a", status="running")
    with pytest.raises(UserError, match=message):
        report(ReportConfig(runs=(tmp_path / name,), output=tmp_path / output, watch=True))
