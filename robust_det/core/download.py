"""Cached, resumable downloads."""

import http.client
import urllib.error
import urllib.request
from pathlib import Path

from filelock import FileLock
from tqdm.auto import tqdm

from robust_det.core.files import sha256

TIMEOUT_SECONDS = 15
_RANGE_NOT_SATISFIABLE = 416


def download(
    url: str, path: Path, *, mend: str, hash_prefix: str = "", progress: bool = True
) -> Path:
    """Fetch `url` to `path` unless it is there. `mend` tells the user what to do if that fails."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():  # another worker fetched it while this one waited
            return path
        try:
            _fetch(url, partial, progress)
        except (OSError, http.client.HTTPException) as error:
            raise OSError(
                f"cannot download {url} ({getattr(error, 'reason', error)}). {mend}"
            ) from error
        if hash_prefix and not sha256(partial).startswith(hash_prefix):
            partial.unlink()
            raise OSError(f"the file from {url} does not have the published hash. {mend}")
        partial.replace(path)
    return path


def _fetch(url: str, partial: Path, progress: bool) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code != _RANGE_NOT_SATISFIABLE or not have:
            raise
        partial.unlink()
        _fetch(url, partial, progress)
        return
    if response.status != http.client.PARTIAL_CONTENT:
        have = 0
    length = response.headers.get("Content-Length")
    total = have + int(length) if length else None
    bar = tqdm(
        desc=partial.stem,
        total=total,
        initial=have,
        unit="B",
        unit_scale=True,
        disable=not progress,
    )
    with response, bar, partial.open("ab" if have else "wb") as file:
        while chunk := response.read(1 << 16):
            file.write(chunk)
            bar.update(len(chunk))
    if total is not None and partial.stat().st_size != total:
        raise OSError("the connection closed early; the next try continues from there")
