"""Reads a Compose file into services. Docker Compose need not be installed."""

from orchestrator.environment.compose.project import ComposeProject, Refusal, read_compose, read_project

__all__ = ["ComposeProject", "Refusal", "read_compose", "read_project"]
