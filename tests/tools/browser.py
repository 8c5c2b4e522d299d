"""A headless Chromium, driven through the DevTools protocol over a pipe. It can resolve no name."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

from tests.support.waiting import wait_for

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-sync", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]


class Tab:
    def __init__(self, process):
        self.process, self.calls, self.unread, self.events, self.session = process, 0, b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Network.enable")
        self.call("Runtime.enable")
        self.resize(1200, 800)

    def call(self, method, **params):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._next_message()).get("id") != self.calls:
            self.events.append(answer)
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def _next_message(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read(2**20)
            assert more, "the browser has ended"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        if "exceptionDetails" in answer:
            raise RuntimeError(answer["exceptionDetails"])
        return answer["result"].get("value")

    def wait(self, expression):
        def look():
            with suppress(RuntimeError):  # the page may be loading
                return self.value(expression)

        return wait_for(look)

    def open(self, file):
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        self.wait(f"location.href === {json.dumps(file.as_uri())} && document.readyState === 'complete'")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(one => one.textContent)")

    def seen(self, method):
        """The events of this kind since the page was opened."""
        return [event["params"] for event in self.events if event.get("method") == method]


@contextmanager
def browser_tab(profile):
    # Chromium reads its commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", BROWSER, *FLAGS, "--remote-debugging-pipe"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, f"--user-data-dir={profile}"], bufsize=0, **pipes) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
