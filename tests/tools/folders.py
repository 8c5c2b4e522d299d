"""Run folders written by hand, and a report's page read back."""

import json
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from coati.cli import main
from tests.support.runs import write_rows


def episodes(count=12, reward=0.0, **constant):
    usual = {"entropy": 1.0, "response_length": 9.0, "eos_rate": 1.0, "policy_loss": 0.0, "value_loss": 1.0}
    return [
        {"step": n, "reward": reward + n, "kl": n / 2, "time/generate": 0.1, **usual, **constant}
        for n in range(1, count + 1)
    ]


def write_run(path, lines=None, samples=(), command="ppo", status="finished", **settings):
    path.mkdir(parents=True)
    settings = {"seed": 0, "lr": 0.1, "save_path": str(path), **settings}
    record = {"format_version": 1, "command": command, "status": status, "settings": settings}
    (path / "run.json").write_text(json.dumps(record))
    write_rows(path / "metrics.jsonl", episodes() if lines is None else lines)
    if samples:
        write_rows(path / "samples.jsonl", samples)
    return path


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(file.read_text("utf-8"))
        self.root = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag == "meta":
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, text):
        self.builder.data(text)

    def texts(self, path, within=None):
        return [
            "".join(element.itertext()).strip() for element in (self.root if within is None else within).findall(path)
        ]

    def table(self, name):
        return [self.texts("*", row) for row in self.root.findall(f".//table[@class='{name}']/tr")]


def page_of(folder, *flags):
    main(["report", str(folder), "--output", str(folder / "report.html"), *flags])
    return Page(folder / "report.html")
