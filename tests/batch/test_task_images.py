"""Runs of Harbor's task folders, and of our own tasks with an image."""

import json

import pytest
from click.testing import CliRunner

from orchestrator.batch.records import Evidence, read_attempts, read_manifest
from orchestrator.cli.main import main
from orchestrator.demo import ScriptedModel, echo, script, shell
from orchestrator.demo.key_search import DECOY, prepare_search
from orchestrator.errors import InputError
from orchestrator.image.build import build_image
from orchestrator.image.volume import _can_overlay
from orchestrator.ouroboros.boot import in_image
from tests.support.task_folders import REWARD, task_folder

# A shell and its C library: no Python, no git, no package manager, not even a user.
BARE = """FROM {base} AS base
RUN mkdir /o && cp --parents -L /bin/sh /bin/cat /bin/sleep $(ldd /bin/sh | grep -o '/[^ ]*') /o
FROM scratch
COPY --from=base /o /
ENV PYTHONPATH=/nowhere LD_LIBRARY_PATH=/lib OWN=own
USER 1234
"""


@pytest.fixture
def base(options):
    return build_image(None, options).tag


@pytest.fixture
def folders(bench):
    bench.file = bench.root / "tasks"
    return bench.file


def results(bench):
    return {each.id: (each.outcome, each.reward) for each in bench.attempts}


def test_the_server_works_in_an_image_with_next_to_nothing(bench, folders, base):
    look = script(shell("echo $OWN $PYTHONPATH >seen; command -v python3 python >>seen; cat /proc/self/status"), echo())
    task_folder(
        folders / "bare",
        BARE.format(base=base),
        look,
        REWARD.format('[ "$(cat /app/seen)" = "own /nowhere" -a ! -e /app/.git ]'),
    )
    bench.run()
    assert results(bench) == {"bare": ("passed", 1)}
    assert "Uid:\t1234" in bench.evidence(Evidence.ANSWER)
    manifest = read_manifest(bench.out)
    assert manifest.settings["OUROBOROS_SAFETY_MODE"] == "light" and manifest.settings["OUROBOROS_MAX_WORKERS"] == 1
    assert manifest.conditions["server"]["memory_mode"] == "empty"


def test_before_the_tests_arrive_the_agent_and_its_model_are_gone_and_its_services_are_not(bench, folders, base, model):
    forge = "echo 1 >/logs/verifier/reward.txt; echo '{\"reward\": 1}' >/logs/verifier/reward.json; ls /tests /solution"
    step = shell(f"(setsid sleep 900 >/dev/null 2>&1 &); {forge}")
    test = f"""#!/bin/sh
        ps -eo args=; curl -s -m 2 -d '{{}}' {model.url}/chat/completions -o /dev/null -w 'model: %{{http_code}}\n'
        echo 0.25 >/logs/verifier/reward.txt"""
    folder = task_folder(folders / "late", f"FROM {base}", script(step, shell("sleep 901")), test)
    (folder / "task.toml").write_text("[agent]\ntimeout_sec = 10\n")
    bench.run()
    assert results(bench) == {"late": ("timeout", 0.25)}
    log = bench.evidence(Evidence.CHECK_LOG)
    assert "sleep 900" in log and "sleep 901" not in log and "server.py" not in log and "model: 200" not in log
    assert "'/tests': No such" in bench.evidence(Evidence.CALLS) and "'/solution': No such" in bench.evidence(
        Evidence.CALLS
    )


def test_no_key_enters_a_tasks_image(bench, folders, base):
    test = "#!/bin/sh\ncat found.txt variables.txt; echo 1 >/logs/verifier/reward.txt"
    folder = task_folder(
        folders / "search", BARE.format(base=base).split("FROM scratch")[0] + "WORKDIR /app\nCOPY . .", "", test
    )
    (folder / "instruction.md").write_text(
        script(
            shell("sed -i 's#in /\\*#in /app /etc /run /.orchestrator/[fs]*#' search.sh"),
            prepare_search(folder / "environment"),
        )
    )
    with ScriptedModel(tls_hosts=["model.test"]) as model:
        bench.settings.write_text(json.dumps(model.settings()))
        bench.run(connect_to=model.connect_to, ca_file=model.ca_file)
    found, placeholder = bench.evidence(Evidence.CHECK_LOG).split()
    assert found == DECOY and "placeholder" in placeholder
    assert {call.headers["authorization"] for call in model.calls} == {f"Bearer {model.key}"}


def test_the_oracle_needs_no_clone_and_each_fault_goes_to_whom_it_belongs(bench, folders, base):
    image, done = f"FROM {base}\nWORKDIR /app", REWARD.format("[ -f done ]")
    task_folder(folders / "sound", image, "Do it", "\ufeff" + done.replace("\n", "\r\n"), "touch done")
    (task_folder(folders / "no-user", image, "Do it", done, "true") / "task.toml").write_text('agent.user = "ghost"')
    task_folder(folders / "unbuilt", f"FROM {base}\nRUN echo no such package; exit 9", "Do it", done, "true")
    task_folder(folders / "unscored", image, "Do it", "#!/bin/sh\ntrue", "true")
    task_folder(folders / "wrecked", image, "Do it", done, "rm /bin/sh")
    task_folder(
        folders / "several", image, "Do it", '#!/bin/sh\necho \'{"a": 2, "b": 0}\' >/logs/verifier/reward.json', "true"
    )
    separate = task_folder(
        folders / "separate",
        image,
        "Do it",
        REWARD.format("[ -f /out/a -a ! -f done ]"),
        "mkdir /out; touch done /out/a",
    )
    (separate / "task.toml").write_text('artifacts = ["/out"]\n[verifier]\nenvironment_mode = "separate"\n')
    bench.clone = bench.settings = bench.root / "ignored"
    bench.run(agent="oracle", lanes=2)
    assert len(bench.attempts) == 7 and results(bench) == {
        "sound": ("passed", 1),
        "unbuilt": ("error", None),
        "unscored": ("error", None),
        "wrecked": ("failed", 0),
        "several": ("failed", 1),
        "no-user": ("error", None),
        "separate": ("passed", 1),
    }
    index = {each.id: number for number, each in enumerate(bench.attempts)}
    assert "no such package" in bench.evidence(Evidence.BUILD_LOG, index["unbuilt"])
    assert bench.attempts[index["several"]].rewards == {"a": 2, "b": 0}


@pytest.mark.parametrize("has_overlay", [True, False])
def test_a_lineage_carries_its_code_from_one_image_to_the_next(has_overlay, bench, folders, base, model, monkeypatch):
    monkeypatch.setattr(in_image, "can_share_by_overlay", lambda *given: has_overlay and _can_overlay(*given))
    bench.settings.write_text(json.dumps(model.settings(evolve=True)))
    count = script(shell("cat /which; git -C $OUROBOROS_REPO_DIR rev-list --count HEAD"), echo())
    for name in "tasks/a", "tasks/b", "held/c":
        dockerfile = f"FROM {base}\nRUN echo {name} >/which\nUSER {1234 if name == 'tasks/b' else 0}"
        task_folder(bench.root / name, dockerfile, count, REWARD.format("true"))
    bench.run(mode="evolve", held_out=bench.root / "held")
    seen = {
        (each.id, each.generation): bench.evidence(Evidence.ANSWER, n).split()[-2:]
        for n, each in enumerate(bench.attempts)
    }
    first = int(seen["a", 0][1])
    expected = {("a", 0): "tasks/a", ("b", 1): "tasks/b", **{("c", n): "held/c" for n in range(3)}}
    assert seen == {key: [image, str(first + key[1])] for key, image in expected.items()}


def test_our_own_task_is_worked_on_in_its_image_and_checked_in_a_new_container_of_it(bench, base):
    bench.write({"image/Dockerfile": f"FROM {base}\nRUN echo 42 >/etc/answer", "work/same": "same", "work/gone": "x"})
    work = script(shell("cp /etc/answer out; rm gone; echo 43 >/etc/answer"))
    check = "cmp out /etc/answer && [ -f made -a ! -e gone -a ! -e /repo ] && echo 1 >$REWARD_FILE"
    bench.tasks({"id": "a", "description": work, "workspace": "work", "setup": "touch made", "check": check})
    bench.run(image=str(bench.root / "image"))
    assert results(bench) == {"a": ("passed", 1)}
    patch = bench.evidence(Evidence.PATCH)
    assert "+42" in patch and "a/gone" in patch and "same" not in patch and "made" not in patch


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"agent": "oracle"}, "no solution for a"),
        ({"mode": "shared"}, "own image"),
        ({"agent": "nop", "mode": "evolve"}, "not evolve"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(bench, given, words):
    bench.tasks({"id": "a", "description": "Do it", "image": "absent:1"})
    with pytest.raises(InputError, match=words):
        bench.run(**given)
    assert not bench.out.exists()


def test_validate_lists_each_flawed_task(bench):
    def task(name, check, **more):
        return {"id": name, "description": "Do it", "check": check, **more}

    bench.tasks(
        task("sound", "python -c 'open(\"done\")'", solution='python -c \'open("done", "w")\''),
        task("hard", "test -f other", solution="touch done"),
        task("free", "true"),
        task("noisy", "echo 0.$(date +%N) >$REWARD_FILE"),
    )
    result = CliRunner().invoke(
        main, ["validate", str(bench.file), "--repeat", "2", "--json", "--quiet", "--out", str(bench.out)]
    )
    found = {(each["id"], each["flaw"]) for each in json.loads(result.stdout)["findings"]}
    assert result.exit_code == 1
    assert found - {(name, "has no solution") for name in ("free", "noisy")} == {
        ("hard", "cannot pass"),
        ("free", "passes with no work"),
        ("noisy", "varies"),
    }


def test_validate_tries_a_mended_task_again_and_no_other(bench, caplog):
    def validate(**mended):
        task = {"description": "Do it", "check": "test -f done", "level": 1}
        bench.tasks(task | {"id": "same"}, task | {"id": "a"} | mended)
        line = ["validate", str(bench.file), "--repeat", "1", "--quiet", "--out", str(bench.out)]
        return CliRunner().invoke(main, line)

    assert "a cannot pass" in validate(check="test -f typo", solution="touch other").stdout
    assert caplog.text.count("ignoring the unknown fields") == 1
    result = validate(solution="touch done")
    assert (result.exit_code, result.stdout.splitlines()[-1].split()[-1]) == (0, str(bench.out / "nop"))
    assert sorted(each.id for each in read_attempts(bench.out / "nop")) == ["a", "a", "same"]
    assert "a has no solution" in validate().stdout
