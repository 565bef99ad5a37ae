from orchestrator.files.tree import Tree
from orchestrator.ouroboros.boot.data_root import clear_leftovers


def test_process_records_of_an_earlier_container_are_removed_and_other_state_is_kept(tmp_path):
    data = Tree(tmp_path)
    stale_paths = ["state/owned_processes.json", "state/owned_processes.pending/pid-7.json", "state/worker_pids.json"]
    for path in [*stale_paths, "state/state.json"]:
        data.write(path, b"{}")
    data.make_folder("state/peer")

    clear_leftovers(data)

    assert not any(map(data.exists, [*stale_paths, "state/peer"]))
    assert data.exists("state/state.json")
