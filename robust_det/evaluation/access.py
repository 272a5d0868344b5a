"""What the attacker gets of each model: answers alone, a source's gradients, or its maps."""

from collections.abc import Sequence
from dataclasses import replace

from robust_det.attacks.base import Attack
from robust_det.attacks.black_box import Noise
from robust_det.core.specs import counted
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, LabelMap, match_classes, wanted_names
from robust_det.detectors.detector import Detector
from robust_det.detectors.ensemble import members_of
from robust_det.runs.results import Summary
from robust_det.runs.schema import Job

QUERY_ONLY = "The model gives no gradients"


def asked_for(detector: Detector, dataset: Dataset, label_map: LabelMap | None) -> Detector:
    """An open-vocabulary model without classes of its own takes the data's."""
    return replace(detector, adapter=detector.adapter.asked_for(wanted_names(dataset, label_map)))


def check_access(job: Job, attack: Attack, source: Detector | None, attacked: Detector) -> None:
    if job.traits.features:
        if source is None:
            raise ValueError(
                f"{job.name} is crafted on other models; name one with --source-model "
                "(in Python, source=), such as facebook/detr-resnet-50"
            )
        for member in members_of(source):
            member.require("features", job.name)
    elif len(members_of(attacked)) > 1 and _reads_classes(job, attack):
        raise ValueError(
            f"{job.name} is crafted on one model; give one --source-model, or use --attack transfer"
        )
    elif job.traits.gradients and not job.suite and getattr(attack, "steps", None) != 0:
        trains = attack.aim(attacked).objective == "training"
        attacked.require("losses" if trains else "candidates", job.spec)
    if only_answers(attacked) and source is None and attack.ball and not attack.ball.quantize:
        raise ValueError(
            f"{attacked.name} is only asked, with stored images; drop --threat resized"
        )


def only_answers(detector: Detector) -> bool:
    return detector.capabilities == {"detect"}


def caveats(detector: Detector, dataset: Dataset) -> list[str]:
    """Those of the data and of the attacker's access, which stand beside every figure."""
    bound = f"{QUERY_ONLY}. An attacker who has them may leave far less AP than any shown here."
    return [*dataset.caveats, *[bound] * only_answers(detector)]


def could_only_ask(notes: Sequence[str], source: object) -> bool:
    """Of a stored run: whether its attacker had neither the model's gradients nor a source."""
    return source is None and any(note.startswith(QUERY_ONLY) for note in notes)


def note_queries(summary: Summary) -> None:
    """Say how often an attacker who could only ask did so."""
    for entry in summary.attacks if could_only_ask(summary.notes, summary.settings.source) else ():
        # A suite also asks once for each member's result, to choose among them.
        entry.queries += len(entry.members or ()) * summary.images
        if queries := round(entry.queries / summary.images):
            entry.notes.append(f"the attacker could only ask, {counted(queries, 'time')} an image")


def source_classes(
    source: Detector,
    tasks: Sequence[tuple[Job, Attack]],
    dataset: Dataset,
    label_map: LabelMap | None,
) -> ClassMatch:
    """Where no attack reads them and they do not fit the data, every object gets one label."""
    try:
        return match_classes(dataset, source.classes, source.labels, label_map)
    except ValueError:
        if reads_classes(tasks):
            raise
    return ClassMatch([source.labels.start] * len(dataset.classes), [], [])


def reads_classes(tasks: Sequence[tuple[Job, Attack]]) -> bool:
    return any(_reads_classes(*task) for task in tasks)


def _reads_classes(job: Job, attack: Attack) -> bool:
    may_search = job.traits.gradients or job.eps is not None
    return may_search and not (job.traits.features or isinstance(attack, Noise))
