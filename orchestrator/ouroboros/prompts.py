"""Tells Ouroboros' model calls apart by how its prompts begin. A prompt that is not known here has no kind."""

import re

from orchestrator.trajectory.profile import SUBAGENT, AgentProfile, FirstPrompt

# Further on, a prompt quotes tasks, logs and source code, which may hold any of these phrases.
_OPENING = 300
_QUESTIONS = {
    "safety": r"You are (a|the) (?i:(security|safety) supervisor)|^Proposed tool call:",
    "reflection": r"post-task experience review|You maintain a Pattern Register",
    "memory": r"Summarize this completed task|memory consolidator|improvement backlog\. Goals|You are de-duplicating"
    r"|You are [^.\n]{0,60}drafting [^.\n]{0,20}memory",
    "promotion": r"You decide whether Ouroboros should run",
    "review": r"(You are|performing|conducting) [^.\n]{0,60}review|^#+ [^\n]{0,40}(?i:review)",
}
# A reviewer may have tools. Only the system text is tested for this, since a user's task may open the same way.
_REVIEWER = re.compile(r"You are [^.\n]{0,60}(?i:reviewer|council)")
# These offer tools, or may.
_AGENTS = {
    SUBAGENT: r"^(\[[^\n]{0,80}\]\s)?\[SUBAGENT ROLE\]",
    "compaction": r"^Summarize each supplied context source",
    "background": r"^You are Ouroboros in background consciousness mode",
}
_FAILURE = re.compile(r"ERROR\b|exit_code=-?[1-9]|⚠️ Unknown tool")
# The server has hundreds of status codes and keeps adding more. Nearly all report a failure, so list the others.
_STATUS_CODE = re.compile(r"⚠️ (?:CRITICAL )?([A-Z][A-Z0-9_]{4,80})\b")
_ADVISORY_CODE = re.compile(
    r"(^|_)(WARNING|NOTE|NOTICE|OMISSION|TRUNCATED|AUTO|BYPASSED|IGNORED|PENDING|DEFERRED|CHANGED|REMAINS|GAP)(_|$)"
)
_FAILURE_CODE = re.compile(r"ERROR|BLOCKED|FAILED|UNAVAILABLE|VIOLATION|TIMEOUT")


def _classify_prompt(prompt: FirstPrompt) -> str:
    if _REVIEWER.match(prompt.system):
        return "review"
    kinds = _AGENTS if prompt.has_tools else _AGENTS | _QUESTIONS
    openings = prompt.system[:_OPENING], prompt.user[:_OPENING]
    return next((kind for text in openings for kind, words in kinds.items() if re.search(words, text)), "")


def _is_failure(output: str) -> bool:
    """A notice, such as a safety warning, may stand before the tool's own output."""
    lines = output[:2000].splitlines() if output.startswith("⚠️") else [output[:200]]
    return any(map(_is_failure_line, lines))


def _is_failure_line(line: str) -> bool:
    if status := _STATUS_CODE.match(line):
        return bool(_FAILURE_CODE.search(status[1])) or not _ADVISORY_CODE.search(status[1])
    return bool(_FAILURE.match(line))


OUROBOROS = AgentProfile("ouroboros", kind_of=_classify_prompt, is_failure=_is_failure, writes_user_messages=True)
