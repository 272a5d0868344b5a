"""The saved state of a training, from which the same call resumes."""

import io
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_det.core.files import replacing
from robust_det.core.instances import Instances
from robust_det.detectors.detector import Detector
from robust_det.detectors.inspection import missed_objects
from robust_det.evaluation.provenance import identify
from robust_det.runs import migration
from robust_det.runs.folder import check_settings
from robust_det.runs.identity import changed_names, marked_volatile, merged
from robust_det.runs.schema import FORMAT

State = dict[str, Any]
REPLAYED_IMAGES = 4
_NAME = "state.pt"
_MOST_DRIFT = 0.01  # of the replayed losses, as a share of their size


class Checkpoint:
    """A training's state file, which is only continued for the same work. The caller holds the lock.

    Args:
        folder: where the file lies.
        settings: what a resumed training must repeat.
        parts: the objects whose code and values must stay the same, as `identify` takes them.
        losses: what `replayed_losses` gives before any training, which shows what no hash sees.
        device: where those were computed. Each kind of device draws other random numbers.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, object],
        parts: Mapping[str, Mapping[str, object]],
        losses: list[float],
        device: torch.device,
    ) -> None:
        self.folder = folder
        self.path = folder / _NAME
        self.settings = dict(settings)
        self.saved_at = time.monotonic()
        self._parts = parts
        self._identity = identify(parts)
        self._has_marked_volatile = False
        self._losses = {device.type: losses}

    def resume(self, state: State, is_trained: bool = False) -> None:
        """Refuse the state of other work. If `is_trained`, the model holds the state's own weights."""
        for scratch in self.folder.glob(f".{_NAME}.*.tmp"):  # left by a kill
            scratch.unlink()
        if is_trained:
            self.settings["weights_sha256"] = state["settings"]["weights_sha256"]
            self._losses = state["losses"]
        check_settings(self.folder, state["settings"], self.settings)
        for part, hashes in self._identity.items():
            for name in changed_names(state["identity"].get(part, {}), hashes):
                if not (is_trained and name.startswith("the weights of")):
                    raise self._refusal(f"{name} has changed")
        for device in self._losses.keys() & state["losses"].keys():
            stored_losses = np.nan_to_num(state["losses"][device])
            drift = np.linalg.norm(np.nan_to_num(self._losses[device]) - stored_losses)
            if drift > _MOST_DRIFT * np.linalg.norm(stored_losses):
                raise self._refusal("the model's results have changed")
        self._identity = merged(state["identity"], self._identity)

    def save(self, state: Mapping[str, object]) -> None:
        if not self._has_marked_volatile:  # once is enough, and hashing a model is slow
            self._identity = marked_volatile(self._identity, identify(self._parts))
            self._has_marked_volatile = True
        work = {"settings": self.settings, "identity": self._identity, "losses": self._losses}
        contents = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError
        torch.save({**state, **work, "format": FORMAT}, contents)
        with replacing(self.path) as scratch:
            scratch.write_bytes(contents.getbuffer())
        self.saved_at = time.monotonic()

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{cause} since {self.folder} was begun. Undo the change, or give another --out."
        )


def replayed_losses(
    detector: Detector, versions: Sequence[Tensor], target: Instances
) -> list[float]:
    """Return a loss on each version of one image."""
    # Unlike a training loss, `missed_objects` samples no boxes, so rounding hardly moves it.
    if "candidates" not in detector.capabilities:
        return []
    detector = replace(detector, objective=missed_objects)
    detector = detector.with_setup(precision="fp32", tuned=False, draws=1)
    images = [image.to(detector.device, detector.dtype) for image in versions]
    steps = detector.step(images, detector.targets([target] * len(images)), gradient=False)
    return [float(step.value) for step in steps]


def read_state(folder: Path) -> State:
    """Return what the folder's state.pt holds, or nothing if there is none."""
    path = folder / _NAME
    if not path.exists():
        return {}
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not read the checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        state = torch.load(path, map_location="cpu", weights_only=True)
        state["settings"] = dict(state["settings"])
    except Exception as error:  # a damaged file may raise anything
        raise ValueError(
            f"{path} is damaged, or is another program's; give another --out"
        ) from error
    return migration.continuable_state(state, folder)
