"""What only an agent knows about its own model calls."""

from collections.abc import Callable
from typing import NamedTuple

MAIN, SUBAGENT, OTHER = "main", "subagent", "other"


class FirstPrompt(NamedTuple):
    """How a thread begins: its system text, its task without notices, and whether the model is offered tools."""

    system: str
    user: str
    has_tools: bool


class AgentProfile(NamedTuple):
    """`kind_of` names a thread's purpose, such as "review", or returns "" if it cannot tell.

    `is_failure` says whether a tool's output reports an error. OpenAI's formats have no field for that.
    With `writes_user_messages`, every user message after a thread's task is a notice from the agent's runtime.
    """

    name: str = "unknown"
    version: str = "unknown"
    kind_of: Callable[[FirstPrompt], str] = lambda _: ""
    is_failure: Callable[[str], bool] = lambda _: False
    writes_user_messages: bool = False


UNKNOWN_AGENT = AgentProfile()
