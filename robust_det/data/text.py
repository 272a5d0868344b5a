"""Reads label files as people save them: in any usual encoding, and with numbers as text."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize
from xml.etree.ElementTree import Element

import chardet
import yaml
from lxml import etree

T = TypeVar("T")
JsonObject = dict[str, Any]

NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
MAX_FILE_BYTES = 2 << 30  # COCO's train2017 annotations are 450 MB
MAX_YAML_BYTES = 4 << 20
MAX_XML_BYTES = 64 << 20


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; check the path")
    if (size := path.stat().st_size) > limit:
        raise ValueError(
            f"{path} is {size >> 20} MiB, over the limit of {limit >> 20} MiB; split or shrink it"
        )


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Read a text file in any encoding, if it has at most `limit` bytes."""
    check_file(path, limit)
    raw = path.read_bytes().removesuffix(b"\x1a")  # DOS ends a file with this
    try:
        return raw.decode(chardet.detect(raw, max_bytes=limit)["encoding"] or "unknown")
    except (UnicodeDecodeError, LookupError):
        raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8") from None


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Prefix the message of any ValueError in the block with `place`."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{place}: nested more than any label file is") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_lines(path: Path, parse: Callable[[str], T | None]) -> list[T]:
    """Parse each line that is not blank, and keep what is not None. An error names the file and line."""
    results = []
    for position, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        with reading(f"{path}, line {position}"):
            if line.strip() and (result := parse(line.strip())) is not None:
                results.append(result)
    return results


def read_json(path: Path) -> Any:
    text = read_text(path)
    with reading(path):
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
                "fix it there, or export it again"
            ) from None


def json_objects(value: object, key: str) -> list[JsonObject]:
    """Check that the value of a JSON key is a list of objects."""
    items = [value] if isinstance(value, dict) else value  # PowerShell unwraps a list of one
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"'{key}' must be a list of objects; export the labels again")
    return items


def read_yaml(path: Path) -> object:
    text = read_text(path, MAX_YAML_BYTES)
    with reading(path):
        try:
            _check_yaml(yaml.compose(text, yaml.BaseLoader))
            # BaseLoader makes no numbers or booleans, so a class "no" or "007" keeps its name.
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"not valid YAML ({cause}); fix it there") from None


def _check_yaml(root: yaml.Node | None) -> None:
    """Refuse a key given twice, and aliases that expand to more than a file could hold."""
    waiting = [root] if root else []
    size = 0
    while waiting:
        node = waiting.pop()
        if (size := size + len(node.value)) > MAX_YAML_BYTES:
            raise ValueError(
                f"with its aliases written out it is over {MAX_YAML_BYTES >> 20} MiB; shrink it"
            )
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if twice := [key for key, count in keys.items() if count > 1]:
                raise ValueError(f"it has the key {twice[0][:40]!r} twice; remove one")
            waiting += chain(*node.value)


def read_xml(path: Path) -> Element:
    """Parse an XML file, with its tags in lower case and without their namespaces."""
    check_file(path, MAX_XML_BYTES)
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    with reading(path):
        try:
            root = etree.fromstring(path.read_bytes().lstrip(), parser)
        except etree.XMLSyntaxError as error:
            raise ValueError(
                f"not valid XML ({error.msg}); fix it there, and save it as UTF-8 or in the "
                "encoding that it declares"
            ) from None
        if (declarations := root.getroottree().docinfo.internalDTD) and declarations.entities():
            raise ValueError("it declares XML entities, which are not read; write them out")
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def child_text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def number(value: object, what: str) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{what} is {str(value)[:40]!r}, not a number; write it like 1234.5")
    return result


def flag(value: object, what: str) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "false", "no", "none", "", "unspecified"):
        return word in ("true", "yes")
    return number(value, what) != 0


def fold(name: str) -> str:
    """Return the form in which names are compared, without regard to case or how accents are composed."""
    return normalize("NFC", name).casefold()


def identity(value: object) -> int | str:
    """Normalise an id, so that 7, 7.0, "7" and "007" are the same."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"[+-]?[0-9]{1,30}(\.0*)?", text) else text
