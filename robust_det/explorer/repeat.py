"""The files, the Python and the command that repeat an attack outside the explorer."""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from robust_det.core import defaults
from robust_det.core.files import write_json, write_text
from robust_det.core.instances import Instances, to_xywh
from robust_det.core.options import flag_of
from robust_det.core.specs import public_spec
from robust_det.detectors.detector import Detector
from robust_det.explorer.photos import Photo
from robust_det.explorer.settings import SHARED, Models, Settings, short_name
from robust_det.report.plots.marks import Names
from robust_det.report.plots.pictures import save_image
from robust_det.runs.truth import png_names

Flags = dict[str, object]
_DEFAULTS = {"weights": "DEFAULT", "seed": 0, "precision": "fp32", "draws": defaults.DRAWS}
_PER_MODEL = ("model", "weights", "classes")  # on the command line, a source shares the other flags
# A source model cannot be given these flags at all.
_NOT_FOR_SOURCE = {"prompt", "onnx_input", "onnx_output", "black_box"}
_IN_PYTHON = {"defense": "preprocessing_defences"}
_NO_FLAGS = ("is_named", "objective", "preprocessing", "defenses")


@dataclass(frozen=True, eq=False)
class Reproduction:
    """The code that repeats a trial, and the files that this code reads."""

    photo: Photo
    settings: Settings
    models: Models
    classes: Names
    attacked: Image.Image

    @cached_property
    def folder(self) -> Path:
        """The folder to save in, named by its contents so that saving never replaces another result."""
        objects = {} if self.photo.truth is None else self.photo.truth.as_dict()
        truth = [column.tolist() for column in objects.values()]  # an array's repr has options
        digest = hashlib.sha256(
            repr((self.settings, self.models.detector.setup.about, truth)).encode()
        )
        digest.update(self.photo.image.tobytes() + self.attacked.tobytes())
        stem = png_names([self.photo.name])[0].removesuffix(".png")[:40]
        attack = re.split(r"[^\w-]", short_name(self.settings.attack))[0]
        return Path("explored", f"{stem}-{attack}-{digest.hexdigest()[:8]}")

    @property
    def python(self) -> str:
        """Python that repeats the attack. It loads models by name if it can, else takes the trial's."""
        imports = ["from robust_det import RobustDetector, evaluate"]
        lines = []
        for role, flags in self._flags.items():
            if flags is None:
                lines.append(f"{role} = trial.{role}  # of this entry of the explorer's history")
                continue
            given = {_IN_PYTHON.get(name, name): value for name, value in flags.items()}
            arguments = [repr(given.pop("model"))]
            if classes := given.pop("classes", None):
                imports[1:] = ["from robust_det.data.labels import read_classes"]
                lines.append(f"classes = read_classes({classes!r})")
                arguments.append("classes=classes")
            lines.append(f"{role} = RobustDetector({', '.join(arguments + _keywords(given))})")
        given = {"attacks": self._public.attack, **self._attack_options, "save_images": True}
        arguments = ["detector", repr(self._data), *_keywords(given)]
        arguments += ["source=source"] if self.models.source else []
        return "\n".join([*imports, "", *lines, f"print(evaluate({', '.join(arguments)}))"])

    @property
    def command(self) -> str | None:
        """The command that repeats the attack, or None if a model or the attack exists only in memory."""
        flags = self._flags["detector"]
        source = self._flags.get("source", {})
        is_from_notebook = "__main__:" in repr((self.settings, self._flags))
        if flags is None or source is None or is_from_notebook:
            return None
        if source and not _fit_one_command(flags, source):
            return None
        flags = flags | {f"source_{name}": source[name] for name in _PER_MODEL if name in source}
        flags |= {"data": self._data, "attack": self._public.attack, **self._attack_options}
        words = ["robust-det", "evaluate"]
        for name, value in flags.items():
            words.append(flag_of(name))
            if isinstance(value, tuple | list):  # a tile's width and height
                words.append("x".join(map(str, value)))
            elif value is not True:
                words.append("none" if value is None else str(value))
        return shlex.join([*words, "--save-images"])

    def write(self, figures: Mapping[str, object]) -> Path:
        names = {"photo": self.photo.name, "model": self.models.detector.name}
        trial = names | {"settings": vars(self._public), "figures": figures}
        write_json(self.folder / "trial.json", trial, indent=1)
        for name, text in ("repeat.sh", self.command), ("repeat.py", self.python):
            if text is not None:
                write_text(self.folder / name, text + "\n")
        save_image(self.attacked, self.folder / "attacked.png")
        save_image(self.photo.image, self.folder / "clean.png")
        for role, classes in self._classes.items():
            lines = (f"{name or 'N/A'}\n" for name in classes)
            write_text(self.folder / f"{role}-classes.txt", "".join(lines))
        if self.photo.truth is not None:
            write_json(self.folder / "labels.json", self._as_coco(self.photo.truth))
        return self.folder

    @cached_property
    def _public(self) -> Settings:
        """The settings, with any text for the user's code hidden."""
        settings = self.settings
        return replace(
            settings,
            attack=public_spec(settings.attack),
            objective=settings.objective and public_spec(settings.objective),
            defense=settings.defense and public_spec(settings.defense),
        )

    @cached_property
    def _flags(self) -> dict[str, Flags | None]:
        """The flags that rebuild the detector and any source model."""
        flags = {"detector": _flags_of(self.models.detector, self._public.defense)}
        if self.models.source:
            flags["source"] = _flags_of(self.models.source, None)
        for role in self._classes:
            if role_flags := flags[role]:
                role_flags["classes"] = self._path(f"{role}-classes.txt")
        return flags

    @property
    def _classes(self) -> dict[str, Sequence[str | None]]:
        source = self.models.source
        classes = {"detector": self.classes, "source": source and source.classes}
        return {role: names for role, names in classes.items() if names}

    @property
    def _attack_options(self) -> dict[str, object]:
        values = {name: getattr(self._public, name) for name in SHARED}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def _data(self) -> str:
        return self._path("clean.png" if self.photo.truth is None else "labels.json")

    def _path(self, name: str) -> str:
        return (self.folder / name).as_posix()

    def _as_coco(self, truth: Instances[np.ndarray]) -> dict[str, object]:
        objects = truth.as_dict()
        width, height = self.photo.image.size
        columns = to_xywh(objects["boxes"]), objects["labels"], objects["iscrowd"].astype(int)
        names = self._classes["detector"]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return {
            "images": [{"id": 1, "file_name": "clean.png", "width": width, "height": height}],
            "categories": [{"id": n, "name": names[n]} for n in self.photo.labels or ()],
            "annotations": [
                {"id": n, "image_id": 1, "bbox": box, "category_id": label, "iscrowd": crowd}
                for n, (box, label, crowd) in enumerate(rows, 1)
            ],
        }


def _flags_of(detector: Detector, defense: str | None) -> Flags | None:
    """Return the flags that rebuild a detector, or None if flags cannot fully describe it."""
    setup = detector.setup
    about = setup.about
    has_own_stage = len(setup.defenses) > bool(defense) or setup.preprocessing
    is_plain = detector.objective == "training" and setup.tuned and not detector.attack_losses
    if not about.get("is_named") or has_own_stage or not is_plain:
        return None
    numerics = {"seed": detector.seed, "precision": setup.precision, "draws": setup.draws}
    values = {"weights": None, **numerics, **about, "defense": defense}
    return {
        name: values[name]
        for name in ("model", *values)
        if name not in _NO_FLAGS and values[name] != _DEFAULTS.get(name)
    }


def _fit_one_command(detector: Flags, source: Flags) -> bool:
    """Check that a source model needs only its own flags, and those that it shares with the detector."""
    shared = {*detector, *source} - {*_PER_MODEL, *_NOT_FOR_SOURCE, "defense"}
    agree = all(detector.get(name) == source.get(name) for name in shared)
    return agree and _NOT_FOR_SOURCE.isdisjoint(source)


def _keywords(options: Flags) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]
