"""Finds attacks, objectives, defenses, model families and label readers by name.

The built-in ones are listed as "module:name", so that `--help` can show them without importing torch.
"""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pkgutil import resolve_name
from typing import Any, TypeVar

T = TypeVar("T")


class Registry(Mapping[str, Any]):
    """Maps names to classes or functions. `also` says what else a user may give in place of a name."""

    def __init__(self, kind: str, built_in: Mapping[str, str], also: str = "") -> None:
        self.kind = kind
        self.also = also
        self._entries: dict[str, Any] = {
            name: f"robust_det.{reference}" for name, reference in built_in.items()
        }

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that adds a class or function of your own under this name."""
        if isinstance(self._entries.get(name), str):
            raise ValueError(f"{name} is a built-in {self.kind}; register yours under another name")

        def add(thing: T) -> T:
            self._entries[name] = thing
            return thing

        return add

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        return resolve_name(entry) if isinstance(entry, str) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def name_of(self, thing: object) -> str | None:
        reference = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
        names = (name for name, each in self._entries.items() if each is thing or each == reference)
        return next(names, None)

    def summary(self, name: str) -> str:
        """Return the first line of an entry's docstring."""
        return (inspect.getdoc(self[name]) or "").partition("\n")[0]

    def choices(self) -> str:
        return ", ".join([*self, self.also] if self.also else self)

    def unknown(self, name: object) -> ValueError:
        hint = did_you_mean(str(name), self)
        return ValueError(f"unknown {self.kind} {name!r}.{hint} Use {self.choices()}.")


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), spellings, 1, likeness)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def versioned_name(thing: object) -> str | None:
    """Return a registered class's or function's name with its revision, such as "afog r2".

    Stored runs know built-in code by this, so it can be renamed and moved. Raise the `revision`
    attribute whenever its results change, so that no run mixes results of both.
    """
    for registry in (ATTACKS, OBJECTIVES, DEFENSES, FAMILIES):
        if name := registry.name_of(thing):
            return f"{name} r{getattr(thing, 'revision', 1)}"
    return None


ATTACKS = Registry(
    "attack",
    {
        "ap-descent": "attacks.ap_descent:APDescent",
        "auto": "attacks.suite:Auto",
        "apgd": "attacks.apgd:APGD",
        "pgd": "attacks.art_classes:PGD",
        "fgsm": "attacks.art_classes:FGSM",
        "bim": "attacks.art_classes:BIM",
        "mim": "attacks.art_classes:MIM",
        "guided": "attacks.black_box.guided:Guided",
        "square": "attacks.black_box.random_search:Square",
        "noise": "attacks.black_box.random_search:Noise",
        "transfer": "attacks.black_box.transfer:Transfer",
        "min-eps": "attacks.min_eps:MinEps",
        "patch": "attacks.patches.attacks:Patch",
        "random-patch": "attacks.patches.attacks:RandomPatch",
        "adaptive-patch": "attacks.patches.attacks:AdaptivePatch",
        "spatial": "attacks.transforms:Spatial",
        "color": "attacks.transforms:Color",
        "corruption": "attacks.corruption:Corruption",
        "tog": "attacks.literature.tog:TOG",
        "dag": "attacks.literature.dag:DAG",
        "cwa": "attacks.literature.cwa:CWA",
        "afog": "attacks.literature.afog:AFOG",
    },
    also="none, the name of an ART class, or module:name",
)
OBJECTIVES = Registry(
    "objective",
    {
        "vanish": "objectives.standard:Vanish",
        "hide": "objectives.standard:Hide",
        "fabricate": "objectives.standard:Fabricate",
        "mislabel": "objectives.standard:Mislabel",
        "mislocalise": "objectives.standard:Mislocalise",
        "ap": "objectives.standard:LowerAP",
        "class-loss": "objectives.losses:ClassLoss",
        "box-loss": "objectives.losses:BoxLoss",
    },
    also="training, or module:name",
)
DEFENSES = Registry(
    "defense",
    {
        "jpeg": "defenses.named:jpeg",
        "smoothing": "defenses.named:smoothing",
        "squeezing": "defenses.named:squeezing",
        "gaussian": "defenses.named:gaussian",
        "lgs": "defenses.lgs:LocalGradientSmoothing",
    },
    also="or module:name",
)
FAMILIES = Registry(
    "model family",
    {
        "huggingface": "detectors.huggingface.adapter:HuggingFaceAdapter",
        "backbone": "detectors.wrappers.backbone:BackboneAdapter",
        "maite": "detectors.wrappers.functions:MaiteAdapter",
        "retinanet": "detectors.torchvision.one_stage:RetinaNetAdapter",
        "fcos": "detectors.torchvision.one_stage:FCOSAdapter",
        "ssd": "detectors.torchvision.one_stage:SSDAdapter",
        "onnx": "detectors.onnx.adapter:OnnxAdapter",
        "owlvit": "detectors.huggingface.open_vocabulary:OwlAdapter",
        "owlv2": "detectors.huggingface.open_vocabulary:Owlv2Adapter",
        "grounding-dino": "detectors.huggingface.open_vocabulary:GroundingDinoAdapter",
        "function": "detectors.wrappers.functions:FunctionAdapter",
        "rcnn": "detectors.torchvision.two_stage:TwoStageAdapter",
        "yolo": "detectors.yolo:YoloAdapter",
    },
)
READERS = Registry(
    "data format",
    {
        "coco": "data.formats.coco:Coco",
        "cvat": "data.formats.cvat:Cvat",
        "darknet": "data.formats.darknet:Darknet",
        "kitti": "data.formats.lines:Kitti",
        "visdrone": "data.formats.lines:VisDrone",
        "dota": "data.formats.lines:Dota",
        "huggingface": "data.formats.huggingface:ImageFolder",
        "labelme": "data.formats.labelme:LabelMe",
        "csv": "data.formats.table:Csv",
        "voc": "data.formats.voc:Voc",
        "yolo": "data.formats.yolo:Yolo",
    },
)
