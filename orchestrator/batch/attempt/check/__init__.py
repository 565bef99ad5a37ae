"""Runs a task's check on an agent's work, and tells the agent's failure from the task's fault."""
