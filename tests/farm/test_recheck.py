"""An agent's kept work travels to the controller and back."""

from orchestrator.demo import script, shell


def test_kept_work_is_checked_again_on_a_worker_with_no_model_call(bench, cluster, model):
    """Field cases S8 and S13."""
    bench.write({"project/file": ""})
    task = {"id": "a", "description": script(shell("echo 42 >n")), "workspace": "project"}
    bench.tasks(task | {"check": "pytest"})
    cluster.start().add_worker()
    bench.run(cluster=cluster.address, retries=0)
    calls = len(model.calls)
    bench.tasks(task | {"check": "grep -x 42 n && test ${PWD##*/} = project"})

    bench.run(cluster=cluster.address)

    assert (bench.outcomes, len(model.calls)) == ([("a", "error"), ("a", "passed")], calls)
