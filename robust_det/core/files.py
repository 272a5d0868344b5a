"""Hashes, downloads and writes files. A crash during a write leaves the old file or the new one."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from robust_det.core.messages import Meter

TIMEOUT_SECONDS = 15
_MEGABYTE = 10**6
_WINDOWS_DEVICE = re.compile(
    r"(?i)^(con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[0-9\u00b9\u00b2\u00b3])(?= *(?:\.|$))"
)


def unreserved(name: str) -> str:
    """Change a file name that Windows keeps for a device, such as `aux` or `nul.json`."""
    return _WINDOWS_DEVICE.sub(r"\1_", name)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once the block has filled it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def cache_folder() -> Path:
    """Return the folder that downloads are kept in."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "robust_det")
    return Path(os.environ.get("ROBUST_DET_CACHE") or usual)


def download(
    url: str, path: Path, *, fix: str, hash_prefix: str = "", progress: bool = True
) -> Path:
    """Fetch `url` to `path` unless it is there. `fix` tells the user what to do if that fails."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():  # another worker fetched it while this one waited
            return path
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response, replacing(path) as scratch:
                megabytes = response.length and math.ceil(response.length / _MEGABYTE)
                meter = Meter(progress).start(f"downloading {path.name}", megabytes, "MB")
                with scratch.open("wb") as file, meter:
                    while file.write(response.read(_MEGABYTE)):
                        meter.advance()
                if response.length:  # the bytes that are still due
                    raise OSError("the connection closed early")
                if not sha256(scratch).startswith(hash_prefix):
                    raise OSError("the file does not have the published hash")
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise OSError(f"cannot download {url} ({cause}). {fix}") from error
    return path
