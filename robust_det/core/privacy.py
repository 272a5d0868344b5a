"""Keeps users' secrets out of what a run stores, and turns off other libraries' telemetry."""

import hashlib
import os
import re

_SECRET_NAME = (
    r"(?:[\w-]*[_-])?(?:(?:api|access|secret)?key|\w*token|\w*secret|passw(?:or)?d"
    r"|auth(?:orization)?|credentials?|signature|cookie)"
)
_SECRET_OPTION = re.compile(
    rf"(?i)(?<![\w-])({_SECRET_NAME}\s*=\s*)('[^']*'|\"[^\"]*\"|[^\s,'\"#]+)"
)
_SECRET_FIELD = re.compile(rf"(?i)(?<![\w-])({_SECRET_NAME}(?: provided)?['\"]?\s*[:=])[^\n,;}})]*")
_URL = re.compile(r"(?i)\b([a-z][a-z0-9+.-]*://)(?:[^\s/'\"]*@)?([^\s/?#'\",]*)([^\s'\"]*)")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_SCHEME = re.compile(r"(?i)\b(bearer|basic)\s+[\w.~+/=-]{8,}")
_HEADERS = re.compile(r"(?is)(headers['\"]?\s*[:=]\s*)(\{.*?\}|\S.*)")
_TOKEN = re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}(?![\w-]|\.\w)")
_HIDDEN = "[hidden]"

_QUIET = {
    "onnxruntime": {"ORT_DISABLE_TELEMETRY": "1"},
    # It would look up public DNS servers, send analytics, and pip-install what a checkpoint names.
    "ultralytics": {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"},
    # It would also ask a service on the hub to convert any model that has no safetensors file.
    "transformers": {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1"},
}


def turn_off_telemetry(library: str) -> None:
    """Turn off a library's telemetry before it is imported. Variables that the user has set are kept."""
    for name, value in _QUIET[library].items():
        os.environ.setdefault(name, value)


def digest(text: str) -> str:
    """Return a stand-in that tells two values apart without showing either."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def public_spec(text: str) -> str:
    """Replace the keys, passwords and URL queries in a typed option or command by digests."""

    def url(found: re.Match[str]) -> str:
        address, mark, query = found[3].partition("?")
        return f"{found[1]}{found[2]}{address}{digest(query) if mark else ''}"

    return _SECRET_OPTION.sub(lambda found: found[1] + digest(found[2]), _URL.sub(url, text))


def public_description(text: str) -> str:
    """Replace the values in a description such as `Denoiser(key='...')` by one digest."""
    name, bracket, values = text.partition("(")
    if not bracket or ":" in name.rpartition("=")[0] or re.fullmatch(r"(#\w+)?\)", values):
        return public_spec(text)
    return f"{name}({digest(values[:-1])})"


def public_error(text: str) -> str:
    """Strip an error's text of URL paths and queries, credentials, headers and likely keys."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.fullmatch(_SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, _HIDDEN)
    text = _QUERY.sub("", _URL.sub(r"\1\2", text))
    for pattern in (_HEADERS, _SECRET_FIELD, _SCHEME):
        text = pattern.sub(rf"\1 {_HIDDEN}", text)
    return _TOKEN.sub(_HIDDEN, text)
