"""Caveats on figures, as typed values. `report/wording.py` puts each kind into words."""

import json
from typing import Any


class Note:
    """A statement's kind, and the values that its sentence shows: plain data, or further notes.

    A note with the value `text` came in words, from a user's adapter or from an earlier release.
    """

    def __init__(self, kind: str, /, **values: Any) -> None:
        self.kind = kind
        self.values = values

    @classmethod
    def text(cls, sentence: str) -> "Note":
        return cls("text", text=sentence)

    @classmethod
    def joined(cls, notes: list["Note"]) -> "Note":
        return cls("joined", notes=notes)

    @classmethod
    def load(cls, stored: Any) -> Any:
        """Undo `stored`, also for the notes inside a list."""
        if isinstance(stored, list):
            return list(map(cls.load, stored))
        if not isinstance(stored, dict):
            return stored
        values = {name: cls.load(value) for name, value in stored.items()}
        return cls(values.pop("kind", "unknown"), **values)

    def stored(self) -> dict[str, Any]:
        """Return the note as JSON data."""
        return json.loads(json.dumps({"kind": self.kind, **self.values}, default=Note.stored))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Note) and self.stored() == other.stored()

    def __hash__(self) -> int:
        return hash(self.kind)

    def __repr__(self) -> str:
        return f"Note({self.kind!r}, {self.values})"
