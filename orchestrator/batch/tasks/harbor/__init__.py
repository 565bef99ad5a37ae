"""Harbor's task folders, read as Harbor 0.26 reads them."""

from orchestrator.batch.tasks.harbor.folder import TaskFolders, load_folder, scan_folder
from orchestrator.batch.tasks.harbor.reader import read_task
from orchestrator.batch.tasks.harbor.rewards import parse_rewards
from orchestrator.batch.tasks.harbor.task import Artifact, CollectHook, HarborEnvironment, HarborTask, Role

__all__ = [
    "Artifact",
    "CollectHook",
    "HarborEnvironment",
    "HarborTask",
    "Role",
    "TaskFolders",
    "load_folder",
    "parse_rewards",
    "read_task",
    "scan_folder",
]
