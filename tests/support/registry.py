"""A registry on loopback, in which every tag of a repository is an image of one small file."""

import gzip
import hashlib
import io
import json
import secrets
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SIZE = 10_000
_TYPE = "application/vnd.docker."


def _digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def _image():
    """Its manifest, and its two blobs."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("file")).size = SIZE
        tar.addfile(member, io.BytesIO(secrets.token_bytes(SIZE)))
    layers = {"type": "layers", "diff_ids": [_digest(buffer.getvalue())]}
    config = json.dumps({"os": "linux", "architecture": "amd64", "config": {}, "rootfs": layers}).encode()
    layer = gzip.compress(buffer.getvalue())

    def named(kind, content):
        return {"mediaType": _TYPE + kind, "size": len(content), "digest": _digest(content)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": _TYPE + "distribution.manifest.v2+json",
        "config": named("container.image.v1+json", config),
        "layers": [named("image.rootfs.diff.tar.gzip", layer)],
    }
    return json.dumps(manifest).encode(), config, layer


@contextmanager
def registry():
    """Yields its address. It has no repository called `absent`."""
    images, blobs = {}, {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            *_, repository, kind, name = self.path.split("/")
            content = b"{}" if kind == "v2" else blobs.get(name)
            if kind == "manifests" and not content and repository != "absent":
                parts = images.setdefault(repository, _image())
                blobs.update({_digest(part): part for part in parts})
                content = parts[0]
            self.send_response(200 if content else 404)
            content = content or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
            self.send_header("Content-Type", _TYPE + "distribution.manifest.v2+json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Docker-Content-Digest", _digest(content))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def handle(self):
            # The engine tries TLS first.
            if self.rfile.peek(1)[:1] == b"\x16":
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
