import hashlib


def contents(folder):
    """The digest of each file under a folder, those of `.git` too."""
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()}


def evidence_path(folder, attempt, kind):
    return folder / "attempts" / attempt.attempt / kind
