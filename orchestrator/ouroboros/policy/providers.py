"""The table of model providers."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, StringConstraints, model_validator

# These are also the field names of a named connection, so one code path serves both.
Role = Literal[
    "api_key",
    "base_url",
    "region",
    "plan",
    "credentials",
    "user",
    "password",
    "scope",
    "verify_ssl_certs",
    "api_surface",
    "continue_unconfirmed",
    "ollama_keep_alive",
]
SECRET_ROLES = frozenset({"api_key", "credentials", "password"})
CONNECTIONS = "OUROBOROS_CONNECTIONS"
LEGACY_KEY, LEGACY_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"

_SettingName = Annotated[str, StringConstraints(pattern=r"^[A-Z][A-Z0-9_]*$")]
_Call = Annotated[str, StringConstraints(pattern=r"^(GET|POST) (/([A-Za-z0-9_~:-][A-Za-z0-9._~:-]*|\*))+$")]
_CHAT = ("POST /chat/completions", "GET /models")
# The server identifies llama.cpp, LM Studio, vLLM and Ollama by these, and calls Ollama through its native API.
_LOCAL_PROGRAM_CALLS = (
    "GET /health",
    "GET /props",
    "GET /api/v0/models",
    "GET /api/version",
    "GET /api/ps",
    "POST /api/show",
    "POST /api/chat",
)


class Provider(BaseModel, frozen=True, extra="forbid"):
    """Define the endpoint and authentication of the models named `<name>::<model>`.

    Attributes:
        name: The prefix of its model names.
        base_url: The URL of its API.
        settings: The name of the server setting for each role, such as `api_key`.
        variants: A base URL for each region or plan.
        calls: The allowed methods and paths, relative to the base URL.
        root_calls: The same, relative to the base URL without its final `/v1`.
        header: The request header that carries the key.
        key_prefix: The text before the key in that header.
        key_optional: Whether the provider can be called without a key.
        token_url: The URL at which credentials are exchanged for a bearer token.
        states_cost: Whether replies include their cost, so that a spending cap needs no price.
        direct: Whether the server moves its default models here if this is its only provider.
    """

    name: Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9-]{0,31}$")]
    base_url: str = ""
    settings: Mapping[Role, _SettingName] = {}  # the server's setting for each role
    variants: Mapping[str, str] = {}  # a base URL for each value of the region or plan
    calls: tuple[_Call, ...] = _CHAT  # below the base URL
    root_calls: tuple[_Call, ...] = ()  # below the base URL without its final /v1
    header: Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9-]*$")] = "Authorization"
    key_prefix: Annotated[str, StringConstraints(pattern=r"^[ -~]*$")] = "Bearer "
    key_optional: bool = False
    token_url: str = ""  # where `credentials` are traded for a bearer token
    states_cost: bool = False  # its replies name their cost, so a spending cap needs no price
    direct: bool = False  # the server moves its default slots here when this is its only provider

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if not (self.base_url or "base_url" in self.settings):
            raise ValueError(f"provider {self.name} needs base_url or settings.base_url")
        if not (self.key_optional or SECRET_ROLES & self.settings.keys()):
            raise ValueError(f"provider {self.name} needs settings.api_key or key_optional")
        return self

    @property
    def group(self) -> tuple[str, ...]:
        """The settings that travel together."""
        legacy = (LEGACY_KEY, LEGACY_URL) if self.name == COMPATIBLE else ()
        return (*self.settings.values(), *legacy)

    @property
    def redirect_names(self) -> tuple[str, ...]:
        """The variables with which SDKs send this provider's key to another host, such as ANTHROPIC_BASE_URL."""
        key_name = self.settings.get("api_key", "")
        if "base_url" in self.settings or not key_name.endswith("_API_KEY"):
            return ()
        return key_name.replace("_API_KEY", "_BASE_URL"), key_name.replace("_API_KEY", "_API_BASE")


OPENROUTER, COMPATIBLE, LOCAL = "openrouter", "openai-compatible", "local"

BUILT_IN = (
    Provider(
        name=OPENROUTER,
        base_url="https://openrouter.ai/api/v1",
        settings={"api_key": "OPENROUTER_API_KEY"},
        # The cost of one finished call, and the prices of one model.
        calls=(*_CHAT, "GET /generation", "GET /models/*/*/endpoints"),
        states_cost=True,
    ),
    Provider(
        name="openai",
        base_url="https://api.openai.com/v1",
        settings={"api_key": LEGACY_KEY, "api_surface": "OPENAI_API_SURFACE"},
        calls=(*_CHAT, "POST /responses"),
        direct=True,
    ),
    Provider(
        name="anthropic",
        base_url="https://api.anthropic.com/v1",
        settings={"api_key": "ANTHROPIC_API_KEY"},
        calls=("POST /messages", "GET /models"),
        header="x-api-key",
        key_prefix="",
        direct=True,
    ),
    Provider(
        name="minimax",
        base_url="https://api.minimax.io/v1",
        settings={"api_key": "MINIMAX_API_KEY", "region": "MINIMAX_REGION"},
        variants={"global_en": "https://api.minimax.io/v1", "cn_zh": "https://api.minimaxi.com/v1"},
        direct=True,
    ),
    Provider(
        name="deepseek",
        base_url="https://api.deepseek.com/v1",
        settings={"api_key": "DEEPSEEK_API_KEY"},
        direct=True,
    ),
    Provider(
        name="zai",
        base_url="https://api.z.ai/api/paas/v4",
        settings={"api_key": "ZAI_API_KEY", "plan": "ZAI_PLAN"},
        variants={"payg": "https://api.z.ai/api/paas/v4", "coding": "https://api.z.ai/api/coding/paas/v4"},
        direct=True,
    ),
    Provider(
        name="aimlapi",
        base_url="https://api.aimlapi.com/v1",
        settings={"api_key": "AIMLAPI_API_KEY"},
        direct=True,
    ),
    Provider(
        name="cloudru",
        base_url="https://foundation-models.api.cloud.ru/v1",
        settings={"api_key": "CLOUDRU_FOUNDATION_MODELS_API_KEY", "base_url": "CLOUDRU_FOUNDATION_MODELS_BASE_URL"},
        direct=True,
    ),
    Provider(
        name="gigachat",
        base_url="https://api.giga.chat/v1",
        settings={
            "credentials": "GIGACHAT_CREDENTIALS",
            "user": "GIGACHAT_USER",
            "password": "GIGACHAT_PASSWORD",
            "base_url": "GIGACHAT_BASE_URL",
            "scope": "GIGACHAT_SCOPE",
            "verify_ssl_certs": "GIGACHAT_VERIFY_SSL_CERTS",
        },
        token_url="https://ngw.devices.sberbank.ru:9443/api/v2/oauth",
        direct=True,
    ),
    Provider(
        name=COMPATIBLE,
        settings={
            "api_key": "OPENAI_COMPATIBLE_API_KEY",
            "base_url": "OPENAI_COMPATIBLE_BASE_URL",
            "continue_unconfirmed": "OPENAI_COMPATIBLE_CONTINUE_UNCONFIRMED",
            "ollama_keep_alive": "OPENAI_COMPATIBLE_OLLAMA_KEEP_ALIVE",
        },
        root_calls=_LOCAL_PROGRAM_CALLS,
        key_optional=True,
    ),
    Provider(name=LOCAL, base_url="http://127.0.0.1:8766/v1", key_optional=True),
)

Table = Mapping[str, Provider]


def provider_table(extra: Sequence[Provider] = ()) -> Table:
    """The built-in rows and the user's; a row replaces an earlier one of its name."""
    return {provider.name: provider for provider in (*BUILT_IN, *extra)}


def credential_names(table: Table) -> frozenset[str]:
    return frozenset(name for provider in table.values() for name in provider.group)


def key_names(table: Table) -> frozenset[str]:
    """Those of the credential names whose value is a secret."""
    return frozenset(name for row in table.values() for role, name in row.settings.items() if role in SECRET_ROLES)
