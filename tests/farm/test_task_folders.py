from orchestrator.demo import script, shell
from orchestrator.image.build import build_image
from tests.support.task_folders import REWARD, task_folder


def test_task_folders_run_on_a_cluster_with_the_server_and_with_the_oracle(bench, cluster, options):
    base, test = build_image(None, options).tag, REWARD.format("[ -f /done ]")
    bench.file = task_folder(bench.root / "task", f"FROM {base}", script(shell("touch /done")), test, "touch /done")
    cluster.start().add_worker()
    for agent in "ouroboros", "oracle":
        bench.out = bench.root / agent
        bench.run(cluster=cluster.address, agent=agent)
        assert [(each.outcome, each.reward) for each in bench.attempts] == [("passed", 1)]
    assert cluster.leftovers() == []
