"""The routes outside `/v1` by which a client identifies a local model server and reads its context window."""

import hashlib
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]
MODELS = ("scripted", "scripted-noop", "scripted-decline")
CONTEXT_TOKENS = 2_000_000
OLLAMA_CHAT_PATH = "/api/chat"
_OLLAMA_SHOW_PATH = "/api/show"
_OLLAMA_DETAILS = {"format": "gguf", "family": "llama", "parameter_size": "8B", "quantization_level": "Q4_K_M"}


def _describe_ollama_model(name: str) -> Json:
    tag = f"{name}:latest"
    digest = hashlib.sha256(tag.encode()).hexdigest()
    return {"name": tag, "model": tag, "digest": digest, "details": _OLLAMA_DETAILS, "context_length": CONTEXT_TOKENS}


def _describe_lm_studio_model(name: str) -> Json:
    sizes = dict.fromkeys(("max_context_length", "loaded_context_length"), CONTEXT_TOKENS)
    return {"id": name, "object": "model", "type": "llm", "arch": "llama", "state": "loaded", **sizes}


# For each program, the JSON document at each path.
PROGRAMS: Mapping[str, Mapping[str, Json]] = {
    "ollama": {
        "/api/version": {"version": "0.13.0"},
        "/api/ps": {"models": [_describe_ollama_model(name) for name in MODELS]},
        _OLLAMA_SHOW_PATH: {
            "details": _OLLAMA_DETAILS,
            "model_info": {"general.architecture": "llama", "llama.context_length": CONTEXT_TOKENS},
            "capabilities": ["completion", "tools"],
        },
    },
    "llama.cpp": {
        "/props": {
            "default_generation_settings": {"n_ctx": CONTEXT_TOKENS},
            "total_slots": 1,
            "model_path": "scripted.gguf",
        },
    },
    "lm-studio": {
        "/api/v0/models": {"object": "list", "data": [_describe_lm_studio_model(name) for name in MODELS]},
    },
}
_NATIVE_PATHS = {OLLAMA_CHAT_PATH, *(path for documents in PROGRAMS.values() for path in documents)}


def answer_native_route(program: str | None, path: str, request: Json) -> tuple[int, Json] | None:
    """Return the status and body with which `program` answers `path`, or None for a model call or a `/v1` route."""
    if path not in _NATIVE_PATHS or (program, path) == ("ollama", OLLAMA_CHAT_PATH):
        return None
    documents = PROGRAMS[program] if program else {}
    if path not in documents:
        # LM Studio answers an unknown route with status 200.
        return 200 if program == "lm-studio" else 404, {"error": f"Unexpected endpoint: {path}"}
    if path == _OLLAMA_SHOW_PATH and str(request["model"]).removesuffix(":latest") not in MODELS:
        return 404, {"error": f"model '{request['model']}' not found"}
    return 200, documents[path]
