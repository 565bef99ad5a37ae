"""The ways to start a new server, behind one interface, and helpers for the scripts that compare them."""

import io
import json
import os
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import click
import docker
import requests
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import HttpWaitStrategy

from orchestrator.image.assets import ASSETS
from orchestrator.image.package_index import host_settings
from orchestrator.ouroboros.api.client import FINAL
from orchestrator.ouroboros.api.state import supervisor_state_is_ready
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.ouroboros.policy.providers import BUILT_IN, credential_names, provider_table
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.waiting import poll

# The Ryuk reaper needs an image pull. Disabling it can only make testcontainers faster.
testcontainers_config.ryuk_disabled = True
PORT = 8765
FAST_POLL_INTERVAL = 0.02
POLL_TIMEOUT = 60
SERVER_ENV = {
    "OUROBOROS_REPO_DIR": "/repo",
    "OUROBOROS_DATA_DIR": "/data",
    "OUROBOROS_SERVER_HOST": "0.0.0.0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
_PROVIDER_HOSTS = {
    urlsplit(url).hostname for row in BUILT_IN for url in (row.base_url, row.token_url, *row.variants.values())
}
_OTHER_HOSTS = {
    "clawhub.ai",
    "gigachat.devices.sberbank.ru",
    "github.com",
    "api.github.com",
    "raw.githubusercontent.com",
    "openaipublic.blob.core.windows.net",
}
# A peer has network access. Its server's requests to these hosts must fail immediately, as they do in a sandbox.
BLOCKED_HOSTS = dict.fromkeys(sorted((_PROVIDER_HOSTS | _OTHER_HOSTS) - {None, "127.0.0.1"}), "127.0.0.1")
PLAIN_DOCKERFILE = """\
FROM {base}
COPY host /host
COPY repo/{requirements} /requirements.txt
RUN . /host/host.env && python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -r /requirements.txt
COPY repo /repo
"""
engine = docker.from_env()


class ServerStalledError(Exception):
    """A peer's server made no progress within `POLL_TIMEOUT`."""


@dataclass(frozen=True)
class PeerConfig:
    """A peer's image, the shell commands that run before its server, and its poll interval (None for the default)."""

    image: str
    boot_script: str
    poll_interval: float | None

    @classmethod
    def make_default(cls, image):
        return cls(image, "", None)

    @classmethod
    def make_tuned(cls, image):
        boot_script = "sh /data/repo.sh enter; mkdir -p /run/private; echo $$ >/run/private/server.pid; "
        return cls(image, boot_script, FAST_POLL_INTERVAL)

    @property
    def command(self):
        return ["sh", "-c", f"{self.boot_script}cd /repo; PATH=/opt/venv/bin:$PATH exec python server.py"]


def build_plain_image(checkout, base_image, tag):
    """Build `tag` from a conventional Dockerfile, which installs the lock file and then copies `checkout`."""
    requirements = next(name for name in LAYOUT.requirements if (checkout / name).exists())
    files = {f"host/{name}": content for name, content in host_settings("/host").items()}
    files["Dockerfile"] = PLAIN_DOCKERFILE.format(base=base_image, requirements=requirements).encode()
    with tempfile.TemporaryFile() as context:
        with tarfile.open(fileobj=context, mode="w") as tar:
            tar.add(checkout, "repo")
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        context.seek(0)
        engine.images.build(fileobj=context, custom_context=True, tag=tag, network_mode="host", rm=True)
    return tag


def _wait_until(probe, poll_interval):
    result = poll(probe, POLL_TIMEOUT, shortest=poll_interval, longest=poll_interval)
    if not result:
        raise ServerStalledError(f"polling the server timed out after {POLL_TIMEOUT} s")
    return result


def _get_json(url):
    try:
        return requests.get(url, timeout=10).json()
    except requests.RequestException:
        return {}


def _wait_until_ready(url, poll_interval):
    def check_ready():
        state = _get_json(f"{url}/api/state")
        return supervisor_state_is_ready(state) or None

    _wait_until(check_ready, poll_interval)


@dataclass
class PeerServer:
    """A ready server that a peer has started. It sees the host's `shared_directory` at `mount_path`."""

    url: str
    shared_directory: Path
    mount_path: str
    list_pids: object
    poll_interval: float = 0.1

    def run_task(self, description, workspace=None):
        """Submit a task, wait until it ends, and return its status."""
        body = {"description": description, "memory_mode": "forked", "timeout_sec": 1800}
        if workspace:
            shutil.copytree(workspace, self.shared_directory / "workspace")
            body["workspace_root"] = f"{self.mount_path}/workspace"
        task_id = requests.post(f"{self.url}/api/tasks", json=body).json()["task_id"]

        def get_final_status():
            status = _get_json(f"{self.url}/api/tasks/{task_id}").get("status")
            return status if status in FINAL else None

        return _wait_until(get_final_status, self.poll_interval)


@dataclass
class OrchestratorServer:
    """Adapts an `IsolatedServer` to the interface of `PeerServer`."""

    server: IsolatedServer

    def run_task(self, description, workspace=None):
        task_id = self.server.submit(description, workspace_root=workspace or "")
        return self.server.wait_task(task_id)["status"]

    def list_pids(self):
        containers = self.server.handle.containers.values()
        return [pid for container in containers for pid in _list_container_pids(container.name)]


def _list_container_pids(container):
    return [row[1] for row in engine.api.top(container)["Processes"]]


@contextmanager
def _create_server_directories(settings):
    with tempfile.TemporaryDirectory() as temp_directory:
        data_root = Path(temp_directory, "data")
        shared_directory = Path(temp_directory, "shared")
        (data_root / ".orchestrator").mkdir(parents=True)
        shared_directory.mkdir()
        (data_root / "settings.json").write_text(json.dumps(settings))
        shutil.copy(ASSETS / "runtime/repo.sh", data_root)
        yield data_root, shared_directory


@contextmanager
def start_with_orchestrator(make_server):
    with make_server() as server:
        yield OrchestratorServer(server)


@contextmanager
def start_with_testcontainers(config, settings):
    with _create_server_directories(settings) as (data_root, shared_directory):
        wait_strategy = HttpWaitStrategy(PORT, "/api/state").for_response_predicate(
            lambda text: supervisor_state_is_ready(json.loads(text))
        )
        container = DockerContainer(
            config.image,
            command=config.command,
            env=dict(SERVER_ENV),
            init=True,
            user=os.getuid(),
            extra_hosts=BLOCKED_HOSTS,
        )
        if config.poll_interval:
            wait_strategy = wait_strategy.with_poll_interval(config.poll_interval)
        container.with_exposed_ports(PORT)
        container.waiting_for(wait_strategy)
        container.with_volume_mapping(data_root, "/data", "rw")
        container.with_volume_mapping(shared_directory, "/shared", "rw")
        with container:
            url = f"http://127.0.0.1:{container.get_exposed_port(PORT)}"
            yield PeerServer(
                url, shared_directory, "/shared", lambda: _list_container_pids(container.get_wrapped_container().id)
            )


def check_with_testcontainers(config, workspace, check):
    """Run the command `check` on `workspace` in a new container, and return its exit status and output."""
    command = ["sh", "-c", f"cd /workspace; PATH=/opt/venv/bin:$PATH {check}"]
    container = DockerContainer(config.image, command=command, user=os.getuid(), network_mode="none")
    with container.with_volume_mapping(workspace, "/workspace", "rw"):
        status = container.get_wrapped_container().wait()["StatusCode"]
        return status, container.get_wrapped_container().logs().decode(errors="replace")


@contextmanager
def start_with_compose(config, settings):
    with _create_server_directories(settings) as (data_root, shared_directory):
        health_command = f"curl -sf 127.0.0.1:{PORT}/api/state | grep -q 'supervisor_ready.: *true'"
        name = f"bench-{data_root.parent.name.replace('_', '')}-0"
        service = {
            "image": config.image,
            "container_name": name,
            "command": [part.replace("$", "$$") for part in config.command],
            "environment": SERVER_ENV,
            "init": True,
            "user": str(os.getuid()),
            "network_mode": "bridge",
            "extra_hosts": BLOCKED_HOSTS,
            "ports": [f"127.0.0.1::{PORT}"],
            "volumes": [f"{data_root}:/data", f"{shared_directory}:/shared"],
            # Each health check is a `docker exec`; more than ten a second would slow the boot.
            "healthcheck": {
                "test": health_command,
                "interval": "100ms" if config.poll_interval else "1s",
                "retries": 3000,
            },
        }
        (data_root.parent / "compose.yaml").write_text(json.dumps({"services": {"server": service}}))

        def run_compose(*arguments):
            subprocess.run(
                ["docker", "compose", "-p", name, *arguments], cwd=data_root.parent, check=True, capture_output=True
            )

        try:
            run_compose("up", "--wait")
            url = f"http://127.0.0.1:{engine.api.port(name, PORT)[0]['HostPort']}"
            yield PeerServer(url, shared_directory, "/shared", lambda: _list_container_pids(name))
        finally:
            run_compose("down")


@contextmanager
def start_with_engine_api(config, settings, *, graceful=False):
    api = engine.api
    with _create_server_directories(settings) as (data_root, shared_directory):
        host_config = api.create_host_config(
            init=True,
            port_bindings={PORT: ("127.0.0.1",)},
            binds=[f"{data_root}:/data", f"{shared_directory}:/shared"],
            extra_hosts=BLOCKED_HOSTS,
        )
        container = api.create_container(
            config.image,
            config.command,
            environment=SERVER_ENV,
            ports=[PORT],
            host_config=host_config,
            user=os.getuid(),
        )["Id"]
        try:
            api.start(container)
            url = f"http://127.0.0.1:{api.port(container, PORT)[0]['HostPort']}"
            _wait_until_ready(url, FAST_POLL_INTERVAL)
            yield PeerServer(url, shared_directory, "/shared", lambda: _list_container_pids(container))
            if graceful:
                api.kill(container, "TERM")
                api.wait(container)
        finally:
            api.remove_container(container, force=True)


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _list_process_tree(pid):
    pgrep = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    pids = [pid]
    for child_pid in pgrep.stdout.split():
        pids += _list_process_tree(child_pid)
    return pids


@contextmanager
def start_host_process(checkout, python, settings, *, fast):
    """Clone and start like the upstream runner. Unless `fast`, poll readiness every 2 s and a task every 3 s."""
    with ExitStack() as stack:
        data_root, shared_directory = stack.enter_context(_create_server_directories(settings))
        clone = data_root.parent / "clone"
        port = _find_free_port()
        subprocess.run(["git", "clone", "-q", "--no-hardlinks", checkout, clone], check=True)
        env = SERVER_ENV | {
            "OUROBOROS_REPO_DIR": clone,
            "OUROBOROS_DATA_DIR": data_root,
            "OUROBOROS_SERVER_HOST": "127.0.0.1",
            "OUROBOROS_SERVER_PORT": str(port),
            "OUROBOROS_HOST_SERVICE_PORT": str(_find_free_port()),
            "HOME": data_root.parent,
            "PATH": os.environ["PATH"],
        }
        redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([python, "server.py"], cwd=clone, env=env, start_new_session=True, **redirects)
        stack.callback(process.wait)
        stack.callback(os.killpg, process.pid, signal.SIGTERM)
        url = f"http://127.0.0.1:{port}"
        _wait_until_ready(url, FAST_POLL_INTERVAL if fast else 2)
        yield PeerServer(
            url, shared_directory, str(shared_directory), lambda: _list_process_tree(process.pid), 0.1 if fast else 3
        )


@contextmanager
def forward_model_to_bridge(model, image):
    """Expose `model` on the default bridge through socat, like a remote provider, and yield the settings for it."""
    with ExitStack() as stack:
        socket_directory = stack.enter_context(tempfile.TemporaryDirectory())
        addresses_by_network = {
            "host": ["UNIX-LISTEN:/link/model,fork", f"TCP:127.0.0.1:{model.port},nodelay"],
            "bridge": ["TCP-LISTEN:80,fork,reuseaddr,nodelay", "UNIX-CONNECT:/link/model"],
        }
        for network, addresses in addresses_by_network.items():
            container = engine.containers.run(
                image,
                ["socat", "-b65536", *addresses],
                network_mode=network,
                volumes=[f"{socket_directory}:/link"],
                detach=True,
            )
            stack.callback(container.remove, force=True)
        container.reload()
        time.sleep(0.2)
        address = container.attrs["NetworkSettings"]["Networks"]["bridge"]["IPAddress"]
        yield model.settings() | {"OPENAI_COMPATIBLE_BASE_URL": f"http://{address}/v1"}


def get_clean_environment():
    """Return `os.environ` without the credentials and settings that would affect only some contenders."""
    credentials = credential_names(provider_table())
    setting_prefixes = ("OUROBOROS_", "ORCHESTRATOR_", "TOTAL_BUDGET", "PYTHONPATH")
    return {
        name: value
        for name, value in os.environ.items()
        if name not in credentials and not name.startswith(setting_prefixes)
    }


@dataclass(frozen=True)
class Installation:
    """The command `orchestrator` of any release, with a directory for its state and its runs."""

    command: Path
    directory: Path

    @property
    def env(self):
        return get_clean_environment() | {"ORCHESTRATOR_HOME": str(self.directory / "home")}

    def run_batch(self, *arguments):
        """Run `orchestrator run` with `arguments` in a new run directory, and return its records."""
        run_directory = self.directory / uuid.uuid4().hex
        run_command([self.command, "run", *arguments, "--out", run_directory], self.env)
        lines = (run_directory / "results.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


def run_command(command, env):
    argv = [str(argument) for argument in command]
    process = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        output_tail = (process.stdout + process.stderr)[-4000:]
        raise click.ClickException(f"{command[0]} exited with {process.returncode}:\n{output_tail}")


def require_all_passed(name, records, task_count):
    passed_ids = {record["id"] for record in records if record["outcome"] == "passed"}
    if len(passed_ids) != task_count:
        failures = [(record["outcome"], record.get("reason")) for record in records if record["outcome"] != "passed"]
        raise click.ClickException(f"{name} passed {len(passed_ids)} of {task_count} tasks: {failures}")
