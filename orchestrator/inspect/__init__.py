"""Inspect's `sandbox="orchestrator"`. Only Inspect imports this, through the entry point."""

from orchestrator.inspect.sandbox import OrchestratorSandbox

__all__ = ["OrchestratorSandbox"]
