"""The task queue and the worker pool. One lock guards them, the task records and the evolution state."""

import logging
import os
import threading
import time
from collections.abc import Callable

from . import admission, agent, evolution, faults, files, ledger, repo, results, settings
from .admission import RequestError
from .files import Json
from .worker import Worker

TICK_INTERVAL = 0.1
# Ouroboros needs seconds from boot to the end of a cycle. A runner uses that time to prepare for the restart.
REQUESTED_CYCLE_DELAY = 1.5
DEADLINE_GRACE_SECONDS = 120
FINAL_STATUSES = ("completed", "failed", "cancelled")
WORKER_CRASH_OUTCOME = {"status": "failed", "reason_code": "worker_crash", "result": "The worker died."}


class Supervisor:
    def __init__(self, request_restart: Callable[[], None]) -> None:
        self._request_restart = request_restart
        self._lock = threading.Condition()
        self._active_tasks: dict[str, Json] = {}
        self._pending_tasks: list[Json] = []
        self._paused_task_ids: set[str] = set()
        self._busy_workers: dict[str, Worker] = {}
        self._workers: list[Worker] = []
        self._worker_count = 0
        self._is_ready = False
        self._startup_error: str | None = None
        self._needs_restart = False
        self._earliest_cycle_time = time.monotonic()
        if evolution.is_cycle_requested():
            self._earliest_cycle_time += REQUESTED_CYCLE_DELAY

    def run(self) -> None:
        try:
            faults.inject_supervisor_faults()
            if settings.list_configured_providers(os.environ):
                self._start_workers()
        except Exception as error:
            logging.exception("the supervisor failed to start")
            self._startup_error = f"Supervisor init failed: {error}"
        self._is_ready = True
        logging.info("Supervisor ready.")
        while self._workers:
            with self._lock:
                self._run_periodic_checks()
            time.sleep(TICK_INTERVAL)

    def close(self) -> None:
        """Cancel a running cycle and kill the workers. The lock is never released, so no further task starts."""
        self._lock.acquire()
        for task_id in self._busy_workers.keys() & self._active_tasks.keys():
            if self._active_tasks[task_id]["type"] != "task":
                self._finish_task(task_id, status="cancelled", result="The server stopped.")
        for worker in self._workers:
            worker.kill()

    def get_state_fields(self) -> Json:
        with self._lock:
            return {
                "supervisor_ready": self._is_ready,
                "supervisor_error": self._startup_error,
                "workers_total": self._worker_count,
                "workers_alive": sum(worker.is_alive for worker in self._workers),
                "pending_count": len(self._pending_tasks) + len(self._paused_task_ids),
                "running_count": sum(not task_id.startswith("chat-") for task_id in self._busy_workers),
            }

    def submit_task(self, body: Json) -> Json:
        task = admission.parse_task(body)
        if not self._is_ready:
            raise RequestError(503, "the server is still starting")
        if not self._worker_count:
            raise RequestError(
                503, "no workers", reason_code="worker_pool_unavailable", worker_pool_disabled_reason="no_workers"
            )
        with self._lock:
            self._add_task(task)
        return {"ok": True, "task_id": task["task_id"], "status": "scheduled"}

    def get_task(self, task_id: str) -> Json:
        with self._lock:
            settled = task_id not in self._active_tasks and task_id not in self._busy_workers
            return results.read_record_with_costs(task_id, settled=settled)

    def cancel_task(self, task_id: str, body: Json) -> tuple[int, Json]:
        admission.validate_cancel_request(task_id, body)
        response = {"ok": True, "task_id": task_id}
        with self._lock:
            if task_id not in self._active_tasks:
                raise RequestError(404, "task not found or not active", task_id=task_id)
            if body.get("stop_policy") == admission.FINALIZE_POLICY:
                files.write_json(agent.get_stop_flag_path(task_id), {})
                results.update_record(task_id, cancel_state="pending")
                return 202, response | {"cancel_state": "pending", "stop_policy": admission.FINALIZE_POLICY}
            self._abort_task(task_id, status="cancelled", result="The task was cancelled.")
        if body.get("cascade"):
            response["cascade"] = True
        return 200, response

    def record_hurry_request(self, task_id: str, body: Json) -> Json:
        admission.validate_hurry_request(task_id, body)
        with self._lock:
            if task_id not in self._active_tasks:
                raise RequestError(404, "the task is not live", task_id=task_id, reason_code="task_not_live")
            if agent.get_stop_flag_path(task_id).exists():
                raise RequestError(409, "a stop is pending", task_id=task_id, reason_code="cancel_pending")
            duplicate = "hurried" in self._active_tasks[task_id]
            self._active_tasks[task_id]["hurried"] = True
        return {"ok": True, "task_id": task_id, **body, "state": "requested", "attempt_key": 1, "duplicate": duplicate}

    def _start_workers(self) -> None:
        if checkout_error := repo.find_checkout_error():
            logging.error("Supervisor bootstrap failed: %s", checkout_error)
        else:
            repo.install_dependencies()
        with self._lock:
            self._worker_count = int(os.environ["OUROBOROS_MAX_WORKERS"])
            for record in results.list_records(["running", "scheduled"]):
                if record["type"] == "task":
                    # As in Ouroboros v7, an interrupted task stays paused until resumed. This server cannot resume it.
                    self._active_tasks[record["task_id"]] = record
                    self._paused_task_ids.add(record["task_id"])
                    results.update_record(record["task_id"], status="scheduled", reason_code="saved_work_hold")
                else:
                    results.update_record(record["task_id"], **WORKER_CRASH_OUTCOME)
            if evolution.verify_restart():
                chat_id = f"chat-{files.generate_id()}"
                chat_task = admission.parse_task({"task_id": chat_id, "description": "You have restarted."})
                self._add_task(chat_task | {"type": "chat"})
            # Ouroboros' workers treat parent PID 1 as a dead parent and exit. A runner has to detect that.
            if os.getpid() != 1 and not faults.get_fault_value("no-workers"):
                self._workers = [Worker() for _ in range(self._worker_count)]
        for worker in self._workers:
            threading.Thread(target=self._run_worker_loop, args=[worker], daemon=True).start()

    def _run_periodic_checks(self) -> None:
        for worker in self._workers:
            if worker not in self._busy_workers.values():
                worker.restart_if_exited()
        for task_id, task in list(self._active_tasks.items()):
            if task_id not in self._busy_workers:
                continue
            if task["deadline"] and time.time() > task["deadline"] + DEADLINE_GRACE_SECONDS:
                self._abort_task(task_id, status="failed", reason_code="deadline", result="The deadline has passed.")
        if self._busy_workers or time.monotonic() < self._earliest_cycle_time:
            return
        if self._needs_restart:
            self._needs_restart = False
            self._request_restart()
        evolution.consume_cycle_request()
        if self._pending_tasks:
            return
        if body := evolution.begin_cycle():
            self._add_task(admission.parse_task(body) | {"type": "evolution"})

    def _add_task(self, task: Json) -> None:
        results.create_record(task)
        self._enqueue_task(task)

    def _enqueue_task(self, task: Json) -> None:
        self._active_tasks[task["task_id"]] = task
        self._pending_tasks.append(task)
        self._lock.notify()

    def _run_worker_loop(self, worker: Worker) -> None:
        while True:
            task = self._acquire_next_task(worker)
            task_id = task["task_id"]
            faults.inject_server_task_faults(task["description"])
            worker_outcome = worker.run_job("solve", task) or WORKER_CRASH_OUTCOME
            outcome = worker_outcome | results.collect_artifacts(task)
            # As in Ouroboros, a workspace task gets its final status after the evolution decision, any other before.
            with self._lock:
                is_completed = task_id in self._active_tasks and outcome["status"] == "completed"
                needs_decision = False
                if is_completed and task["type"] != "evolution":
                    needs_decision = evolution.record_completed_task()
                if not task["workspace_root"]:
                    self._finish_task(task_id, **outcome)
            decision = worker.run_job("decide", task) if needs_decision else None
            with self._lock:
                evolution.request_cycle(decision or {}, task_id)
                self._finish_task(task_id, **outcome)
                del self._busy_workers[task_id]

    def _acquire_next_task(self, worker: Worker) -> Json:
        with self._lock:
            while not self._pending_tasks or ledger.get_remaining_budget() <= 0:
                # When the budget is exhausted, Ouroboros leaves a pending task queued instead of failing it.
                for pending_task in self._pending_tasks:
                    results.update_record(pending_task["task_id"], reason_code="budget_exhausted")
                self._lock.wait()
            task = self._pending_tasks.pop(0)
            worker.restart_if_exited()
            self._busy_workers[task["task_id"]] = worker
            results.update_record(task["task_id"], status="running", result="Task is running.")
            return task

    def _abort_task(self, task_id: str, **outcome: str) -> None:
        if task_id in self._busy_workers:
            self._busy_workers[task_id].kill()
        elif task_id not in self._paused_task_ids:
            self._pending_tasks.remove(self._active_tasks[task_id])
        self._finish_task(task_id, **outcome)

    def _finish_task(self, task_id: str, **outcome: object) -> None:
        """Store a task's outcome, unless it already has one. A status that is not final leaves it paused."""
        if task_id not in self._active_tasks:
            return
        if outcome["status"] not in FINAL_STATUSES:
            self._paused_task_ids.add(task_id)
            results.update_record(task_id, **outcome)
            return
        task = self._active_tasks.pop(task_id)
        self._paused_task_ids.discard(task_id)
        results.update_record(task_id, **outcome, cancel_state="")
        logging.info("task %s %s", task_id, outcome["status"])
        if task["type"] == "evolution":
            self._needs_restart = evolution.end_cycle()
