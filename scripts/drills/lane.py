"""A long-lived process that runs steps, and checks after each one for lost data and leaked resources."""

import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from orchestrator.batch.records import RESULTS, Outcome, read_attempts
from orchestrator.engine.connection import connect
from orchestrator.errors import EngineError
from orchestrator.files.tree import remove_tree
from orchestrator.ouroboros.options import Options
from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.waiting import poll
from scripts.drills import lineage, processes, work
from scripts.drills.faults import FAULTS_DURING_PAUSE, FaultInjector, SharedEngine
from scripts.drills.plan import Step
from tests.support.engine import leftovers

FORK_CONTEXT = multiprocessing.get_context("fork")
_STEP_TIMEOUT = 300
_MAX_RESUMES = 4
_CONTROLLER_KILL_FAULTS = ("controller", "paused")


@dataclass
class StepResult:
    step: Step
    fault_injected: bool = False
    # Time from the controller's SIGKILL to the exit of the last process in its sandboxes.
    orphan_seconds: float | None = None
    confirmed: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)
    # The engine's own processes that were running after the engine was killed in this step.
    engine_orphans: set[processes.Process] = field(default_factory=set)


class Lane:
    def __init__(self, paths: work.LanePaths, engine: SharedEngine, temp_directory: Path) -> None:
        self.paths = paths
        self.engine = engine
        self.temp_directory = temp_directory
        socket_link = temp_directory / "engine.sock"
        socket_link.symlink_to(engine.socket)
        os.environ["DOCKER_HOST"] = f"unix://{socket_link}"
        self.options = Options(home=paths.home, quiet=True)
        self.injector = FaultInjector(paths, engine, socket_link)
        self.last_confirmed: dict[str, str] = {}
        self.average_lifecycle_seconds = 2.0
        self.step_start_epoch = 0
        self.engine_orphans: set[processes.Process] = set()
        (paths.disk / "workspace").mkdir()
        # Make the first connection before any lane has started, while the engine is guaranteed to be running.
        assert connect().host.cpus

    def run_step(self, step: Step) -> StepResult:
        result = StepResult(step)
        self.step_start_epoch = self.engine.wait_until_running()
        initial_descriptors = self._count_open_descriptors()
        try:
            if step.tasks:
                self._run_batch(step, result)
            else:
                self._run_lifecycle(step, result)
            self._verify_garbage_collection(result)
        except Exception:
            result.violations.append(f"unexpected exception:\n{traceback.format_exc()}")
        remove_tree(self.paths.disk / "run")
        remove_tree(self.temp_directory / "generations")
        if not self.engine_stayed_up:
            # The Docker SDK leaves the socket of a refused connection to the garbage collector.
            gc.collect()
        leaked_descriptors = self._count_open_descriptors() - initial_descriptors
        if leaked_descriptors:
            result.violations.append(f"leaked file descriptors: {sorted(leaked_descriptors)}")
        return result

    @property
    def engine_stayed_up(self) -> bool:
        """Whether the engine, which any lane may kill, has been running since this step started."""
        return self.engine.epoch.value == self.step_start_epoch

    def _list_container_processes(self, result: StepResult) -> list[processes.Process]:
        """Return the processes in this lane's containers. Record those of a killed engine in `result` instead."""
        container_processes = list(processes.iter_processes(self.paths.home))
        if not self.engine_stayed_up:
            candidates = [*container_processes, *processes.iter_processes()]
            result.engine_orphans |= {process for process in candidates if process.is_engine_helper}
            self.engine_orphans |= result.engine_orphans
        return [process for process in container_processes if process not in self.engine_orphans]

    def _get_fault_delay(self, step: Step) -> float:
        """Return the seconds from the start of `step` to the injection of its fault."""
        delay = step.delay_fraction * self.average_lifecycle_seconds
        # A lineage pauses at each checkpoint, bundle and generation. A single lifecycle pauses only once.
        if step.evolves:
            return delay * step.tasks
        if step.fault in FAULTS_DURING_PAUSE:
            return 0
        return delay * max(1, step.tasks / 2)

    def _count_open_descriptors(self) -> Counter[str]:
        """Count this process's file descriptors by target, after closing pooled engine connections."""
        connect().api.close()
        descriptor_paths = list(Path("/proc/self/fd").iterdir())
        return Counter(os.readlink(path) for path in descriptor_paths if path.is_symlink())

    def _run_controller_process(self, step: Step, result: StepResult, action: Callable[[], None]) -> int | None:
        """Run `action` in a child process under the fault of `step`. Return its exit code, or None on timeout."""
        if step.fault == "replies":
            self.injector.route_socket_to(self.engine.lossy_socket)
        child = FORK_CONTEXT.Process(target=action)
        child.start()
        with self.injector.schedule_fault(step.fault, self._get_fault_delay(step), child.pid):
            child.join(_STEP_TIMEOUT)
        exit_code = child.exitcode
        if exit_code is None:
            result.violations.append(f"the controller timed out after {_STEP_TIMEOUT} s")
            child.kill()
            child.join()
        child.close()
        if exit_code == -signal.SIGKILL:
            self._wait_for_orphans_to_exit(result)
        return exit_code

    def _wait_for_orphans_to_exit(self, result: StepResult) -> None:
        def check_all_exited() -> bool | None:
            return None if self._list_container_processes(result) else True

        had_orphans = not check_all_exited()
        all_exited = poll(check_all_exited, 60, shortest=0.02)
        elapsed = time.monotonic() - self.injector.controller_kill_time
        # While the engine is down, a container cannot detect that its controller has exited.
        if self.engine_stayed_up and not all_exited:
            result.violations.append(f"processes outlived their controller: {self._list_container_processes(result)}")
        elif self.engine_stayed_up and had_orphans:
            result.orphan_seconds = elapsed

    def _run_lifecycle(self, step: Step, result: StepResult) -> None:
        receiver, sender = FORK_CONTEXT.Pipe(duplex=False)
        start_time = time.monotonic()
        (self.paths.disk / "workspace" / "result").unlink(missing_ok=True)
        run_lifecycle = partial(work.run_lifecycle, self.paths, step, self.last_confirmed, sender.send)
        with receiver, sender:
            if step.fault in _CONTROLLER_KILL_FAULTS:
                exit_code = self._run_controller_process(step, result, run_lifecycle)
                if exit_code not in (0, -signal.SIGKILL):
                    result.violations.append(f"the controller exited with {exit_code}")
            else:
                with self.injector.schedule_fault(step.fault, self._get_fault_delay(step), None):
                    run_lifecycle()
                self._verify_cleanup_after_stop(step, result)
            result.fault_injected = self.injector.injected
            while receiver.poll():
                kind, text = receiver.recv()
                self._handle_report(kind, text, result)
        if result.confirmed["result"] and step.fault not in ("controller", *FAULTS_DURING_PAUSE):
            elapsed = time.monotonic() - start_time
            self.average_lifecycle_seconds += (elapsed - self.average_lifecycle_seconds) / 4

    def _verify_cleanup_after_stop(self, step: Step, result: StepResult) -> None:
        if not self.engine_stayed_up or step.fault == "replies":
            return
        leaked_resources = self._list_leaked_resources()
        # Another lane may have killed the engine during the listing.
        if leaked_resources and self.engine_stayed_up:
            result.violations.append(f"`stop` leaked {leaked_resources}")

    def _handle_report(self, kind: str, text: str, result: StepResult) -> None:
        expects_success = result.step.fault in ("none", "controller", *FAULTS_DURING_PAUSE) or not result.fault_injected
        if kind == "violation" or (kind == "error" and expects_success and self.engine_stayed_up):
            result.violations.append(text)
        elif kind == "result" and (self.paths.disk / "workspace" / "result").read_text() != text:
            result.violations.append(f"a completed task's file was not copied back: expected content {text!r}")
        else:
            self.last_confirmed[kind] = text
            result.confirmed[kind] += 1

    def _run_batch(self, step: Step, result: StepResult) -> None:
        """Run `orchestrator run` under the fault of `step`, resume it without a fault, and verify its results."""
        tasks_path = self.temp_directory / "tasks.jsonl"
        log_path = self.temp_directory / "run.log"
        run_directory = self.paths.disk / "run"
        results_path = run_directory / RESULTS
        task_ids = lineage.write_tasks(tasks_path, step) if step.evolves else work.write_tasks(tasks_path, step.tasks)
        run_command = partial(work.run_command, self.paths, tasks_path, run_directory, log_path, evolves=step.evolves)
        complete_lines = b""
        for resume_count in range(_MAX_RESUMES + 1):
            is_resume = resume_count > 0
            current_step = replace(step, fault="none") if is_resume else step
            self.engine.wait_until_running()
            exit_code = self._run_controller_process(current_step, result, run_command)
            if not is_resume:
                result.fault_injected = self.injector.injected
            if "Traceback" in log_path.read_text():
                result.violations.append(f"`run` crashed:\n{log_path.read_text()}")
            ledger = results_path.read_bytes() if results_path.exists() else b""
            if not ledger.startswith(complete_lines):
                result.violations.append(f"a resume lost or changed a line of {RESULTS}")
            complete_lines = ledger[: ledger.rfind(b"\n") + 1]
            # Even a successful run is resumed once, which must add no result.
            if is_resume and exit_code in (0, 1):
                break
        self._verify_batch_results(result, run_directory, task_ids, log_path)

    def _verify_batch_results(
        self, result: StepResult, run_directory: Path, task_ids: list[str], log_path: Path
    ) -> None:
        scored_attempts = [attempt for attempt in read_attempts(run_directory) if attempt.outcome.scored]
        scored_ids = [attempt.id for attempt in scored_attempts]
        if sorted(scored_ids) != task_ids:
            result.violations.append(f"scored {scored_ids}, expected each of {task_ids} once:\n{log_path.read_text()}")
        failed_attempts = [attempt for attempt in scored_attempts if attempt.outcome is not Outcome.PASSED]
        if failed_attempts:
            failure = failed_attempts[0]
            result.violations.append(f"a fault was scored as a result: {failure.outcome}, {failure.reason}")
        result.confirmed["scored"] += len(scored_attempts)
        if result.step.evolves:
            unpack_directory = self.temp_directory / "generations"
            result.violations += lineage.find_violations(run_directory, scored_attempts, self.options, unpack_directory)
            result.confirmed["rollback"] += len(lineage.read_rollbacks(run_directory))
            if result.step.fault == "none" and self.engine_stayed_up and not result.confirmed["rollback"]:
                result.violations.append(f"no rollback was recorded:\n{log_path.read_text()}")

    def _list_leaked_resources(self) -> list[str]:
        try:
            return list(leftovers(self.options))
        except EngineError as error:
            return [error.cause]

    def _verify_garbage_collection(self, result: StepResult) -> None:
        def try_collect_garbage() -> bool | None:
            self.engine.wait_until_running()
            try:
                collect_garbage(self.options.state)
            except EngineError:
                return None
            if self._list_leaked_resources() or self._list_container_processes(result):
                return None
            return True

        # If the engine crashes while starting a container, the orphaned launcher exits only after 45 s.
        if not poll(try_collect_garbage, 75):
            leaked_resources = self._list_leaked_resources()
            leaked_processes = self._list_container_processes(result)
            result.violations.append(f"`gc` leaked resources {leaked_resources} and processes {leaked_processes}")
