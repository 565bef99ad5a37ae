import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.demo import commit_all
from orchestrator.engine import images
from orchestrator.engine.connection import connect
from orchestrator.engine.containers import remove_volume
from orchestrator.engine.host import Host
from orchestrator.errors import BuildError, LimitReached
from orchestrator.files.git import git, git_lines
from orchestrator.image import volume
from orchestrator.image.build import build_image, helper_images
from orchestrator.image.layer import Layer
from orchestrator.image.prune import prune_images
from orchestrator.image.volume import SharedFiles, Volume
from orchestrator.network.route import Route
from orchestrator.sandbox.commands import run_once
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox
from orchestrator.waiting import poll
from tests.support.engine import leftovers
from tests.support.index import make_wheel, package_index

SERVE = ["python", "-m", "http.server", "8000"]
CERTIFI = {"certifi/__init__.py": "", "certifi/cacert.pem": "# a public authority\n" * 100}


@pytest.fixture
def repo(tmp_path):
    """A repository that no engine has an image of."""
    folder = tmp_path / "repo"
    folder.mkdir()
    for text in "first", uuid.uuid4().hex:
        (folder / "app.py").write_text(f"NAME = {text!r}\n")
        commit_all(folder, text)
    return folder


@pytest.fixture
def built(monkeypatch, options):
    """The layers that the test builds. They are removed after it."""
    build_image(None, options)
    SharedFiles.of(helper_images(options)["gateway"], options.state, has_own_base=False)
    layers, build = [], Layer._finished

    def recorded(layer, *arguments):
        layers.append(layer)
        return build(layer, *arguments)

    monkeypatch.setattr(Layer, "_finished", recorded)
    yield layers
    # A repo's layer may have been begun before the one below it.
    layers.sort(key=lambda layer: layer.kind == "repo")
    for layer in reversed(layers):
        if layer.kind == "source" or (isinstance(layer, Volume) and any(each.files for each in layers)):
            for end in "", "-done":
                remove_volume(connect(), layer.name + end)
        elif layer.kind == "repo" or layer.files:
            images.remove(connect(), layer.tag)


def saved(image):
    return b"".join(connect().api.get_image(image.id))


def test_one_build_for_twenty_lanes_then_only_the_edit_and_prune_takes_only_ours(repo, options, built, monkeypatch):
    """Field case 17."""
    with ThreadPoolExecutor(20) as lanes:
        (first,) = set(lanes.map(lambda _: build_image(repo, options), range(20)))
    assert [layer.kind for layer in built].count("repo") == 1

    count = len(built)
    (repo / "app.py").write_text("NAME = 'edited'\n")
    edited = build_image(repo, options)
    assert [(layer.kind, layer.parent.tag) for layer in built[count:]] == [("repo", first.tag)]
    with Sandbox(Spec(SERVE, 8000, edited), options) as sandbox:
        done = sandbox.exec("python -c 'import app; print(app.NAME)'; git status --porcelain; git rev-parse HEAD^")
        assert done.stdout.split() == ["edited", first.commit]

    engine = connect()
    theirs = f"theirs-{uuid.uuid4().hex}"
    engine.api.tag(first.id, theirs)
    # Other tests, and the developer, have images on this engine too.
    every = images.list_images
    monkeypatch.setattr(images, "list_images", lambda *a: [i for i in every(*a) if i.id in (first.id, edited.id)])
    monkeypatch.setattr(volume, "list_volumes", lambda *_: [])
    try:
        assert prune_images(older_than=3600) == []
        assert prune_images() == [edited.tag, first.tag]
        assert images.find(engine, theirs) == first.id
    finally:
        images.remove(engine, theirs)


def test_layers_that_are_stacked_hold_what_saved_containers_do(repo, options, built, monkeypatch, tmp_path):
    (repo / "requirements.txt").write_text(f"# {uuid.uuid4()}\n")
    (deep := repo / ("é" * 60) / ("n" * 120)).parent.mkdir()
    deep.write_text("A name that is too long for a plain header.")
    deep.chmod(0o755)
    (repo / "link").symlink_to(deep.relative_to(repo))
    commit_all(repo, "More")
    listing = "find /repo /opt -printf '%p %y %m %U %G %l\\n' | sort; cd /repo; cat link; ls -a /opt/venv"
    host, seen, empty = connect().host, [], tmp_path / "empty"
    empty.mkdir()
    for stacks in not (host.podman or host.containerd_store), False:
        monkeypatch.setattr(Host, "saves_slowly", stacks)
        image = build_image(repo, options)
        done = run_once(image.id, listing, folder=empty, limits=options.limits, home=options.home, timeout=60)
        settings = images.settings_of(connect(), image.id)
        seen.append((done.stdout, done.stderr, settings["Env"], settings["Labels"]))
        assert all(images.remove(connect(), layer.tag) for layer in built[-2:])
    assert seen[0] == seen[1]
    assert "/opt/venv/bin/pip f 777" in seen[0][0] and "too long" in seen[0][0]


def test_an_image_of_a_difference_has_the_files_and_bytecode_of_its_commit(repo, options, built):
    for name in "kept.py", "gone.py", "folder/inner.py", "file", "tool", "-odd \n name.py":
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text("NAME = 'old'\n")
    build_image(commit_all(repo, "Before"), options)
    git(repo, "rm", "-rq", "gone.py", "folder", "file")
    (repo / "file").mkdir()
    for name in "folder", "file/inner.py", "-odd \n name.py":
        (repo / name).write_text("NAME = 'new'\n")
    (repo / "tool").chmod(0o755)
    (repo / "link").symlink_to("nowhere")
    image = build_image(commit_all(repo, "After"), options)
    assert built[-1].same_as

    with Sandbox(Spec(SERVE, 8000, image), options) as sandbox:
        # Unlike `status`, this goes by the index's sizes and times alone.
        assert sandbox.exec("git diff-files --quiet && git diff --quiet --cached").exit_code == 0
        assert sandbox.exec("rm .git/index && git add -A && git write-tree").stdout.strip() == image.tree
        names = "kept", "file.inner", "-odd \n name"
        done = sandbox.exec(
            ["python", "-vc", f"import importlib as i; print(*(i.import_module(n).NAME for n in {names}))"]
        )
        assert done.stdout.split() == ["old", "new", "new"]
        assert "created '/repo" not in done.stderr


@pytest.mark.parametrize("kind", ["shallow", "partial", "worktree", "detached"])
def test_every_kind_of_clone_works(kind, repo, tmp_path, options, built):
    clone = tmp_path / "clone"
    git(repo, "config", "uploadpack.allowFilter", "true")
    if kind == "worktree":
        git(repo, "worktree", "add", "-q", clone)
    else:
        flags = {"shallow": ["--depth=1"], "partial": ["--filter=blob:none"], "detached": []}[kind]
        git(tmp_path, "clone", "-q", *flags, repo.as_uri(), clone, env={"GIT_NO_LAZY_FETCH": "0"})
        git(clone, "checkout", "-q", "--detach")
    with Sandbox(Spec(SERVE, 8000, build_image(clone, options)), options) as sandbox:
        done = sandbox.exec(
            "echo >>app.py && git commit -qam Next && git log --format=%H HEAD^ && git branch --show-current"
        )
        assert done.stdout.split() == [*git_lines(clone, "log", "--format=%H"), "main"]


def test_no_credential_reaches_the_image(repo, tmp_path, options, built, monkeypatch):
    """Field case 16."""
    canary = f"canary{uuid.uuid4().hex}"
    git(repo, "remote", "add", "origin", f"https://user:{canary}@git.example/repo")
    git(repo, "config", "http.extraheader", f"Authorization: Bearer {canary}")
    (repo / ".git/hooks").mkdir(exist_ok=True)
    (repo / ".git/hooks/pre-commit").write_text(canary)
    (repo / "requirements.txt").write_text("-r more/private.txt\n")
    (repo / "more").mkdir()
    (repo / "more/private.txt").write_text(f"private==1.0  # {uuid.uuid4()}\n")
    commit_all(repo, "Depend")
    (repo / ".env").write_text(f"KEY={canary}\n")
    marker = uuid.uuid4().hex
    make_wheel(tmp_path / "index/private", "private", "1.0", {"private.py": "import unpinned"}, requires=["unpinned"])
    make_wheel(tmp_path / "index/unpinned", "unpinned", "1.0", {"unpinned.py": f"MARKER = {marker!r}"})
    with package_index(tmp_path / "index", canary) as url:
        monkeypatch.setenv("PIP_INDEX_URL", url)
        image = build_image(repo, options, untracked="include")
        (repo / "requirements.txt").write_text("missing==1.0\n")
        with pytest.raises(BuildError, match="missing") as failure:
            build_image(repo, options)
    assert canary not in str(failure.value)
    everything = saved(image)
    assert marker.encode() in everything
    assert canary.encode() not in everything
    with Sandbox(Spec(SERVE, 8000, image), options) as sandbox:
        unpacked = sandbox.exec("git cat-file --batch-all-objects --batch").stdout
        assert sandbox.exec("python -c 'import private' && test ! -e /opt/venv/only-wheels").exit_code == 0
    assert "private==1.0" in unpacked
    assert canary not in unpacked


@pytest.fixture
def on_fuse(monkeypatch, options):
    """Whatever storage driver the engine has."""
    monkeypatch.setattr(type(connect()), "reads_through_fuse", 0 not in connect().user)


@pytest.mark.parametrize("can_overlay", [True, False])
def test_shared_files_are_changed_for_one_sandbox_alone(can_overlay, reference, options, on_fuse, monkeypatch):
    if not can_overlay:
        monkeypatch.setattr(volume, "_can_overlay", lambda *_: False)
    spec = Spec(SERVE, 8000, build_image(reference, options))
    change = "pip uninstall -qy pip && echo edited >>/opt/venv/pyvenv.cfg && touch /opt/venv/new new && rm VERSION"
    look = "python -m pip --version | cut -c-3; grep edited /opt/venv/pyvenv.cfg; ls /opt/venv/new; git status -s"
    with Sandbox(spec, options) as first, Sandbox(spec, options) as second:
        assert first.exec(change).exit_code == 0
        assert first.exec(look).stdout.split() == ["edited", "/opt/venv/new", "D", "VERSION", "??", "new"]
        assert second.exec(look).stdout.split() == ["pip"]
        assert first.exec("find /run/image -writable ! -type l 2>/dev/null").stdout == ""
    assert leftovers(options) == []


@pytest.mark.parametrize("folder", ["/opt/venv", "/repo"])
def test_changes_to_shared_files_count_towards_the_disk_limit(folder, reference, options, on_fuse):
    with Sandbox(Spec(SERVE, 8000, build_image(reference, options)), options.replace(disk=20 << 20)) as sandbox:

        def fill():
            sandbox.exec(f"[ -e {folder}/big ] || head -c 30M /dev/zero >{folder}/big")

        with pytest.raises(LimitReached, match="disk limit"):
            poll(fill, 60, shortest=0.5)


def test_an_engine_that_cannot_mount_an_overlay_is_found_out(options, monkeypatch):
    monkeypatch.setattr(volume, "volume_path", lambda _, name: f"/nowhere/{name}")
    assert volume._try_overlay(build_image(None, options).id, options.state) == "no"
    assert leftovers(options) == []


def test_the_server_can_change_its_dependencies(repo, tmp_path, options, built, monkeypatch):
    (repo / "requirements.lock").write_text(f"certifi==1.0  # {uuid.uuid4()}\n")
    (repo / "requirements.txt").write_text("not-used-when-there-is-a-lock\n")
    make_wheel(repo / "wheels", "certifi", "2.0", CERTIFI)
    make_wheel(tmp_path / "index/certifi", "certifi", "1.0", CERTIFI)
    with package_index(tmp_path / "index", "password") as url:
        monkeypatch.setenv("PIP_INDEX_URL", url)
        image = build_image(commit_all(repo, "Depend"), options)
    route = Route("https://provider.example", "https://provider.example", ())
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/repo/wheels", "PIP_LOG": "/tmp/pip-ran"}
    with Sandbox(Spec(SERVE, 8000, image, env, routes=[route]), options) as sandbox:

        def sync():
            """Whether pip had to run, certifi's version, and how often its bundle holds our authority."""
            done = sandbox.exec("""set -e; rm -f /tmp/pip-ran; [ -f /tmp/as-a-task ] || echo $$ >/run/private/server.pid
                python -m pip install -q -r /repo/requirements.lock; [ -f /tmp/pip-ran ] && echo ran || echo skipped
                python -c 'import importlib.metadata as m; print(m.version("certifi"))'
                grep -cF "$(sed -n 2p /run/orchestrator/ca.pem)" /opt/venv/lib/*/site-packages/certifi/cacert.pem""")
            return done.stdout.split()

        def preloaded():
            code = "import gc, os, sys; print('certifi' in sys.modules, os.getenv('SANDBOX_PRELOAD'), gc.isenabled())"
            start = "[ -f /tmp/as-a-task ] || echo $$ >/run/private/server.pid; SANDBOX_PRELOAD='absent certifi'"
            return sandbox.exec(f'{start} exec python -c "{code}"').stdout.split()

        assert sync() == ["skipped", "1.0", "1"]
        assert preloaded() == ["True", "None", "True"]
        sandbox.exec("touch /tmp/as-a-task")
        assert (sync(), preloaded()) == (["ran", "1.0", "1"], ["False", "None", "True"])
        sandbox.exec("rm /tmp/as-a-task; echo certifi==2.0 >requirements.lock")
        assert preloaded() == ["False", "None", "True"]
        assert sync() == ["ran", "2.0", "1"]
        # The first lock again, but no longer satisfied: pip must be asked, and has no 1.0 to offer.
        sandbox.exec("git checkout -q requirements.lock")
        assert sync() == []


@pytest.mark.parametrize("fails", ["", "dependencies", "packages"])
def test_packages_go_on_top_of_wheels_and_under_anything_else(repo, options, monkeypatch, fails):
    (repo / "requirements.txt").write_text(f"private==1.0  # {uuid.uuid4()}\n")
    commit_all(repo, "Depend")
    stored, steps, find = set(), [], images.find

    def build(layer, *_):
        steps.append((layer.kind, *layer.arguments[-1:]))
        if layer.kind == fails and layer.same_as:
            raise BuildError("it needs a compiler")
        stored.add(layer.tag)
        return layer.tag

    build_image(None, options)
    monkeypatch.setattr(Host, "saves_slowly", False)
    monkeypatch.setattr(Layer, "_build", build)
    monkeypatch.setattr(images, "find", lambda engine, tag: tag if tag in stored else find(engine, tag))
    build_image(repo, options.replace(packages=["one"]))
    steps.clear()
    build_image(repo, options.replace(packages=["two"]))
    first = ("dependencies", "only-wheels") if fails == "dependencies" else ("packages", "two")
    assert steps[:-1] == [first, *([("base", "two"), ("dependencies", "try-wheels")] if fails else [])]
