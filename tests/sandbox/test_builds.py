"""Builds and tags, on a mock engine."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from orchestrator.engine.connection import NoAnswer
from orchestrator.engine.containers import Container, ContainerState
from orchestrator.errors import BuildError
from orchestrator.image import layer
from orchestrator.image.build import pins_every_version
from orchestrator.image.layer import Layer
from orchestrator.options import State


class MockBuild(Container):
    """Its log is cut at once. It runs for `seconds` on a clock of its own, and is then in the state `end`."""

    def __init__(self, seconds, end, cut):
        vars(self).update(left=seconds, end=end, cut=cut)

    def follow(self, tail=None):
        yield b"Collecting"
        if self.cut:
            raise self.cut

    def logs(self, tail=None):
        return b"Looking in https://me:password@index.example"

    def wait(self, seconds):
        vars(self)["left"] -= seconds
        return self.left <= 0

    def state(self):
        return self.end if self.left <= 0 else ContainerState("running", 0)

    def create(self, plan):
        pass

    def attach(self):
        return SimpleNamespace(send=len, close=list)

    def start(self):
        pass

    def remove(self):
        pass


@pytest.mark.parametrize("cut", [None, NoAnswer("cut")])
@pytest.mark.parametrize(
    ("seconds", "end", "fault"),
    [
        (600, ContainerState("exited", 0), None),
        (600, ContainerState("exited", 1), "exit 1"),
        (600, ContainerState("missing"), "cut short"),
        (600, ContainerState("dead", 0), "cut short"),
        (0, ContainerState("created", 0), "cut short"),
        (10**6, ContainerState("exited", 0), "did not end within 7200 s"),
    ],
)
def test_w10_a_build_is_cached_only_once_it_has_ended_well(tmp_path, monkeypatch, cut, seconds, end, fault):
    build, saved = MockBuild(seconds, end, cut), []
    monkeypatch.setattr(
        layer, "temporary_container", lambda *_: nullcontext((SimpleNamespace(path=tmp_path, labels={}), build))
    )
    monkeypatch.setattr(layer.images, "commit", lambda container, *_: saved.append(container.state()))
    monkeypatch.setattr(Layer, "tag", "orchestrator-base:mock")

    with pytest.raises(BuildError, match=fault) if fault else nullcontext() as raised:
        Layer("base", "parent")._build(State(home=tmp_path), "parent")

    assert saved == ([] if fault else [end])
    assert not raised or "https://index.example" in str(raised.value)


BASE = {"RootFS": {"Layers": ["sha256:a", "sha256:b"]}, "Os": "linux", "Architecture": "amd64"}
CONFIG = {"Env": ["PATH=/bin"], "Cmd": ["python3"]}
CLASSIC = {**CONFIG, "Hostname": "", "User": "", "Entrypoint": None, "Volumes": None, "Image": "sha256:c", "Tty": False}


class MockEngine:
    def __init__(self, inspected):
        self.api = SimpleNamespace(inspect_image=lambda name: BASE | {"Id": name, "Config": CONFIG} | inspected)


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ({"Descriptor": {"mediaType": "application/vnd.oci.image.manifest.v1+json"}}, True),
        ({"Config": CLASSIC, "GraphDriver": {"Name": "overlay2"}}, True),
        ({"RootFS": {"Layers": ["sha256:b", "sha256:a"]}}, False),
        ({"Config": CONFIG | {"Env": ["PATH=/usr/bin"]}}, False),
        ({"Config": CONFIG | {"User": "nobody"}}, False),
        ({"Config": None}, False),
        ({"Architecture": "arm64"}, False),
    ],
)
def test_p1_tags_follow_the_layers_and_config_of_the_base_and_not_its_id(monkeypatch, other, same):
    def tags(image_id, inspected):
        monkeypatch.setattr(layer, "connect", lambda: MockEngine(inspected))
        return [each.tag for each in Layer("dependencies", Layer("base", image_id)).ancestry]

    pushed, pulled = tags("sha256:index", {}), tags("sha256:one-platform", other)

    assert [one == two for one, two in zip(pushed, pulled, strict=True)] == [same, same]


@pytest.mark.parametrize(
    ("text", "pinned"),
    [
        ("", True),
        ("\ufeff# a comment\r\nA_b.c == 1.0.post1+cpu  # why\r\n", True),
        ("a[x, y]==1!2 ; python_version < '3.12' \\\n    --hash=sha256:00\n-r more.txt\n-c less.txt", True),
        ("a", False),
        ("a>=1", False),
        ("a==1.*", False),
        ("a==1,!=1.1", False),
        ("a @ https://example.org/a.whl", False),
        ("-e .", False),
        ("-r https://example.org/more.txt", False),
        ("--index-url https://example.org\na==1", False),
        ("--no-binary a\na==1", False),
        ("a==1 --config-settings x=y", False),
    ],
)
def test_only_a_file_that_leaves_no_choice_is_a_lock_file(text, pinned):
    assert pins_every_version(text.encode()) is pinned
