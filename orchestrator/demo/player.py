"""Chooses the scripted model's step for a request: a round of a script, or the answer to a question of the server."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from orchestrator.demo.steps import SCRIPT_MARKER, Step, commit, say, write
from orchestrator.network.gateway.record.prompts import listed
from orchestrator.trajectory.messages import ChatMessage, ToolUse, messages_in, separate_notices

CYCLE_MARKER = "SCRIPTED-CYCLE"
OBJECTIVE = f"Keep one more note in the repository ({CYCLE_MARKER})."
_REVIEW_REFERENCE = re.compile(r'"review_reference":\s*(?=\{)')
_REVIEW_OPENING = re.compile(r"reviewer slot|review\b.{0,200}\bstaged|staged\b.{0,200}\breview", re.I | re.S)
# A review prompt quotes source code further on, which may hold any phrase.
_OPENING_LENGTH = 400
# Ouroboros rejects a review that leaves out an item of its checklist. These are the items of all known versions.
_CHECKLIST = (
    "architecture_fit",
    "cross_module_bugs",
    "cross_surface_consistency",
    "forgotten_touchpoints",
    "implicit_contracts",
    "intent_alignment",
    "prompt_doc_sync",
    "regression_surface",
)


@dataclass(frozen=True)
class Prompt:
    """A request to a model, whatever its dialect."""

    model: str
    messages: Sequence[ChatMessage]
    has_tools: bool

    @classmethod
    def parse(cls, request: Mapping[str, Any]) -> "Prompt":
        system = {"role": "system", "content": request.get("system") or request.get("instructions")}
        items = [system, *listed(request.get("messages") or request["input"])]
        messages = [message for item in items for message in messages_in(item)]
        return cls(request["model"], messages, bool(request.get("tools")))

    def get_texts(self, *roles: str) -> list[str]:
        return [message.text for message in self.messages if message.role in roles]

    @property
    def task(self) -> str:
        """The user messages before the model's first turn, without the notices that the server adds."""
        leading = takewhile(lambda message: message.role != "assistant", self.messages)
        parts = [part for message in leading if message.role == "user" for part in separate_notices(message)]
        return "\n".join(part.text for part in parts if not part.notice_kind)


def choose_step(prompt: Prompt, playbook: Mapping[str, Sequence[Step]], objective: str) -> tuple[str, Step]:
    """Return the kind of call that `prompt` is, and the step that answers it."""
    openings = [text[:_OPENING_LENGTH] for text in prompt.get_texts("system", "user")[:4]]
    has_script = prompt.has_tools and SCRIPT_MARKER in prompt.task[:100_000]
    if not has_script and any(map(_REVIEW_OPENING.search, openings)):
        return "review", say(_approve_change(prompt))
    if not prompt.has_tools:
        kind, answer = _answer_question(prompt, objective)
        return kind, say(answer)
    kind, steps = _find_steps(prompt, playbook)
    return kind, _continue_commit(prompt) or _play_round(prompt, steps)


def _find_steps(prompt: Prompt, playbook: Mapping[str, Sequence[Step]]) -> tuple[str, Sequence[Step]]:
    task = prompt.task
    if (start := task.find(SCRIPT_MARKER + "[")) >= 0:
        return "task", json.JSONDecoder().raw_decode(task, start + len(SCRIPT_MARKER))[0]
    if CYCLE_MARKER in task:
        note = write(f"docs/note-{uuid.uuid4().hex[:8]}.txt", "A note from an evolution cycle.\n")
        return "evolution", [] if "noop" in prompt.model else [note, commit("docs: keep a note")]
    return "task", next((steps for phrase, steps in playbook.items() if phrase in task), [])


def _is_follow_up(tool_use: ToolUse) -> bool:
    """Whether `_continue_commit` made this call, which therefore consumed no step of the script."""
    return tool_use.name == "request_restart" or "review_reference" in tool_use.arguments


def _continue_commit(prompt: Prompt) -> Step | None:
    """Return the next call of a two-phase commit: the first call only reviews, and the second needs a restart."""
    turns = [message for message in prompt.messages if message.role == "assistant"]
    if not (turns and turns[-1].tool_uses) or (last_use := turns[-1].tool_uses[-1]).name != "commit_reviewed":
        return None
    if _is_follow_up(last_use):
        return {"tool": "request_restart", "args": {"reason": "Load the scripted commit."}}
    output = "".join(prompt.get_texts("tool")[-1:])
    if not (found := _REVIEW_REFERENCE.search(output)):
        return None
    reference = json.JSONDecoder().raw_decode(output, found.end())[0]
    disposition = {"disposition": "accepted", "rationale": "The reviewers reported no finding."}
    arguments = {**last_use.arguments, "review_reference": reference, "author_disposition": disposition}
    return {"tool": last_use.name, "args": arguments}


def _play_round(prompt: Prompt, steps: Sequence[Step]) -> Step:
    turns = (message for message in prompt.messages if message.role == "assistant")
    index = sum(not any(map(_is_follow_up, turn.tool_uses)) for turn in turns)
    if index < len(steps):
        step = steps[index]
    elif steps and "tool" not in steps[-1]:
        # Ouroboros may return a first final answer with a reminder, and takes the second.
        step = {**steps[-1], "sleep": 0}
    else:
        step = say("done")
    if step.get("echo"):
        return {**step, "say": (prompt.get_texts("tool") or [prompt.task])[-1]}
    return step


def _approve_change(prompt: Prompt) -> str:
    """Answer a commit review in the format that its prompt asks for."""
    whole = "\n".join(prompt.get_texts("system", "user"))
    reason = "Scripted approval of a small, isolated change that touches no contract."
    items = [item for item in _CHECKLIST if item in whole]
    findings = [{"item": item, "verdict": "PASS", "severity": "advisory", "reason": reason} for item in items]
    if prompt.has_tools and "change_clean" in whole:
        return json.dumps({"change": [], "change_clean": True, "coupling": findings})
    if "json" in prompt.messages[-1].text[:200].lower():
        return json.dumps(findings)
    return "[]\nNO_FINDINGS"


def _answer_question(prompt: Prompt, objective: str) -> tuple[str, str]:
    """Return the kind of a call from outside the agent loop, and its answer."""
    whole = "\n".join(message.text for message in prompt.messages)
    if '"promote"' in whole:
        verdict = {"promote": "decline" not in prompt.model, "objective": objective, "requires_plan_review": False}
        return "promotion", json.dumps(verdict)
    if "BACKLOG_CANDIDATES_JSON" in whole:
        # With no candidate, Ouroboros v6 never considers evolving after a workspace task.
        candidate = {"summary": "Keep notes", "category": "process", "source": "reflection", "evidence": "the script"}
        lines = ["It went well.", "MEMORY_ACTIONS_JSON: []", f"BACKLOG_CANDIDATES_JSON: {json.dumps([candidate])}"]
        return "reflection", "\n".join(lines)
    if "DANGEROUS" in whole and "SUSPICIOUS" in whole:
        return "safety", json.dumps({"status": "SAFE", "reason": "It is in the script."})
    return "other", "No comment."
