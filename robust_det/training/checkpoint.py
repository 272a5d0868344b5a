"""The saved state of a long job, from which the same call resumes."""

import io
import time
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import torch

from robust_det.core.files import replacing
from robust_det.runs.folder import check_settings
from robust_det.runs.identity import differences
from robust_det.runs.schema import Identity

_NAME = "state.pt"


@dataclass
class Checkpoint:
    """A job's state file. `settings` and `identity` identify the job. The caller holds the lock."""

    folder: Path
    settings: Mapping[str, object]
    identity: Identity
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def path(self) -> Path:
        return self.folder / _NAME

    def load(self, free: Callable[[dict], Collection[str]] = lambda state: ()) -> dict | None:
        """Return the saved state, or None for a new job. `free` names the settings that may differ."""
        for scratch in self.folder.glob(f".{self.path.name}.*.tmp"):  # left by a kill
            scratch.unlink()
        if not (state := read_state(self.folder)):
            return None
        stored = state["settings"]
        check_settings(self.folder, stored, self.settings, free(state))
        begun = msgspec.convert(state, Identity)
        code, values = differences(begun, self.identity)
        if changed := code + values:
            raise ValueError(
                f"{changed[0]} has changed since {self.folder} was begun; give another --out"
            )
        self.settings = stored
        return state

    def save(self, state: Mapping[str, object]) -> None:
        hashes = msgspec.to_builtins(self.identity)
        contents = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError
        torch.save({**state, "settings": self.settings, **hashes}, contents)
        with replacing(self.path) as scratch:
            scratch.write_bytes(contents.getbuffer())
        self.saved_at = time.monotonic()


def read_state(folder: Path) -> dict:
    """Return what the folder's state.pt holds, or nothing if there is none."""
    if not (path := folder / _NAME).exists():
        return {}
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not read the checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        state = torch.load(path, map_location="cpu", weights_only=True)
        return state | {"settings": dict(state["settings"])}
    except Exception as error:  # a damaged file may raise anything
        raise ValueError(
            f"{path} is damaged, or is another program's; give another --out"
        ) from error
