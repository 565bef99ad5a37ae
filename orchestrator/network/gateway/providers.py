"""Forwards a sandbox's calls to their routes, with the real key added on the way out and hidden on the way back."""

import re
import ssl
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import h11

from .audit import audit
from .config import Config, Listener, RouteConfig
from .record import prompts
from .record.prompts import CallRefused
from .record.recorder import OpenCall, Recorder
from .redaction import Keys
from .tokens import NoToken, Tokens
from .wire import BROKEN, Headers, Peer, Upstream, header, passed_on

# Each asks a server to act on another method, path or encoding than the one that was checked, or tells of the gateway.
_NOT_FORWARDED = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url forwarded x-forwarded-for "
    b"x-forwarded-host x-forwarded-proto range content-length".split()
)
# Further calls wait. These bound the gateway's memory, and what a run can spend past its cap.
_CALLS_AT_ONCE, _LARGE_UPLOADS_AT_ONCE, _LARGE = threading.Semaphore(32), threading.Semaphore(2), 4 << 20


def _cause_of(error: Exception) -> str:
    """Only these texts are known to quote nothing that the provider sent."""
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "; --ca-file adds an authority" if re.search("issuer|self.signed", error.verify_message) else ""
        return f"its certificate was refused ({error.verify_message}){hint}"
    return str(error) if isinstance(error, NoToken | ConnectionRefusedError) else type(error).__name__


class _Service:
    def __init__(self, route: RouteConfig, ca_file: str, keys: Keys) -> None:
        self.route, self._calls = route, re.compile(route["calls"], re.ASCII)
        self.upstream = Upstream(route["address"], ca_file)
        self.tokens = Tokens(route["exchange"], ca_file, keys) if route["exchange"] else None

    def takes(self, request: h11.Request, host: str, target: str) -> bool:
        credential = header(request, next(iter(self.route["headers"]), "Authorization").lower().encode())
        return (
            re.sub(r":\d*$", "", host.lower()) == self.route["host"]
            and bool(self._calls.fullmatch(f"{request.method.decode()} {target}"))
            and self.route["placeholder"] in credential
        )

    def headers(self, request: h11.Request, size: int) -> Headers:
        # A compressed reply could be neither searched for keys nor recorded.
        ours = {**self.route["headers"], "Host": self.route["address"]["authority"], "Accept-Encoding": "identity"}
        if self.tokens:
            ours["Authorization"] = f"Bearer {self.tokens.current()}"
        if size or request.method != b"GET":
            ours["Content-Length"] = str(size)
        theirs = passed_on(request, {*_NOT_FORWARDED, *(name.lower().encode() for name in ours)})
        return theirs + [(name.encode(), value.encode()) for name, value in ours.items()]


class ProviderProxy:
    def __init__(self, listener: Listener, config: Config, keys: Keys, recorder: Recorder) -> None:
        self._services = [_Service(route, config["ca_file"], keys) for route in listener["routes"]]
        self._refusal, self._web_search, self._keys, self._recorder = (
            listener["refusal"],
            config["web_search"],
            keys,
            recorder,
        )

    def handle(self, client: Peer, request: h11.Request) -> None:
        method, host, target = request.method.decode(), header(request, b"host"), request.target.decode("latin-1")
        if target.startswith(("http://", "https://")):
            with suppress(ValueError):
                whole = urlsplit(target)
                host, target = whole.netloc.rpartition("@")[2], target.partition(whole.netloc)[2] or "/"
        try:
            if not (service := next((each for each in self._services if each.takes(request, host, target)), None)):
                raise CallRefused(403, "route", self._refusal)
            with _CALLS_AT_ONCE:
                audit(method, host, target, *self._forward(client, request, service, target))
        except CallRefused as refusal:
            audit(method, host, target, refusal.status, 0, refused=True)
            client.answer(request, refusal.status, str(refusal))

    def _forward(self, client: Peer, request: h11.Request, service: _Service, target: str) -> tuple[int, int]:
        """The status and size of the reply."""
        call, status, size = None, 0, 0
        with ExitStack() as uploading:
            body = self._read(client, service.route, uploading)
            path = target.partition("?")[0]
            if service.route["provider"] and prompts.is_model_call(request.method.decode(), path):
                call, body = self._recorder.begin(service.route, path, body, web_search=self._web_search)
            try:
                headers = service.headers(request, len(body))
                with service.upstream.connection() as provider:
                    provider.send(h11.Request(method=request.method, target=target, headers=headers))
                    # A provider that refuses a request may hang up before it has read it all.
                    with suppress(OSError):
                        provider.send_body([body])
                    del body
                    uploading.close()
                    response = provider.response()
                    assert isinstance(response, h11.Response), "no upgrade was asked for"
                    if (status := response.status_code) == 401 and (service.route["headers"] or service.tokens):
                        return self._reject(client, request, service, call), 0
                    size = self._relay(client, response, provider.body(), call)
            except (*BROKEN, zlib.error) as error:
                fault = f"the call to {service.route['address']['authority']} failed: {_cause_of(error)}"
                if call:
                    call.end(status, fault)
                if not status:
                    with suppress(*BROKEN):
                        client.answer(request, 502, f"the sandbox's gateway: {fault}")
        return status or 502, size

    def _read(self, client: Peer, route: RouteConfig, uploading: ExitStack) -> bytes:
        chunks, size = [], 0
        for chunk in client.body():
            if size <= _LARGE < size + len(chunk):
                uploading.enter_context(_LARGE_UPLOADS_AT_ONCE)
            chunks.append(chunk)
            if (size := size + len(chunk)) > prompts.MAX_BYTES:
                if route["provider"]:
                    self._recorder.refuse(route, {}, prompts.too_large())
                raise prompts.too_large()
        return b"".join(chunks)

    def _reject(self, client: Peer, request: h11.Request, service: _Service, call: OpenCall | None) -> int:
        """Providers quote part of the key that they reject, which no search would find."""
        status, message = 401, "the provider rejected the key"
        if service.tokens:
            service.tokens.forget()
            status, message = 502, "the provider turned down the token; the next call gets a new one"
        if call:
            call.end(401, message)
        with suppress(*BROKEN):
            client.answer(request, status, message)
        return status

    def _relay(self, client: Peer, response: h11.Response, body: Iterable[bytes], call: OpenCall | None) -> int:
        """A model call is read to its end even if the client hangs up, since its cost comes last."""
        listening, size = True, 0

        def pass_on(event: h11.Event) -> None:
            nonlocal listening
            try:
                if listening:
                    client.send(event)
            except BROKEN:
                listening = False

        headers = passed_on(response, [b"content-length", b"content-encoding"])
        hidden = [(name, self._keys.hide(value)) for name, value in headers if self._keys.hide(name) == name]
        pass_on(h11.Response(status_code=response.status_code, headers=hidden))
        if call:
            call.expect(header(response, b"content-type"))
        for chunk in filter(None, self._keys.hide_in_stream(_decoded(body, header(response, b"content-encoding")))):
            size += len(chunk)
            pass_on(h11.Data(data=chunk))
            if call:
                call.hear(chunk)
            elif not listening:
                break
        # Before the client has the whole reply, so that its next call meets the cost of this one.
        if call:
            call.end(response.status_code)
        pass_on(h11.EndOfMessage())
        return size


def _decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Some services compress whatever they are asked."""
    inflater = None if encoding.lower() in ("", "identity") else zlib.decompressobj(zlib.MAX_WBITS | 32)
    return map(inflater.decompress if inflater else bytes, chunks)
