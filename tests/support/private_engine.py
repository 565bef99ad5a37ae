"""A Docker engine of a test's own, which may be killed. It needs root.

It has its own network, mount and process namespaces, its own containerd, and its state in memory. All of it ends with
the `with` block, or with the process that entered it.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import docker

from orchestrator.engine.connection import connect
from orchestrator.waiting import poll

# Process 1 of the namespaces. It starts each daemon again whenever that dies, unless the file `down` is there.
_KEEPER = """
set -e
mount -t tmpfs tmpfs /run
mount --make-shared /run
ip link set lo up
echo '{}' >/run/daemon.json
printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\\n' >/run/containerd.toml
keep() {
    name=$1
    shift
    while :; do
        while [ -e down ]; do sleep 0.05; done
        rm -f /run/docker.pid
        "$@" >>$name.log 2>&1 &
        echo $! >$name.pid
        wait $! 2>/dev/null || sleep 0.1
    done
}
keep containerd containerd --config /run/containerd.toml --root /run/containerd-root --state /run/containerd &
keep dockerd dockerd --config-file /run/daemon.json --containerd /run/containerd/containerd.sock \\
    --data-root /run/docker-root --exec-root /run/docker --pidfile /run/docker.pid --host "unix://$PWD/engine.sock" \\
    --cgroup-parent "/$1" --exec-opt native.cgroupdriver=cgroupfs --iptables=false --log-level warn &
exec 3<&0
cat <&3 &
wait $!
"""


def _with_ancestors(images):
    """The tags of some images of the machine's engine, and of all that they were built on."""
    tags = set()
    for image in images:
        while image:
            found = connect().api.inspect_image(image)
            tags.update(found["RepoTags"] or [found["Id"]])
            image = found.get("Parent")
    return sorted(tags)


def answers(url):
    with contextlib.suppress(docker.errors.DockerException, OSError), docker.APIClient(url, "1.41", 5) as api:
        return api.ping()
    return None


class PrivateEngine:
    """`images` are copied from the machine's engine. Ports are published on this engine's own loopback, so start
    whatever uses it with `enter` before the command, and with `env`."""

    def __init__(self, images=()):
        self._images = images

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # Not under pytest's folder: the path of a socket must be short.
            self.folder = Path(tempfile.mkdtemp(prefix="engine-"))
            stack.callback(shutil.rmtree, self.folder)
            stack.callback(self._remove_cgroups)
            namespaces = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
            self._keeper = stack.enter_context(
                subprocess.Popen(
                    ["unshare", *namespaces, "sh", "-c", _KEEPER, "keeper", self.folder.name],
                    cwd=self.folder,
                    stdin=subprocess.PIPE,
                    start_new_session=True,
                )
            )
            self.url = f"unix://{self.folder}/engine.sock"
            self.revive()
            self.load(self._images)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def env(self):
        others = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")}
        return others | {"DOCKER_HOST": self.url}

    @property
    def enter(self):
        of = f"/proc/{self._keeper.pid}/ns"
        return [
            "nsenter",
            f"--net={of}/net",
            f"--mount={of}/mnt",
            f"--pid={of}/pid_for_children",
            f"--wdns={Path.cwd()}",
        ]

    def load(self, images):
        if tags := _with_ancestors(images):
            with subprocess.Popen(["docker", "save", *tags], stdout=subprocess.PIPE) as save:
                subprocess.run(["docker", "load"], stdin=save.stdout, env=self.env, check=True, capture_output=True)

    def link(self):
        """Join its network to ours by a cable that leads nowhere else. Returns our address and its address."""
        # 198.18.0.0/15 is set aside for tests of networks.
        net, name = f"198.18.{secrets.randbelow(256)}", f"veth{secrets.token_hex(4)}"
        first = 4 * secrets.randbelow(64)
        ours, theirs = f"{net}.{first + 1}", f"{net}.{first + 2}"
        up = "ip address add {1}/30 dev {0} && ip link set {0} up"
        cable = f"ip link add {name} type veth peer name cable netns {self._keeper.pid}"
        subprocess.run(["sh", "-c", f"{cable} && {up.format(name, ours)}"], check=True)
        subprocess.run([*self.enter, "sh", "-c", up.format("cable", theirs)], check=True)
        return ours, theirs

    def kill(self):
        """SIGKILL the daemon, which stays down until `revive`. As after a real crash, its containers run on."""
        (self.folder / "down").touch()
        pid = (self.folder / "dockerd.pid").read_text().strip()
        subprocess.run([*self.enter, "sh", "-c", f"kill -KILL {pid}"], check=True)

    def revive(self):
        (self.folder / "down").unlink(missing_ok=True)
        if not poll(lambda: answers(self.url) or self._keeper.poll(), 90) or self._keeper.poll() is not None:
            logs = "".join(log.read_text()[-2000:] for log in self.folder.glob("*.log"))
            raise RuntimeError(f"the private engine did not start; it needs root, dockerd and containerd\n{logs}")

    def _remove_cgroups(self):
        root = Path("/sys/fs/cgroup")
        for top in root / self.folder.name, *root.glob(f"*/{self.folder.name}"):
            for folder, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
