"""The server's main loop: boot, then handle `/restart`, `/panic` and SIGTERM."""

import logging
import os
import queue
import signal
import socket
import sys
import threading
import time

from . import evolution, faults, files, owner, settings
from .api import ApiServer
from .supervisor import Supervisor

# Long enough for a polling runner to get a connection refused, as it does while Ouroboros restarts.
RESTART_DOWNTIME_SECONDS = 0.3


def main() -> None:
    log_directory = files.DATA_ROOT / "logs"
    for directory in (files.STATE_DIRECTORY, files.RESULTS_DIRECTORY, log_directory):
        directory.mkdir(parents=True, exist_ok=True)
    handlers: list[logging.Handler] = [logging.StreamHandler(), logging.FileHandler(log_directory / "server.log")]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)
    settings.export_settings()
    owner.initialize_state()
    files.log_event("server_boot")

    commands: queue.SimpleQueue[str] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda *_: commands.put("SIGTERM"))
    faults.inject_boot_faults()
    supervisor = Supervisor(request_restart=lambda: commands.put("/restart"))
    host = os.environ.get("OUROBOROS_SERVER_HOST", "127.0.0.1")
    requested_port = int(os.environ.get("OUROBOROS_SERVER_PORT", "8765"))
    api = ApiServer((host, requested_port), supervisor, commands.put)
    bound_port = str(api.server_address[1])
    os.environ["OUROBOROS_SERVER_PORT"] = bound_port
    (files.STATE_DIRECTORY / "server_port").write_text(bound_port)
    logging.info("Starting Ouroboros server (reference) on %s:%s", host, bound_port)
    for target in (api.serve_forever, supervisor.run):
        threading.Thread(target=target, daemon=True).start()

    while True:
        match commands.get():
            case "SIGTERM":
                supervisor.close()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            case "/panic":
                supervisor.close()
                os._exit(99)
            case "/restart" if evolution.prepare_restart():
                supervisor.close()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                # A SIGTERM that was queued during the shutdown would be lost at `execv`.
                queued_commands = [commands.get() for _ in range(commands.qsize())]
                if "SIGTERM" in queued_commands:
                    signal.raise_signal(signal.SIGTERM)
                _restart_process(api)


def _restart_process(api: ApiServer) -> None:
    logging.info("restarting")
    if settings.is_enabled("OUROBOROS_MANAGED_BY_LAUNCHER"):
        os._exit(42)
    threading.Thread(target=api.shutdown, daemon=True).start()
    api.socket.shutdown(socket.SHUT_RDWR)
    time.sleep(RESTART_DOWNTIME_SECONDS)
    os.execv(sys.executable, [sys.executable, *sys.argv])
