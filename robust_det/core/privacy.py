"""Keeps users' secrets out of what a run stores, and turns off other libraries' telemetry."""

import functools
import hashlib
import os
import re

_SECRET_NAME = (
    r"(?:[\w-]*[_-])?(?:\w*key|\w*token|\w*secret|pass(?:w(?:or)?d|phrase)"
    r"|auth(?:orization)?|credentials?|signature|cookie)"
)
_SECRET_FIELD = re.compile(rf"(?i)(?<![\w-])({_SECRET_NAME}(?: provided)?['\"]?\s*[:=])[^\n,;}})]*")
_URL = re.compile(r"(?i)\b([a-z][a-z0-9+.-]*://)(?:[^\s/'\"]*@)?([^\s/?#'\",]*)([^\s'\"]*)")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_SCHEME = re.compile(r"(?i)\b(bearer|basic)\s+[\w.~+/=-]{8,}")
_HEADERS = re.compile(r"(?is)(headers['\"]?\s*[:=]\s*)(\{.*?\}|\S.*)")
_TOKEN = re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}(?![\w-]|\.\w)")
_HIDDEN = "[hidden]"
DIGEST = re.compile(r"#[0-9a-f]{12}")
_SHORTEST_SECRET = 6  # characters; removing shorter texts would garble a message
hidden_values: dict[str, object] = {}
"""The value behind each digest that `hide` has given in this process."""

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


@functools.lru_cache(1024)
def salted_digest(text: str, salt: str) -> str:
    """Return a stand-in that tells two texts apart without showing either.

    scrypt makes guessing slow. The salt is the name of what holds the text, not a random value, since
    runs on different machines must still be recognised as the same work.
    """
    text_bytes = text.encode(errors="backslashreplace")
    salt_bytes = f"robust_det {salt}".encode(errors="backslashreplace")
    return "#" + hashlib.scrypt(text_bytes, salt=salt_bytes, n=2**13, r=8, p=1, dklen=6).hex()


def hide(value: object, option: str) -> str:
    """Return the digest of an option's value, and from now on keep its texts out of errors too."""
    if isinstance(value, str) and DIGEST.fullmatch(value):
        return value
    stand_in = salted_digest(str(value), option)
    hidden_values[stand_in] = value
    return stand_in


def _texts_in(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return [text for item in value for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def without_hidden_texts(message: str) -> str:
    """Remove the values of the options that this process has hidden."""
    for text in sorted(_texts_in(hidden_values), key=len, reverse=True):
        if len(text) >= _SHORTEST_SECRET:
            message = message.replace(text, _HIDDEN)
    return message


def public_error(text: str) -> str:
    """Strip an error's text of hidden options, URL paths, credentials, headers and likely keys."""
    text = without_hidden_texts(text)
    for name, value in os.environ.items():
        if len(value) >= 8 and re.fullmatch(_SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, _HIDDEN)
    text = _QUERY.sub("", _URL.sub(r"\1\2", text))
    for pattern in (_HEADERS, _SECRET_FIELD, _SCHEME):
        text = pattern.sub(rf"\1 {_HIDDEN}", text)
    return _TOKEN.sub(_HIDDEN, text)
