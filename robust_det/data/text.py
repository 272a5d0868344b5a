"""Label files as people save them: any usual encoding, and numbers as text."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import chardet
import yaml
from chardet.registry import lookup_encoding
from defusedxml import DefusedXmlException, ElementTree

MAX_FILE_BYTES = 2 << 30  # COCO's train2017 annotations are 450 MB
MAX_YAML_BYTES = 4 << 20
MAX_XML_BYTES = 64 << 20
MAX_NESTING = 100

_REGULAR = ("image", "area", "annotation", "detection", "file", "row")
_SINGULAR = {"boxes": "box", "classes": "class", "categories": "category"}
_SINGULAR |= {f"{noun}s": noun for noun in _REGULAR}

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DECLARED = re.compile(rb"\A\s*<\?xml[^>]*encoding=[\"']([\w-]+)")


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; check the path")
    if (size := path.stat().st_size) > limit:
        sizes = f"{size >> 20} MiB, over the limit of {limit >> 20} MiB"
        raise ValueError(f"{path} is {sizes}; split or shrink it")


def read_text(path: Path, limit: int = MAX_FILE_BYTES, declared: Sequence[str] = ()) -> str:
    """A text file in any usual encoding.

    Args:
        limit: the most bytes that it may have.
        declared: an encoding that its format names, to be considered too.

    Examples:
        >>> names = read_text(Path("classes.txt")).splitlines()
    """
    check_file(path, limit)
    raw = path.read_bytes()
    encodings = [*_ENCODINGS, *filter(lookup_encoding, declared)]
    content = raw.rstrip(b"\x1a")  # DOS ends a file with this
    found = chardet.detect(content, include_encodings=encodings, max_bytes=limit)
    try:
        return raw.decode(found["encoding"] or "unknown").lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeDecodeError, LookupError):
        raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8") from None


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Put the place before the message of whatever is wrong there."""
    try:
        yield
    except RecursionError:
        problem = f"nested more than {MAX_NESTING} deep, which no label file is"
        raise ValueError(f"{place}: {problem}") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    with reading(path):
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
                "mend it there, or export it again"
            ) from None


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_YAML_BYTES)
    with reading(path):
        try:
            depth = 0
            for event in yaml.parse(text, yaml.BaseLoader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_NESTING:
                    raise RecursionError
            # BaseLoader makes no numbers or booleans, so a class "no" or "007" keeps its name.
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"not valid YAML ({cause}); mend it there") from None


def read_xml(path: Path) -> Element:
    """Its tags are in lower case, and without their namespaces."""
    check_file(path, MAX_XML_BYTES)
    declared = [name.decode() for name in _DECLARED.findall(path.read_bytes())]
    text = read_text(path, MAX_XML_BYTES, declared)
    with reading(path):
        try:
            # The text is decoded already, and its declaration may name another encoding.
            root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*\?>", "", text))
        except DefusedXmlException:
            problem = "it declares XML entities, which are not read"
            raise ValueError(f"{problem}; write them out") from None
        except ElementTree.ParseError as error:
            raise ValueError(f"not valid XML ({error}); mend it there") from None
        level = [root]
        for _ in range(MAX_NESTING):
            for element in level:
                element.tag = element.tag.rpartition("}")[2].lower()
            level = [child for element in level for child in element]
        if level:
            raise RecursionError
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


def identity(value: object) -> int | str:
    """An id in which 7, 7.0, "7" and "007" are the same."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"[+-]?[0-9]{1,30}(\.0*)?", text) else text


def counted(count: int, things: str) -> str:
    """The count before a plural phrase, which becomes singular for 1."""
    if count == 1:
        things = re.sub("|".join(_SINGULAR), lambda word: _SINGULAR[word[0]], things, count=1)
        things = things.replace(" their ", " its ").replace(" that are ", " that is ")
    return f"{count} {things}"
