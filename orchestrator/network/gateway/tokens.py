"""Trades credentials for short-lived tokens. See `TokenExchange` for the rules."""

import json
import math
import re
import threading
import time
import uuid
from urllib.parse import urlencode

import h11

from .audit import audit
from .config import ExchangeConfig
from .redaction import Keys
from .wire import Upstream

_RENEW_EARLY = 60
_SECONDS = 30


class NoToken(ConnectionError):
    """Its text goes to the sandbox, so it quotes nothing from the provider."""


class Tokens:
    def __init__(self, exchange: ExchangeConfig, ca_file: str, keys: Keys) -> None:
        self._exchange, self._keys = exchange, keys
        self._upstream = Upstream(exchange["address"], ca_file, idle=0)
        self._lock = threading.Lock()
        self._token, self._good_until = "", 0.0

    def current(self) -> str:
        with self._lock:
            if time.time() >= self._good_until:
                self._renew()
            return self._token

    def forget(self) -> None:
        self._good_until = 0

    def _post(self) -> tuple[int, bytes]:
        exchange, form = self._exchange, urlencode(self._exchange["form"]).encode()
        headers = {"Host": exchange["address"]["authority"], "Accept": "application/json", "User-Agent": "orchestrator"}
        headers |= {"Content-Length": str(len(form)), **exchange["headers"]}
        if exchange["request_id_header"]:
            headers[exchange["request_id_header"]] = str(uuid.uuid4())
        if form:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        with self._upstream.connection() as service:
            service.socket.settimeout(_SECONDS)
            service.send(h11.Request(method="POST", target=exchange["path"], headers=list(headers.items())))
            service.send_body([form])
            status, body = service.response().status_code, b"".join(service.body())
        audit("POST", headers["Host"], exchange["path"], status, len(body))
        return status, body

    def _renew(self) -> None:
        status, body = self._post()
        if status != 200:
            raise NoToken(f"the token exchange was answered with status {status}")
        try:
            reply = json.loads(body)
            token = next(reply[name] for name in self._exchange["token_fields"] if name in reply)
            expiry = float(next((reply[name] for name in self._exchange["expiry_fields"] if name in reply), 0))
            if not re.fullmatch(r"[!-~]+", token):
                raise ValueError
        except (ValueError, TypeError, StopIteration):
            raise NoToken("the token exchange gave no usable token") from None
        self._keys.add(token)
        self._token = token
        self._good_until = (expiry / 1000 if expiry >= 1e11 else expiry or math.inf) - _RENEW_EARLY
