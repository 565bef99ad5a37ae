"""One line on standard output for each call that is forwarded or refused. It has no header, query or password."""

import json
import os
import re
import time

_PRIVATE = re.compile(r"\?.*|[^/]*:[^/]*@")


def audit(method: str, host: str, target: str, status: int, size: int, *, refused: bool = False) -> None:
    row = [time.time(), method[:20], host[:260], _PRIVATE.sub("", target[:2000])[:500], status, size, refused]
    # One write, so that the lines of several threads stay whole.
    os.write(1, json.dumps(row).encode() + b"\n")
