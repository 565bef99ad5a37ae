"""Who a command runs as, by the image's own files. The C library would load the image's modules to read them."""

from __future__ import annotations

from collections import namedtuple
from contextlib import suppress

Account = namedtuple("Account", "uid gid groups home")


def read_table(path: str) -> list[list[str]]:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return [line.split(":") for line in file.read(1 << 22).splitlines()]
    return []


def account_of(wanted: str, passwd: list[list[str]], groups: list[list[str]]) -> Account:
    """`USER[:GROUP]`, each a name or a number, as Docker reads it. Raises `LookupError`."""
    user, _, group = wanted.partition(":")
    user = user or "0"
    passwd = [row for row in passwd if len(row) >= 6 and row[2].isdecimal() and row[3].isdecimal()]
    groups = [row for row in groups if len(row) >= 4 and row[2].isdecimal()]
    found = next((row for row in passwd if user == row[2 if user.isdecimal() else 0]), None)
    if not (found or user.isdecimal() or user == "root"):
        raise LookupError(f"the image has no user {user}")
    name, _, uid, gid, _, home = (found or ["", "", user if user.isdecimal() else "0", "0", "", "/"])[:6]
    if not group:
        more = [int(row[2]) for row in groups if name and name in row[3].split(",")]
        return Account(int(uid), int(gid), [int(gid), *more], home)
    gid = group if group.isdecimal() else next((row[2] for row in groups if row[0] == group), "")
    if not gid:
        raise LookupError(f"the image has no group {group}")
    return Account(int(uid), int(gid), [int(gid)], home)
