"""The state of a long job in its folder, from which the same call goes on."""

import io
import pickle
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tqdm.auto import tqdm

from robust_det.core.files import replacing
from robust_det.runs.folder import check_settings
from robust_det.runs.identity import changes
from robust_det.runs.schema import Identity


@dataclass
class Checkpoint:
    """`settings` and `identity` say what the job is. The caller holds the folder's lock."""

    folder: Path
    settings: Mapping[str, object]
    identity: Identity
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def path(self) -> Path:
        return self.folder / "state.pt"

    def load(self, free: Callable[[dict], Collection[str]] = lambda state: ()) -> dict | None:
        """None for a new job. `free` names the settings that may differ from a state's."""
        for scratch in self.folder.glob(f".{self.path.name}.*.tmp"):  # left by a kill
            scratch.unlink()
        if not self.path.exists():
            return None
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            stored = state["settings"]
        except (
            RuntimeError,
            EOFError,
            OSError,
            KeyError,
            TypeError,
            pickle.UnpicklingError,
        ) as error:
            raise ValueError(
                f"{self.path} is damaged, or is another program's; give another --out"
            ) from error
        check_settings(self.folder, stored, self.settings, free(state))
        begun = Identity(state.get("code", {}), state.get("values", {}))
        code, values, _ = changes(begun, self.identity)
        if changed := code + values:
            raise ValueError(
                f"{changed[0]} has changed since {self.folder} was begun; give another --out"
            )
        self.settings = stored
        return state

    def save(self, state: Mapping[str, object]) -> None:
        hashes = {"code": self.identity.code, "values": self.identity.values}
        contents = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError
        torch.save({**state, "settings": self.settings, **hashes}, contents)
        with replacing(self.path) as scratch:
            scratch.write_bytes(contents.getbuffer())
        self.saved_at = time.monotonic()


def progress_bar(done: int, total: int, unit: str, shown: bool) -> tqdm:
    return tqdm(desc="training", total=total, initial=done, unit=unit, disable=not shown)
