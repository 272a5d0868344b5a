"""Keeps this machine's paths out of the pages that people share."""

import os
import re
from pathlib import Path
from urllib.parse import quote

_FOLDER = r"""(?:[\w()&+-]+(?: \(?\w[\w()&+-]*){1,3}|[^\s/\\'"]+)"""  # a name may hold spaces
_ABSOLUTE_FOLDERS = re.compile(
    r"""(?<![^\s'"=:(\[{,])"""  # at the start of a word or of an option's value
    r"(?:/|[A-Za-z]:[/\\]+|\\\\+)"
    rf"(?:{_FOLDER}[/\\]+(?!255\b))+"  # an eps such as 2/255 may follow a path
)


def without_folders(text: str) -> str:
    """Shorten each absolute path in a text to its last name, as in `.../labels.json`."""
    return _ABSOLUTE_FOLDERS.sub(".../", text)


def relative_path(target: Path, start: Path) -> str | None:
    """Return the path from the folder `start`, or None if it would spell out the absolute path."""
    target = target.resolve()
    start = start.resolve()
    if target.parts[:2] != start.parts[:2]:  # they share only the root, or not even the drive
        return None
    return Path(os.path.relpath(target, start)).as_posix()


def address(target: Path, place: Path) -> str | None:
    """Return the link to a file from a page in the folder `place`, if it gives no path away."""
    path = relative_path(target, place)
    return path and quote(path, errors="replace")  # or a name could be read as another host
