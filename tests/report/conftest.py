"""A headless Chromium, driven through the DevTools protocol on a pipe: it needs no driver and opens no port."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

import pytest

from harness import wait_until

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--disable-breakpad",
    "--metrics-recording-only",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Browser:
    def __init__(self, folder):
        program = shutil.which("chromium")
        assert program, "These tests need Chromium: apt-get install chromium"
        options = ["--headless", "--disable-gpu", "--disable-dev-shm-usage", f"--user-data-dir={folder}", *OFFLINE]
        options += ["--no-sandbox"] * (os.getuid() == 0)  # it refuses to start as root otherwise
        self._process = subprocess.Popen(
            # It reads commands from descriptor 3, and answers on 4.
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, "--remote-debugging-pipe", *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._ids, self._unread, self._session, self._events = itertools.count(), b"", {}, []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self._call(f"{domain}.enable")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def open(self, path, width=1300, height=2000):
        """A tall window has all plots on the screen, so all are drawn."""
        self._events.clear()
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self._call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())
        self.wait_for_plots()

    def evaluate(self, script):
        answer = self._call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, script):
        """The script's value for each matching element, which it calls `it`."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => {script})")

    def texts(self, selector):
        return self.each(selector, "it.textContent")

    def click(self, selector):
        """With the mouse, in the middle of the first match."""
        target = f"document.querySelector({json.dumps(selector)})"
        place = self.evaluate(
            f"{target}.scrollIntoView({{block: 'nearest'}}), {target}.getBoundingClientRect().toJSON()"
        )
        middle = {"x": place["x"] + place["width"] / 2, "y": place["y"] + place["height"] / 2}
        self._call("Input.dispatchMouseEvent", type="mouseMoved", **middle)
        for action in ("mousePressed", "mouseReleased"):
            self._call("Input.dispatchMouseEvent", type=action, button="left", clickCount=1, **middle)
        self.wait_for_plots()

    def type(self, selector, text):
        self.each(selector, "it.select()")
        self._call("Input.insertText", text=text)

    def wait_for_plots(self):
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        wait_until(lambda: self.evaluate("![...plots.values()].some((plot) => plot.isNear && plot.isStale)"), "plots")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def requests(self):
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    def errors(self):
        """Exceptions, and all that the page's security policy has blocked."""
        logged = [event for event in self._seen("Log.entryAdded") if event["entry"]["level"] == "error"]
        return self._seen("Runtime.exceptionThrown") + logged

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method, **params):
        command = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != command["id"]:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("chromium"))) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """Every test also checks that its page had no error, and asked for no file but itself."""
    yield chromium
    assert not chromium.errors()
    (page,) = (url for url in chromium.requests() if not url.startswith(("data:", "blob:")))
    assert page.startswith("file://")
