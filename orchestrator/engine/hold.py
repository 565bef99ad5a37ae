"""Has a launcher hold its container's other processes still. See `images/runtime/hold.py` for the other side."""

import hashlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from orchestrator.errors import SandboxError
from orchestrator.files.disk import disk_errors
from orchestrator.files.tree import Tree
from orchestrator.waiting import poll

T = TypeVar("T")
# In the folder that the container can only read.
REQUEST = "hold"
# How the name of an answer begins.
ANSWER = ".hold-"
_BEAT = 0.5
_ANSWER_SECONDS = 60
_COPIES = 10


def hold_key(token: str) -> str:
    """The launcher gets this, and never the token."""
    return hashlib.sha256(f"hold {token}".encode()).hexdigest()


@dataclass(frozen=True)
class Holder:
    """`folder` is the sandbox's own, and `check` raises if the sandbox has ended. One at a time may run."""

    folder: Path
    answers: Tree
    key: str = field(repr=False)
    check: Callable[[], None]

    def run(self, copy: Callable[[], T]) -> T:
        """Call `copy`, and again until no process has run from its beginning to its end."""
        if not (self.folder / "control" / "hold.py").exists():
            self.check()
            raise SandboxError(f"an earlier release started sandbox {self.folder.name}", hint="start it again")
        with self._asking() as ask:
            self._answer(ask())
            for _ in range(_COPIES):
                try:
                    result = copy()
                except (OSError, SandboxError):
                    # A file that changes under a copy can make it fail.
                    if self._answer(ask()) == "still":
                        raise
                else:
                    if self._answer(ask()) == "still":
                        return result
        raise self._restless()

    @contextmanager
    def _asking(self) -> Iterator[Callable[[], str]]:
        """Keep the request alive. Yields a function that puts a new question into it."""
        path, over = self.folder / "control" / REQUEST, threading.Event()

        def ask() -> str:
            with disk_errors(f"pause sandbox {self.folder.name}"):
                os.pwrite(file, (question := secrets.token_hex(16)).encode(), 0)
            return question

        def beat(count: int = 0) -> None:
            while not over.wait(_BEAT):
                with suppress(OSError):
                    os.pwrite(file, b" %d" % (count := count + 1), 32)

        with ExitStack() as stack:
            with disk_errors(f"pause sandbox {self.folder.name}"):
                file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
            stack.callback(os.close, file)
            # Emptied and not removed: a virtual machine might not see another file at the same path.
            stack.callback(os.ftruncate, file, 0)
            os.fchmod(file, 0o644)
            thread = threading.Thread(target=beat, name="hold", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(over.set)
            yield ask

    def _answer(self, question: str) -> str:
        checked = time.monotonic()

        def given() -> str | None:
            nonlocal checked
            for answer in "still", "moved":
                name = (
                    ANSWER + hashlib.blake2s(f"{question} {answer}".encode(), key=bytes.fromhex(self.key)).hexdigest()
                )
                if self.answers.exists(name):
                    self.answers.remove(name)
                    return answer
            if time.monotonic() > checked + _BEAT:
                self.check()
                checked = time.monotonic()
            return None

        if not (answer := poll(given, _ANSWER_SECONDS, shortest=0.005)):
            raise self._restless()
        return answer

    def _restless(self) -> SandboxError:
        return SandboxError(
            f"the processes of sandbox {self.folder.name} could not be held still for a copy",
            hint="end what its tasks have left running, or stop it and save its data root",
        )
