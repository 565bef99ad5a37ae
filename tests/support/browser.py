"""Headless Chromium, driven through its DevTools pipe. It resolves no host but loopback."""

import base64
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

TIMEOUT = 60
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    # Chromium's own sandbox cannot start as root or in most containers.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}


@contextmanager
def chromium():
    """A Browser with one tab. Fails, rather than skips, where Chromium is missing."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "this test needs Chromium: apt-get install chromium"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = [
            "sh",
            "-c",
            'exec "$@" 3<&0 4>&1 </dev/null >&2',
            "sh",
            program,
            f"--user-data-dir={profile}",
            *_FLAGS,
        ]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                yield Browser(process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


class Browser:
    """`events` holds every DevTools event since the last `open`."""

    def __init__(self, process):
        self._process = process
        self._buffer = b""
        self._calls = 0
        self._session = {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in reply, f"{method}: {reply['error']}"
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._buffer:
            assert wait([self._process.stdout], TIMEOUT), "Chromium did not answer"
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium exited"
            self._buffer += chunk
        raw, _, self._buffer = self._buffer.partition(b"\0")
        message = json.loads(raw)
        if "method" in message:
            self.events.append(message)
        return message

    def seen(self, method):
        """The parameters of each event of one kind."""
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, url, *, width=1280, height=900, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        result = self.call("Page.navigate", url=url.absolute().as_uri() if isinstance(url, Path) else url)
        assert "errorText" not in result, result
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def js(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result["exceptionDetails"]
        return result["result"].get("value")

    def wait(self, condition):
        """Until a JavaScript expression is truthy."""
        self.js(f"new Promise(done => (function poll() {{ ({condition}) ? done() : setTimeout(poll, 10) }})())")

    def texts(self, selector):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent.trim())")

    def click(self, selector):
        """With the mouse, so an element that is hidden or covered takes no click."""
        box = self.js(
            f"{{ const node = document.querySelector({json.dumps(selector)});"
            "node.scrollIntoView({block: 'center'}); node.getBoundingClientRect().toJSON() }"
        )
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def press(self, *keys):
        """Each key is a character or a name such as Enter."""
        for key in keys:
            text = key if len(key) == 1 else "\r" if key == "Enter" else ""
            code = _KEY_CODES.get(key, 0)
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=text, windowsVirtualKeyCode=code)
            self.call("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    def problems(self):
        """Uncaught exceptions and logged errors, such as a breach of the page's content policy."""
        logged = [event["entry"] for event in self.seen("Log.entryAdded")]
        return self.seen("Runtime.exceptionThrown") + [entry for entry in logged if entry["level"] == "error"]

    def screenshot(self, path, *, whole_page=False):
        clip = {"clip": {**self.call("Page.getLayoutMetrics")["cssContentSize"], "scale": 1}} if whole_page else {}
        shot = self.call("Page.captureScreenshot", captureBeyondViewport=whole_page, **clip)
        Path(path).write_bytes(base64.b64decode(shot["data"]))
