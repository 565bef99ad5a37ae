"""A model provider on loopback that follows scripts. It carries the reference server and Ouroboros alike."""

import contextlib
import json
import socketserver
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.demo.dialects import REPLY_BUILDERS
from orchestrator.demo.local_programs import CONTEXT_TOKENS, MODELS, OLLAMA_CHAT_PATH, PROGRAMS, answer_native_route
from orchestrator.demo.player import OBJECTIVE, Prompt, choose_step
from orchestrator.demo.steps import Step, fail
from orchestrator.demo.tls import server_context

_SLOTS = (
    "MODEL",
    "MODEL_LIGHT",
    "MODEL_FALLBACKS",
    "MODEL_DEEP_SELF_REVIEW",
    "SCOPE_REVIEW_MODEL",
    "SCOPE_REVIEW_MODELS",
)


@dataclass(frozen=True)
class Call:
    """One request as the provider received it. Header names are in lower case."""

    path: str
    headers: Mapping[str, str]
    kind: str  # task, evolution, promotion, reflection, review, safety, other; "get" for a metadata request
    model: str = ""
    task: str = ""  # the user messages before the model's first turn
    stream: bool = False


class _Response(NamedTuple):
    status: int
    text: str
    content_type: str = "application/json"

    @classmethod
    def from_json(cls, status: int, body: Mapping[str, Any]) -> Self:
        return cls(status, json.dumps(body))


class ScriptedModel:
    """Serve a mock model provider on loopback for the duration of a `with` block.

    The attributes `delay`, `down`, `cost`, `objective` and `playbook` may be changed while it serves.

    Args:
        delay: Seconds to wait before each reply.
        down: If true, answer every model call with status 503.
        cost: Dollars to report for each reply, or None to report no cost.
        objective: The objective that the model proposes for an evolution cycle. It may be a `script`.
        playbook: Steps by phrase, for tasks that contain the phrase and have no script of their own.
        fault: Receives each call, and may return a step that replaces the scripted one, such as `fail(503)`.
        tls_hosts: Host names under which to serve HTTPS. Pass `connect_to` and `ca_file` to the sandbox's options.
        program: "ollama", "llama.cpp" or "lm-studio", to also serve that program's native routes.

    Attributes:
        calls: The requests received so far.
        port: The loopback port, or 0 before the `with` block.
        ca_file: With `tls_hosts`, the certificate authority that clients must trust.

    Raises:
        ValueError: `program` is unknown.
    """

    key = "sk-scripted-7c1e9a40d2b85f36"

    def __init__(
        self,
        *,
        delay: float = 0,
        down: bool = False,
        cost: float | None = 0.001,
        objective: str = OBJECTIVE,
        playbook: Mapping[str, Sequence[Step]] | None = None,
        fault: Callable[[Call], Step | None] = lambda _: None,
        tls_hosts: Sequence[str] = (),
        program: str | None = None,
    ) -> None:
        if program is not None and program not in PROGRAMS:
            raise ValueError(f"program must be one of {', '.join(PROGRAMS)}, got {program!r}")
        self.program = program
        self.delay = delay
        self.down = down
        self.cost = cost
        self.objective = objective
        self.playbook = dict(playbook or {})
        self.fault = fault
        self.tls_hosts = tuple(tls_hosts)
        self.calls: list[Call] = []
        self.port = 0
        self.ca_file: Path | None = None
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(_ModelServer(("127.0.0.1", 0), _Handler))
            server.model = self
            self.port = server.server_address[1]
            if self.tls_hosts:
                self.ca_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ca.pem"
                context = server_context(self.tls_hosts, self.ca_file)
                # A late handshake happens in the connection's own thread, where a silent client holds up no other.
                server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._cleanup.close()

    @property
    def url(self) -> str:
        """The base URL, ending in /v1."""
        return f"https://{self.tls_hosts[0]}/v1" if self.tls_hosts else f"http://127.0.0.1:{self.port}/v1"

    @property
    def connect_to(self) -> dict[str, str]:
        """The value of the `connect_to` option that redirects each of `tls_hosts` to this model."""
        return dict.fromkeys(self.tls_hosts, f"127.0.0.1:{self.port}")

    def settings(self, evolve: bool = False, *, model: str = "scripted") -> dict[str, Any]:
        """Build server settings that use this provider for every model slot.

        Args:
            evolve: Enable an evolution cycle after each task.
            model: The model name. With "scripted-noop" a cycle commits nothing, and "scripted-decline" declines to
                evolve.

        Returns:
            The content of a settings file.
        """
        model_id = f"openai-compatible::{model}"
        route = {"kind": "api_model", "target_id": model_id}
        reviewer: dict[str, Any] = {
            "subagent_id": "reviewer",
            "recommended_use": "Scripted commit review.",
            "route": route,
        }
        # A `packet` reviewer answers in one call, without tools.
        reviewer |= {"review_eligible": True, "delivery": "packet"}
        # Without this consent, Ouroboros v7 sends nothing to a private URL whose program it cannot identify.
        consent = {} if self.program else {"OPENAI_COMPATIBLE_CONTINUE_UNCONFIRMED": self.url}
        return {
            "OPENAI_COMPATIBLE_BASE_URL": self.url,
            **consent,
            "OPENAI_COMPATIBLE_API_KEY": self.key,
            **{f"OUROBOROS_{slot}": model_id for slot in _SLOTS},
            "OUROBOROS_REVIEW_MODELS": ",".join([model_id] * 3),
            "OUROBOROS_SUBAGENTS": json.dumps({"enabled": False, "items": [reviewer]}),
            "OUROBOROS_STARTER_SKILLS": "[]",
            "OUROBOROS_MAX_WORKERS": 1,
            "OUROBOROS_RUNTIME_MODE": "advanced",
            "OUROBOROS_TASK_REVIEW_MODE": "off",
            # Low context mode skips the scope review, which is most of a cycle's time.
            "OUROBOROS_CONTEXT_MODE": "low",
            "OUROBOROS_CONTEXT_MODE_AUTO_LOW": "false",
            "OUROBOROS_POST_TASK_EVOLUTION": str(evolve).lower(),
            "OUROBOROS_POST_TASK_EVOLUTION_CADENCE": "every_n:1",
            "TOTAL_BUDGET": 50,
        }

    def _answer_request(self, path: str, headers: Mapping[str, str], body: bytes) -> _Response:
        request = json.loads(body) if body else {}
        if native_answer := answer_native_route(self.program, path.partition("?")[0], request):
            self.calls.append(Call(path, headers, "get"))
            return _Response.from_json(*native_answer)
        return self._answer_post(path, headers, request) if body else self._answer_get(path, headers)

    def _answer_get(self, path: str, headers: Mapping[str, str]) -> _Response:
        self.calls.append(Call(path, headers, "get"))
        if not path.partition("?")[0].endswith("/models"):
            return _Response.from_json(200, {"object": "list", "data": {"usage": 0}})
        sizes = dict.fromkeys(("context_length", "max_model_len"), CONTEXT_TOKENS)
        models = [{"id": name, "object": "model", **sizes} for name in MODELS]
        return _Response.from_json(200, {"object": "list", "data": models})

    def _answer_post(self, path: str, headers: Mapping[str, str], request: dict[str, Any]) -> _Response:
        prompt = Prompt.parse(request)
        kind, step = choose_step(prompt, self.playbook, self.objective)
        # Ollama streams by default, and its errors are plain strings.
        is_ollama = path.partition("?")[0] == OLLAMA_CHAT_PATH
        call = Call(path, headers, kind, prompt.model, prompt.task, bool(request.get("stream", is_ollama)))
        self.calls.append(call)
        step = self.fault(call) or step
        self._closed.wait(self.delay + step.get("sleep", 0))
        step = fail(503, "overloaded_error", "The scripted provider is down.") if self.down else step
        if "error" in step:
            error = step["error"]["message"] if is_ollama else step["error"]
            return _Response.from_json(step["status"], {"error": error})
        # OpenAI itself, like Anthropic, names no price in a reply.
        cost = None if headers.get("host") == "api.openai.com" else step.get("cost", self.cost)
        reply = REPLY_BUILDERS[path.partition("?")[0].rpartition("/")[2]](step, request, cost)
        if call.stream:
            return _Response(200, "".join(reply.frames), reply.stream_type)
        return _Response.from_json(200, reply.body)


class _ModelServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256
    model: ScriptedModel


class _Handler(BaseHTTPRequestHandler):
    server: _ModelServer

    def log_message(self, format: str, *args: Any) -> None:
        """`ScriptedModel.calls` is the log."""

    def handle(self) -> None:
        # A cancelled task hangs up in mid-call.
        with contextlib.suppress(OSError):
            super().handle()

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        try:
            response = self.server.model._answer_request(self.path, headers, body)
        except (ValueError, LookupError, TypeError) as error:
            response = _Response.from_json(400, {"error": {"message": f"Bad request or script: {error!r}"}})
        content = response.text.encode()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST
