from orchestrator.batch.run import run
from orchestrator.batch.tasks import Task
from orchestrator.demo import script


def test_s19_a_worker_gets_the_files_as_they_were_when_the_run_began(bench, cluster):
    bench.write(
        {"ws/code": "old", "ws/tests/own.sh": "sh checks/test.sh", "target": "grep -qx old code", "checks/x": ""}
    )
    (bench.root / "checks/test.sh").symlink_to("../target")
    checks = bench.root / "checks", bench.root / "ws/tests/own.sh"
    cluster.start().add_worker()

    def edit(event):
        if (bench.out / "manifest.json").exists():
            bench.write({"ws/code": "new", "ws/tests/own.sh": "false", "target": "false"})

    task = Task("a", script(), bench.root / "ws", "", "sh tests/own.sh", checks)
    run([task], bench.options(cluster=cluster.address), edit)

    assert bench.outcomes == [("a", "passed")]
