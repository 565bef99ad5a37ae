"""A server and a model of our own, with which the demo and the tests need no key."""

from orchestrator.demo.model import Call, ScriptedModel
from orchestrator.demo.reference import commit_all, reference_clone
from orchestrator.demo.steps import Step, commit, echo, fail, say, script, shell, write

__all__ = [
    "Call",
    "ScriptedModel",
    "Step",
    "commit",
    "commit_all",
    "echo",
    "fail",
    "reference_clone",
    "say",
    "script",
    "shell",
    "write",
]
