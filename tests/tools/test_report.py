import json
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import coati
from coati.cli import main
from coati.tools.report.curves import MOST_POINTS, curve, usual
from coati.tools.report.groups import RunGroup, by_stage
from coati.tools.report.runs import LoggedRun, find_runs, read_run
from tests.support.runs import PROMPTS, count_vowels, run
from tests.tools.browser import BROWSER, FLAGS
from tests.tools.folders import episodes, page_of, write_run

MARKUP = "</div></td><img src='/fetched'><script>document.title = 'ran'</script> &amp; {{ 7 * 7 }} $\\nope$"
BRIEF = ("--metrics", "reward")


def labels(*folders):
    return {title: [group.label for group in groups] for title, groups in by_stage(find_runs(folders)).items()}


def group_of(*seeds):
    return RunGroup([LoggedRun(None, "", {}, [{"step": n, "loss": y} for n, y in enumerate(ys, 1)], 0) for ys in seeds])


def test_a_real_ppo_run_gets_every_curve_and_its_samples(tiny, tmp_path):
    settings = {"num_episodes": 2, "experience_batch_size": 2, "max_new_tokens": 3, "prompt_dataset": PROMPTS}
    model = tiny.causal("gpt2", stops=range(2, 150))  # so that the length varies
    config = coati.PPOConfig(pretrain=model, reward_fn=count_vowels, save_path=tmp_path, **settings)
    last = coati.train_ppo(config).metrics[-1]
    page = page_of(tmp_path)
    titles = " ".join(page.texts(".//svg//text"))
    for words in ("Reward against KL", "KL from", "Policy loss", "Value loss", "Entropy", "length", "to generate"):
        assert words in titles
    assert ["reward", f"{last['reward']:.3g}"] in page.table("results")
    assert all("step 1," in early and "step 2," in late for early, late in page.table("samples")[1:3])
    assert page.table("runs")[1][1:] == ["ppo", "0", "2", "finished"]


def test_a_real_finding_is_in_the_log_once_and_in_the_report_of_the_run_still_going(tiny, tmp_path, messages):
    pages = []

    class Reporter(coati.Callback):
        def on_episode(self, episode, metrics, samples):
            if episode == 6:
                pages.append(page_of(tmp_path, *BRIEF))

    def by_length(completion_ids, completions):
        return list(map(len, completion_ids))

    settings = {"num_episodes": 7, "experience_batch_size": 8, "max_new_tokens": 6, "prompt_dataset": PROMPTS}
    model = tiny.causal("gpt2", stops=range(2, 100))
    coati.train_ppo(coati.PPOConfig(pretrain=model, reward_fn=by_length, save_path=tmp_path, **settings), [Reporter()])
    assert messages.text.count("tracks length") == 1 and "Episode 5: The reward merely tracks length" in messages.text
    [finding] = pages[0].texts(".//p[@class='finding']")
    assert "step 5. The reward merely tracks length" in finding and pages[0].table("runs")[1][3:] == ["6", "running"]


def test_the_page_opens_with_the_held_out_reward_before_and_after(tiny, tmp_path):
    settings = {"num_episodes": 2, "experience_batch_size": 12, "group_size": 4, "max_new_tokens": 4, "lr": 0.01}
    settings |= {"prompt_dataset": PROMPTS, "eval_dataset": PROMPTS[:3], "reward_fn": count_vowels}
    result = coati.train_grpo(coati.GRPOConfig(pretrain=tiny.causal("gpt2"), save_path=tmp_path, **settings))
    before, after, page = result.start["eval/reward"], result.metrics[-1]["eval/reward"], page_of(tmp_path, *BRIEF)
    assert page.texts("h2")[0] == "Before and after" and before != after
    wanted = ["held-out reward", f"{before:.3g}", f"{after:.3g}", f"{after - before:+.3g}"]
    assert page.table("answers")[1][1:] == wanted
    prompts = page.texts(".//table[@class='held-out']//div[@class='prompt']")
    assert prompts == [row["prompt"] for row in PROMPTS[:3] for _ in range(2)]
    assert all("step 0," in old and "step 2," in new for old, new in page.table("held-out")[1:])
    assert curve(RunGroup(find_runs([tmp_path])), "eval/reward")[:2] == ([0, 2], [before, after])
    assert "○ held out" in page.texts(".//svg//text")


def test_a_run_with_no_evaluation_of_its_start_claims_none(tmp_path):
    write_run(tmp_path / "a", episodes(20))
    write_run(tmp_path / "b", episodes(2, **{"eval/reward": 0.5}), lr=1)
    assert page_of(tmp_path, *BRIEF).table("answers")[1:] == [
        ["b", "held-out reward", "-", "0.5", "-"],
        ["a", "training reward", "1.5", "19.5", "+18"],
    ]


def test_flat_curves_get_no_chart_and_held_out_ones_none_of_their_own(tmp_path):
    folder = write_run(tmp_path / "a", episodes(3, **{"eval/reward": 1, "eval/entropy": 2}))
    assert usual([RunGroup(find_runs([folder]))]) == ["reward", "kl", "reward_vs_kl", "entropy"]


def test_a_sample_of_several_turns_is_shown_whole(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "<b>2"}]
    write_run(tmp_path / "a", samples=[{"step": 1, "prompt": "p", "completion": "", "messages": messages}])
    [text] = page_of(tmp_path, *BRIEF).texts(".//div[@class='completion']")
    assert text == 'assistant: (calls {"name": "add", "arguments": {"a": 1}})\ntool: <b>2'


def test_reports_and_sweeps_start_without_torch():
    run(sys.executable, "-c", "import sys, coati.cli, coati.tools.sweep; assert 'torch' not in sys.modules")


def test_seeds_are_grouped_and_other_settings_are_compared(tmp_path):
    for seed, reward in enumerate((0, 1, 5)):
        write_run(tmp_path / f"slow-{seed}", episodes(10, reward), seed=seed, kl_coef=0.5, log_with=str(seed))
    write_run(tmp_path / "fast", episodes(10), lr=0.2, kl_coef=0.5)
    page = page_of(tmp_path, *BRIEF)
    assert page.table("differing") == [["", "fast", "slow-*"], ["seed", "0", "0, 1, 2"], ["lr", "0.2", "0.1"]]
    assert ["kl_coef", "0.5"] in page.table("shared")
    assert ["reward", "10", "12 (10 to 15)"] in page.table("results")


def test_pipelines_are_grouped_by_how_their_earlier_stages_were_made(tmp_path):
    for seed, rate in enumerate((0.1, 0.1, 0.3)):
        sft = write_run(tmp_path / f"d{seed}/sft", [{"step": 1, "loss": 1}], command="sft", seed=seed, lr=rate)
        write_run(tmp_path / f"d{seed}/ppo", seed=seed, pretrain=str(sft))
        (tmp_path / f"d{seed}/run.json").write_text('{"format_version": 1, "command": "demo"}')
    assert labels(tmp_path) == {"ppo": ["d*/ppo", "d2/ppo"], "sft": ["d*/sft", "d2/sft"]}


def test_the_same_seeds_twice_are_compared_and_a_run_named_twice_is_not(tmp_path):
    for name in ("new/s0", "new/s1", "old/s0", "old/s1", "old/s1.before-1"):
        write_run(tmp_path / name, seed=int(name[-1]))
    assert labels(tmp_path, tmp_path / "new/s0") == {"ppo": ["new/s*", "old/s*"]}
    assert labels(tmp_path / "old/s1", tmp_path / "old/s1.before-1") == {"ppo": ["s1", "s1.before-1"]}


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=9), min_size=1, max_size=4))
def test_a_curve_is_the_mean_and_range_of_the_seeds_that_got_there(seeds):
    longest = max(map(len, seeds))
    table = np.array([values + [np.nan] * (longest - len(values)) for values in seeds])
    expected = [range(1, longest + 1), np.nanmean(table, 0), np.nanmin(table, 0), np.nanmax(table, 0)]
    np.testing.assert_allclose(curve(group_of(*seeds), "loss"), expected, atol=1e-9)


def test_a_long_run_is_averaged_over_spans():
    values = np.random.default_rng(0).normal(size=MOST_POINTS * 7)
    drawn = curve(group_of(values.tolist()), "loss")
    np.testing.assert_allclose(drawn.mean, values.reshape(-1, 7).mean(1))
    assert drawn.x[-1] == len(values)


def test_reward_is_drawn_against_the_kl_of_the_same_step(tmp_path):
    lines = episodes(3)
    lines[1]["kl"] = None
    drawn = curve(RunGroup(find_runs([write_run(tmp_path / "a", lines)])), "reward_vs_kl")
    assert (drawn.x, drawn.mean) == ([0.5, 1.5], [1, 3])


def test_a_run_cut_off_at_any_byte_keeps_its_whole_lines(tmp_path):
    file = write_run(tmp_path / "a", [{"step": n, "loss": 1.5} for n in (1, 2)]) / "metrics.jsonl"
    whole = file.read_bytes()
    for length in range(len(whole) + 1):
        file.write_bytes(whole[:length])
        read = read_run(file.parent, "a")
        assert (read.steps, read.damaged_lines) == (whole[:length].count(b"}"), 0)


def test_broken_runs_are_reported_as_what_they_are(tmp_path):
    (write_run(tmp_path / "a", status="failed") / "metrics.jsonl").unlink()
    with open(write_run(tmp_path / "b", episodes(3, reward=float("nan"), kl=None)) / "metrics.jsonl", "ab") as file:
        file.write(b'\0\xff\n[]\n{"step": 4, "reward": 1e300}\n{"step": 5, "rew')
    (write_run(tmp_path / "c") / "run.json").write_text("{")
    write_run(tmp_path / "d", status="running")
    assert [(row[0], *row[3:]) for row in page_of(tmp_path, *BRIEF).table("runs")[1:]] == [
        ("a", "0", "failed"),
        ("b", "4", "finished (damaged lines left out of metrics.jsonl: 2)"),
        ("d", "12", "crashed"),
        ("c", "12", "unknown: run.json is damaged"),
    ]


def test_a_finding_is_shown_once_with_its_first_step_though_the_run_recovered(tmp_path):
    lines = episodes(30)
    for line in lines[10:20]:
        line["eos_rate"] = 0.1
    write_run(tmp_path / "sick", lines)
    write_run(tmp_path / "sound", seed=1)
    [text] = page_of(tmp_path, *BRIEF).texts(".//p[@class='finding']")
    assert text.startswith("sick, step 13.") and "--missing_eos_penalty" in text


def test_samples_of_one_prompt_are_set_side_by_side(tmp_path):
    chat = [{"role": "user", "content": "again"}]
    rows = [(1, "once", "a"), (1, chat, "b"), (2, chat, "c"), (3, "other", "d\ud800"), (3, chat, "e")]
    write_run(tmp_path / "a", samples=[{"step": n, "prompt": p, "completion": c, "reward": None} for n, p, c in rows])
    page = page_of(tmp_path, *BRIEF)
    assert page.texts(".//div[@class='completion']") == ["b", "e", "a", "d?"]
    assert page.texts(".//div[@class='prompt']") == ["user: again", "user: again", "once", "other"]


def test_the_png_holds_a_line_for_each_group(tmp_path):
    write_run(tmp_path / "_$\\nope$")
    write_run(tmp_path / "b", episodes(reward=5), lr=1)
    write_run(tmp_path / "dpo", [{"step": n, "loss": 0.01**n} for n in (1, 2, 3)], command="dpo")
    main(["report", str(tmp_path), "--metrics", "reward,loss", "--output", str(tmp_path / "new/plot.png")])
    pixels = np.array(Image.open(tmp_path / "new/plot.png").convert("RGB"))
    for colour in ((0, 114, 178), (213, 94, 0)):
        assert (pixels == colour).all(-1).any(0).mean() > 0.5  # across the chart, not just in the legend


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "missing is not a folder"),
        (["a", "empty"], "empty holds no run"),
        (["future"], "Upgrade coati"),
        (["a", "--output", "a/metrics.jsonl"], "must end in .html"),
        (["a", "--metrics", "reward", "--output", "a/run.json/report.html"], "cannot be written"),
        (["a", "--metrics", "rewrd"], "Choose from: entropy"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a")
    (write_run(tmp_path / "future") / "run.json").write_text('{"format_version": 2, "command": "ppo"}')
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(["report", *words])
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_without_matplotlib_the_install_command_is_given(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        main(["report", "."])
    assert 'pip install ".[report]"' in capsys.readouterr().err


# The report lets no other script run, so a page around it measures it, at a desktop's width and at a phone's.
PROBE = """<!DOCTYPE html><link rel="icon" href="data:,">
<iframe src="report.html" width="1200"></iframe><iframe src="report.html" width="400"></iframe>
<script>onload = () => document.body.textContent = encodeURIComponent(JSON.stringify([0, 1].map(index => {
  const page = frames[index].document, all = selector => [...page.querySelectorAll(selector)];
  return {
    title: page.title,
    active: all("script:not([type]), img, link, [src]").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    charts: all("svg").map(chart => chart.getBoundingClientRect().toJSON()),
    curves: all("svg path[clip-path][style*='#0072b2']").map(path => path.getBoundingClientRect().width),
    texts: all("table .prompt, table .completion").map(sample => sample.innerText),
  };
})))</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_in_a_browser_curves_are_drawn_markup_stays_text_and_nothing_is_fetched(tmp_path):
    samples = [{"step": step, "prompt": MARKUP, "completion": MARKUP, "reward": 1} for step in (1, 12)]
    write_run(tmp_path / "site/<img src=x>", episodes(**{"reward/<img>": 1}), samples, reward_fn=MARKUP)
    page_of(tmp_path / "site", "--metrics", "reward,kl,reward/<img>")
    (tmp_path / "site/probe.html").write_text(PROBE)
    asked = set()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.add(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}/probe.html"
            dom = run(BROWSER, *FLAGS, "--dump-dom", f"--user-data-dir={tmp_path / 'profile'}", address).stdout
        finally:
            server.shutdown()
    wide, narrow = json.loads(unquote(dom.partition("<body>")[2].partition("</body>")[0]))
    assert asked == {"/probe.html", "/report.html"}
    for seen in (wide, narrow):
        assert (seen["title"], seen["active"], seen["overflows"]) == ("coati report", 1, False)
        assert seen["texts"] == [MARKUP] * 4
        assert len(seen["curves"]) >= 3 and min(seen["curves"]) > 200
    assert len({chart["top"] for chart in wide["charts"]}) == len({chart["left"] for chart in narrow["charts"]}) == 1
