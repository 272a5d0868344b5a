"""The attacker's access to each model: detections alone, or a source's gradients or features."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from robust_det.attacks.base import Attack
from robust_det.attacks.black_box.random_search import Noise
from robust_det.attacks.black_box.sources import source_detectors
from robust_det.attacks.suite import Auto
from robust_det.core import defaults
from robust_det.core.settings import AttackSettings, EvaluateOptions
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, LabelMap, wanted_names
from robust_det.detectors.detector import Detector
from robust_det.detectors.wrappers.ensemble import members_of
from robust_det.detectors.wrappers.functions import FunctionAdapter
from robust_det.evaluation.class_order import checked_classes
from robust_det.runs.schema import Job

_EXAMPLES = 3  # spares, in case the model fails on the first image


class Task(NamedTuple):
    """A job, with the attack that does it."""

    job: Job
    attack: Attack


def asked_for(detector: Detector, dataset: Dataset, label_map: LabelMap | None) -> Detector:
    """Prepare a detector for the data, whose first images it is tried on.

    An open-vocabulary model without classes of its own takes the data's.
    """
    adapter = detector.adapter.asked_for(wanted_names(dataset, label_map))
    with_objects = (n for n, sample in enumerate(dataset.samples) if len(sample.boxes))
    examples = []
    for index in list(islice(with_objects, _EXAMPLES)) or [0]:
        with suppress(Exception):  # the run itself meets this too, and reports it for that image
            examples.append(dataset.image(index).to(detector.device, detector.dtype))
    return detector.with_setup(adapter=adapter, examples=examples)


def check_access(job: Job, attack: Attack, source: Detector | None, attacked: Detector) -> None:
    """Refuse an attack that needs more than the model that it runs on gives, or its sources."""
    if job.traits.features:
        sources = source_detectors(attack.used_source or source, attacked.device)
        if not (sources or job.traits.queries):
            raise ValueError(f"{job.name} is crafted on other models; drop --source-model none")
        for member in sources:
            member.require("features", job.name)
    elif len(members_of(attacked)) > 1 and _reads_classes(job, attack):
        raise ValueError(
            f"{job.name} is crafted on one model; give one --source-model, or use --attack transfer"
        )
    elif job.traits.gradients and not job.suite and getattr(attack, "steps", None) != 0:
        trains = attack.with_objective(attacked).objective == "training"
        attacked.require("losses" if trains else "candidates", job.spec)
    if (
        attacked.is_black_box
        and attacked is not source
        and attack.ball
        and not attack.ball.quantize
    ):
        raise ValueError(
            f"{attacked.name} is a black box, which takes stored images; drop --threat resized"
        )


def runs_on_scored_model(attack: Attack, scored: Detector) -> bool:
    """Check whether an attack queries the scored model, also in a run that has a source model."""
    if attack.traits.features and attack.traits.queries:
        return True
    return (attack.traits.queries or isinstance(attack, Auto)) and scored.is_black_box


def lacks_gradients(detector: Detector) -> bool:
    """Check for a black box that nobody asked for. A function or a MAITE model may be a service."""
    is_asked_for = detector.setup.black_box or isinstance(detector.adapter, FunctionAdapter)
    return "candidates" in detector.adapter.withheld and not is_asked_for


def source_classes(
    source: Detector,
    tasks: Sequence[Task],
    dataset: Dataset,
    label_map: LabelMap | None,
) -> ClassMatch:
    """Match the source's classes to the data. If that fails and no attack needs them, use one label."""
    try:
        return checked_classes(source, dataset, label_map)
    except ValueError:
        if reads_classes(tasks):
            raise
    return ClassMatch([source.labels.start] * len(dataset.classes), [], [])


def reads_classes(tasks: Sequence[Task]) -> bool:
    return any(_reads_classes(*task) for task in tasks)


def _reads_classes(job: Job, attack: Attack) -> bool:
    may_search = job.traits.gradients or job.eps is not None
    return may_search and not (
        job.traits.features or job.on_scored_model or isinstance(attack, Noise)
    )


def default_attack(
    detector: Detector,
    source: Detector | None,
    objective: object = None,
    queries_only: bool = False,
) -> str:
    """Choose the strongest attack that the models and the objective allow."""
    attacked = source or detector
    has_objective = objective is not None or attacked.objective != "training"
    has_features = not source or all(
        "features" in model.capabilities for model in members_of(source)
    )
    if detector.is_black_box and has_features and not (source and has_objective):
        return "square" if queries_only else "guided"
    # An attack on a source's heads hardly moves another model.
    if source and "features" in source.capabilities and not has_objective:
        return "transfer"
    if len(members_of(attacked)) > 1:
        return "transfer"
    if "candidates" not in attacked.capabilities:
        return "pgd" if "losses" in attacked.capabilities else "square"
    return "apgd" if has_objective else defaults.ATTACK


def check_resized_threat(
    options: EvaluateOptions, detector: Detector, source: Detector | None
) -> None:
    """Refuse whatever has no single resized image to attack or to save."""
    if options.save_images:
        raise ValueError(
            "a PNG cannot hold the resized float image; drop --save-images or --threat resized"
        )
    if detector.setup.tiling:
        raise ValueError("each tile is resized on its own; drop --threat resized or --tile")
    if source:
        raise ValueError("two models resize differently, so transfer needs --threat stored")


def check_job_kind(
    job: Job, settings: AttackSettings, detector: Detector, source: Detector | None
) -> None:
    """Refuse a corruption or a min-eps search under a threat model in which it has no meaning."""
    if job.kind != "attack" and settings.threat != "stored":
        raise ValueError(f"{job.name} acts on the stored 8-bit image; drop --threat resized")
    if job.kind != "min-eps":
        return
    if settings.norm != "inf":
        raise ValueError(f"{job.name} counts 8-bit levels in the L-inf norm; drop --norm")
    if source:
        raise ValueError(f"{job.name} must query the scored model; drop --source-model")
    if detector.is_random:
        raise ValueError(
            f"{job.name} needs repeatable detections, and the defense is random; give "
            "several --eps to another attack"
        )
