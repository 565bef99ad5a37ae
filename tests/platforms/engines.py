"""Runs tests on another kind of engine: `python -m tests.platforms.engines KIND [PYTEST ARGUMENT...]`, as root.

The engine and the tests get network, mount and process namespaces of their own, so the machine's engine and networks
are not touched. The images come from the machine's engine. The programs come from PATH; on Debian, install
`podman rootlesskit slirp4netns uidmap`.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from orchestrator.demo import reference_clone
from orchestrator.image import transfer
from orchestrator.image.clone.source import open_source
from orchestrator.options import SandboxOptions
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.waiting import poll
from tests.platforms.runtime import ENV, FOLDERS, PROJECT, PYTHON
from tests.support.private_engine import answers

_DOCKER = "--config-file=$HOME/daemon.json --data-root=$HOME/engine --host=$DOCKER_HOST"
_PODMAN = (
    "podman --root=$HOME/engine --storage-driver=overlay --runtime=runc --cgroup-manager=cgroupfs"
    " system service --time=0 $DOCKER_HOST"
)
KINDS = {
    "docker": f"dockerd {_DOCKER}",
    "docker-rootless": f"dockerd-rootless.sh {_DOCKER}",
    "podman": _PODMAN,
    "podman-rootless": _PODMAN,
}
_TESTS = ["tests/conformance", "tests/platforms/test_any_engine.py"]
_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
# What a desktop's own set-up gives a user: subordinate ids, a runtime folder, and the device that slirp4netns needs.
_SET_UP = """
mount --make-rshared /
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /var/lib
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
echo nobody:200000:65536 >/run/subids
mount --bind /run/subids /etc/subuid
mount --bind /run/subids /etc/subgid
mknod -m 666 /run/tun c 10 200
mount --bind /run/tun /dev/net/tun
install -d -m 700 -o "$(stat -c %u $HOME)" $XDG_RUNTIME_DIR
"""
# In containerd's store the base has another id, so the images would have to be built again, with no network.
_DOCKER_SETTINGS = '{"features": {"containerd-snapshotter": false}}'
# Podman's defaults may be more than this machine allows.
_PODMAN_SETTINGS = '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n'


@contextmanager
def engine(kind, archive, daemon_json=_DOCKER_SETTINGS):
    """Yields the words that run a command beside the engine, as its user, in the project."""
    as_user = _NOBODY if kind.endswith("rootless") else []
    with tempfile.TemporaryDirectory(prefix="engine-") as home:
        Path(home, "daemon.json").write_text(daemon_json)
        Path(home, "containers.conf").write_text(_PODMAN_SETTINGS)
        subprocess.run(["chown", "nobody:nogroup" if as_user else "root", home], check=True)
        env = {
            "PATH": f"{os.environ['PATH']}:/usr/share/docker.io/contrib",
            "HOME": home,
            "CONTAINERS_CONF": f"{home}/containers.conf",
            "TMPDIR": home,
            "XDG_RUNTIME_DIR": "/run/user/engine",
            "DOCKER_HOST": f"unix://{home}/engine.sock",
        }
        lend = "".join(f"mount --mkdir --bind -o ro {shlex.quote(ours)} {at}\n" for at, ours in FOLDERS.items())
        # The shell stays as process 1, to collect orphans: a container cannot end while one of its own is a zombie.
        script = f"{_SET_UP}{lend}{shlex.join(as_user)} {KINDS[kind]} >$HOME/engine.log 2>&1 &\ncat; exit"
        namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with subprocess.Popen([*namespaces, "bash", "-ec", script], stdin=subprocess.PIPE, env=env, cwd="/") as keeper:
            if not poll(lambda: answers(env["DOCKER_HOST"]), 60):
                raise RuntimeError(f"{kind} did not start:\n{Path(home, 'engine.log').read_text()[-3000:]}")
            of = f"/proc/{keeper.pid}/ns"
            enter = ["nsenter", f"--net={of}/net", f"--mount={of}/mnt", f"--pid={of}/pid_for_children", *as_user]
            enter += ["env", "-i", f"--chdir={PROJECT}", *(f"{name}={value}" for name, value in (env | ENV).items())]
            load = "from orchestrator.cli.main import main; main()"
            subprocess.run([*enter, PYTHON, "-c", load, "image", "load", archive], check=True)
            yield enter


def save_images(folder):
    """The reference server's images, and the egress proxy's, in a file that any user can read."""
    folder.chmod(0o755)
    with open_source(reference_clone(folder / "clone")) as source:
        transfer.save(transfer.build_all(source, SandboxOptions(egress="open"), LAYOUT), folder / "images.tar")
    return folder / "images.tar"


def main(kind, *arguments):
    no_cgroups = kind.endswith("rootless") and not Path("/sys/fs/cgroup/cgroup.controllers").exists()
    plugins = ["-p", "no:cacheprovider", *(["-p", "tests.platforms.waive"] if no_cgroups else [])]
    with tempfile.TemporaryDirectory() as folder, engine(kind, save_images(Path(folder))) as enter:
        return subprocess.call([*enter, PYTHON, "-m", "pytest", *plugins, *(arguments or _TESTS)])


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in KINDS:
        sys.exit(f"{__doc__}\nKIND is one of {', '.join(KINDS)}.")
    sys.exit(main(*sys.argv[1:]))
