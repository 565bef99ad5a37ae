"""Process 1 of every container of a sandbox: checks its mounts, runs its programs, and ends with its controller.

The first line on standard input is the plan, as JSON; it may hold keys. After that, input is the lifeline: a newline
every few seconds, or `detach SECONDS`. As process 1 the launcher cannot be stopped or killed from inside, and when it
exits the kernel ends every other process. If a limit ends it, its last line is `launcher: verdict: LIMIT`; with
`sign_off` in the plan, a program that ends by itself gets the verdict `done`. With `defaults`, the environment
starts from those and the image's own variables. With `output`, the main program's two streams go to those files.
With `hold`, the host can have every other process held still; see hold.py.

`launcher.py COMMAND...` runs one more command in the main program's environment.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import select
import signal
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import Thread

    from hold import Hold
    from watch import Watch

ENVIRONMENT = "/run/private/environment.json"
REFUSED = 78
PR_SET_DUMPABLE = 4
TICK, SHORT_TICK, IDLE_TICK = 0.05, 0.005, 0.5
# A crashed engine may never close the lifeline. Silence is counted in ticks, which a sleeping laptop does not make.
SILENCE = 300
# An engine that crashes in mid-start forgets the container's process, which must then end by itself.
PLAN_SECONDS = 45
# With no controller left, the grace and the last command together must fit in two seconds.
ORPHAN_GRACE, ORPHAN_AFTER = 0.9, 0.6
GRACE, AFTER = 5.0, 20.0
SIGNALS = signal.SIGCHLD, signal.SIGTERM
LIBC = ctypes.CDLL(None)
# The most that a pipe can hold.
PIPE_BYTES = 1 << 20


def say(message: str) -> None:
    # A task can fill the pipe, and with the engine gone nobody empties it.
    if select.select([], [2], [], 0.2)[1]:
        os.write(2, f"launcher: {message}\n".encode(errors="replace"))


def spawn(argv: list[str], env: dict[str, str], text: str = "", outputs: tuple[int, ...] = ()) -> int:
    """Start a program in a session of its own, with `text` as its whole input."""
    read, write = os.pipe()
    pid = os.posix_spawnp(
        argv[0],
        argv,
        env,
        file_actions=[(os.POSIX_SPAWN_DUP2, pipe, number) for number, pipe in enumerate((read, *outputs))],
        setsid=True,
        setsigmask=[],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )
    os.close(read)
    with open(write, "w", encoding="utf-8") as pipe:
        pipe.write(text)
    return pid


def keep_end(pipe: int, file: int, size: int) -> None:
    """Write a stream round and round into `size` bytes of a file, after 8 bytes that say how long it has been."""
    total = 0
    while chunk := os.read(pipe, min(PIPE_BYTES, size - total % size)):
        with contextlib.suppress(OSError):
            total += os.pwrite(file, chunk, 8 + total % size)
            os.pwrite(file, total.to_bytes(8, "big"), 0)


def image_variables() -> dict[str, str]:
    """Not `os.environ`, to which Python adds a locale. The engine adds the host name, and Podman empty proxies."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(item).partition("=") for item in file.read().split(b"\0"))
    return {name: value for name, _, value in pairs if value and name != "HOSTNAME"}


def digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return ""


def has_content(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0
    except OSError:
        return False


def read_plan() -> tuple[bytes, bytes]:
    """The first line of input, and whatever has come with it."""
    text = b""
    while b"\n" not in text:
        if not (select.select([0], [], [], PLAN_SECONDS)[0] and (more := os.read(0, 1 << 20))):
            os._exit(REFUSED)
        text += more
    plan, _, rest = text.partition(b"\n")
    return plan, rest


def signal_queue() -> int:
    """A descriptor from which signals are read together with their senders."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    mask = (ctypes.c_ulong * 16)(sum(1 << number - 1 for number in SIGNALS))
    return int(LIBC.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC))


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def kill_all() -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


class Launcher:
    def __init__(self, of_image: dict[str, str]) -> None:
        self.signals = signal_queue()
        plan, rest = read_plan()
        self.plan = json.loads(plan)
        inherited = self.plan["defaults"] | of_image if "defaults" in self.plan else {}
        self.env = {**inherited, "PATH": self.plan["path"] + os.environ["PATH"], **self.plan["env"]}
        self.expires = time.clock_gettime(time.CLOCK_BOOTTIME) + self.plan["ttl"]
        self.running: dict[int, str] = {}
        self.ended: dict[int, int] = {}
        self.attached = True
        self.orphaned_at = 0.0
        self.asked_to_stop = False
        self.silence = 0.0
        self.ticked = time.monotonic()
        self.watch: Watch | None = None
        self.hold: Hold | None = None
        self.verdict = ""
        self.keepers: list[Thread] = []
        self.hear(rest)

    def hear(self, message: bytes) -> None:
        self.silence = 0
        if b"detach" in message:
            self.attached = False
            self.expires = time.clock_gettime(time.CLOCK_BOOTTIME) + float(message.split()[1])

    def refuse(self, message: str) -> None:
        kill_all()
        say(message)
        os._exit(REFUSED)

    def end(self, code: int) -> None:
        disarms = self.watch and (self.orphaned_at or not self.attached)
        if self.verdict or disarms:
            kill_all()
            # What the dying still write must come before the verdict.
            deadline = time.monotonic() + 0.3
            while self.reap() and time.monotonic() < deadline:
                time.sleep(0.002)
        if self.watch and disarms:
            # No controller is there to do it.
            self.watch.clear_setuid()
        if self.verdict:
            for keeper in self.keepers:
                keeper.join(GRACE)
            # In one write, so that neither line comes without the other.
            status = f"exit status {code}\nlauncher: " if "output" in self.plan else ""
            say(f"{status}verdict: {self.verdict}")
        os._exit(code)

    def start_watch(self) -> None:
        # Only now, since the containers that run no task have no use for it.
        sys.path.append(os.path.dirname(__file__))
        from watch import Watch

        say("the log begins")
        plan = self.plan["watch"]
        self.watch = Watch(plan["roots"], plan["disk"], plan["notes"], os.stat(ENVIRONMENT).st_ctime_ns)
        if ignored := self.watch.cgroup.unenforced(plan["enforced"]):
            self.verdict = " ".join(["unenforced", *ignored])
            self.end(REFUSED)

    def heed_hold(self, seconds: float) -> None:
        if not self.hold and "hold" in self.plan and has_content(self.plan["hold"]["request"]):
            # Only now, since most sandboxes are never held.
            from hold import Hold

            self.hold = Hold(**self.plan["hold"])
        if self.hold:
            self.hold.look(seconds, set(self.running))

    def keep_output(self, path: str, size: int) -> int:
        """A pipe to write to. The engine's log would drop one stream for the other, and split characters."""
        from threading import Thread

        read, write = os.pipe()
        self.keepers.append(Thread(target=keep_end, args=(read, os.open(path, os.O_WRONLY), size), daemon=True))
        self.keepers[-1].start()
        return write

    def start(self, argv: list[str], text: str = "", outputs: tuple[int, ...] = ()) -> int:
        pid = spawn(argv, self.env, text, outputs)
        for pipe in outputs:
            os.close(pipe)
        self.running[pid] = argv[0]
        return pid

    def reap(self) -> bool:
        """Collect every child that has ended, adopted ones too. Returns whether any is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self.running:
                    self.ended.setdefault(child[0], exit_code(child[1]))
        except ChildProcessError:
            return False
        return True

    def tick(self, *watched: int) -> list[int]:
        """Sleep until something happens, then look at the signals, the children and the limits."""
        # A helper has no limits to look at, and all else wakes it.
        usual = TICK if self.watch or self.orphaned_at or self.asked_to_stop or self.ended else IDLE_TICK
        seconds = SHORT_TICK if self.hold and self.hold.owes_answer else usual
        readable = select.select([self.signals, *watched], [], [], seconds)[0]
        if self.signals in readable:
            for number, code, sender in struct.iter_unpack("I4xiI112x", os.read(self.signals, 4096)):
                # A sender outside the container has no number in it. A task can claim that only with another code.
                self.asked_to_stop |= (number, code, sender) == (signal.SIGTERM, 0, 0)
        self.reap()
        now = time.monotonic()
        passed, self.ticked = min(now - self.ticked, 2 * usual), now
        self.silence += passed
        self.heed_hold(passed)
        if self.watch and (limit := self.watch.look()):
            # No grace and no saving of edits: either would write more.
            self.verdict = limit
            self.end(128 + signal.SIGKILL)
        return readable

    def wait_for(self, done: Callable[[], bool], seconds: float, if_orphaned: float) -> None:
        """The controller can also die while the container is already ending."""
        deadline = time.monotonic() + seconds
        while not done():
            if self.orphaned_at:
                deadline = min(deadline, self.orphaned_at + if_orphaned)
            if time.monotonic() >= deadline:
                return
            self.listen()

    def listen(self) -> None:
        """One tick, with an ear on the lifeline."""
        if not self.attached or self.orphaned_at:
            self.tick()
            return
        message = b"\n"
        if 0 in self.tick(0):
            self.hear(message := os.read(0, 4096))
        if not message or self.silence >= SILENCE:
            say("the controller is gone")
            self.orphaned_at = time.monotonic()

    def supervise(self, main: int) -> None:
        """Wait for a reason to end."""
        while not (self.ended or self.asked_to_stop or self.orphaned_at):
            self.listen()
            if time.clock_gettime(time.CLOCK_BOOTTIME) > self.expires:
                self.verdict = "ttl"
                break
        if self.watch and self.ended:
            # The engine's own flag for a memory kill stays set after a worker's death, whatever ends the server later.
            earlier = "unrelated" if self.watch.counts["memory"] else ""
            self.verdict = self.watch.blame(max(self.ended.values())) or earlier
        for pid in self.ended.keys() - {main}:
            say(f"{self.running[pid]} exited with code {self.ended[pid]}")

    def run(self) -> int:
        for path, (expected, complaint) in self.plan["digests"].items():
            if digest(path) != expected:
                self.refuse(complaint)
        with open(ENVIRONMENT, "w", encoding="utf-8") as file:
            json.dump(self.env, file)
        if "watch" in self.plan:
            self.start_watch()
        outputs = tuple(self.keep_output(*each) for each in self.plan.get("output", ()))
        # First, since a start waits for its child, which the main program could stop.
        for argv in self.plan["sidecars"]:
            self.start(argv)
        main = self.start(self.plan["command"], self.plan["input"], outputs)
        self.supervise(main)
        self.plan.pop("hold", None)
        if self.hold:
            self.hold.release()
            self.hold = None
        if self.ended and self.plan.get("sign_off"):
            self.verdict = self.verdict or "done"
        if main not in self.ended:
            os.kill(main, signal.SIGTERM)
            self.wait_for(lambda: main in self.ended, GRACE, ORPHAN_GRACE)
            if self.plan["after"]:
                kill_all()
                deadline = time.monotonic() + AFTER
                # Until they are collected, the dead count towards the process limit.
                self.wait_for(lambda: not self.reap(), AFTER / 2, ORPHAN_GRACE + ORPHAN_AFTER / 2)
                last = self.start(self.plan["after"])
                self.wait_for(lambda: last in self.ended, deadline - time.monotonic(), ORPHAN_GRACE + ORPHAN_AFTER)
        return self.ended.get(main, 128 + signal.SIGKILL)


def pass_on(pipe: int, stream: int) -> bool:
    """Whether there may be more."""
    chunk = os.read(pipe, PIPE_BYTES)
    with contextlib.suppress(BrokenPipeError), open(stream, "wb", closefd=False) as file:
        file.write(chunk)
    return bool(chunk)


def run_beside(*command: str) -> int:
    """The engine closes a command's streams when it ends, which would break what it has left in the background."""
    with open(ENVIRONMENT, encoding="utf-8") as file:
        env = json.load(file)
    signals, pipes = signal_queue(), {1: os.pipe(), 2: os.pipe()}
    actions = [(os.POSIX_SPAWN_DUP2, write, stream) for stream, (_, write) in pipes.items()]
    defaults = [signal.SIGPIPE, signal.SIGXFSZ]
    pid = os.posix_spawnp(command[0], command, env, file_actions=actions, setsigmask=[], setsigdef=defaults)
    streams = {read: stream for stream, (read, _) in pipes.items()}
    for _, write in pipes.values():
        os.close(write)
    ended = status = 0
    while not ended:
        if signals in select.select([signals, *streams], [], [])[0]:
            os.read(signals, 4096)
            ended, status = os.waitpid(pid, os.WNOHANG)
        for pipe in select.select(list(streams), [], [], 0)[0]:
            if not pass_on(pipe, streams[pipe]):
                del streams[pipe]
    for pipe, stream in streams.items():
        if not select.select([pipe], [], [], 0)[0] or pass_on(pipe, stream):
            discard(pipe)
    return exit_code(status)


def discard(pipe: int) -> None:
    """Leave a process behind that reads a pipe for as long as anything writes to it."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        sources = pipe, nowhere.fileno(), nowhere.fileno()
        actions = [(os.POSIX_SPAWN_DUP2, source, number) for number, source in enumerate(sources)]
        os.posix_spawnp("cat", ["cat"], {}, file_actions=actions, setsid=True, setsigmask=[])


if __name__ == "__main__":
    if sys.argv[1:]:
        os._exit(run_beside(*sys.argv[1:]))
    variables = image_variables()
    # Tasks share our uid. This keeps them from tracing us, and from holding the lifeline open through /proc.
    LIBC.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    launcher = Launcher(variables)
    launcher.end(launcher.run())
