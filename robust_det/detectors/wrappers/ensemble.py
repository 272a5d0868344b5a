"""Several source models as one detector, whose only gradients are those of the backbone features."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.stack.setup import DetectorSetup


class Ensemble(Adapter):
    """An ensemble whose members keep their own weights, size, defenses and device. The first detects."""

    def __init__(self, members: Sequence[Detector]) -> None:
        models = nn.ModuleList(source.adapter.model for source in members)
        super().__init__(models, members[0].classes or members[0].labels.stop)
        self.first_label = members[0].labels.start
        # What a run folder hashes; the detectors themselves also hold caches.
        self.deployments = [(member.adapter, member.setup.chain) for member in members]
        self._cached_members = list(members)

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return self._cached_members[0].detect(images)


def ensemble_of(members: Sequence[Detector]) -> Detector:
    if not members:
        raise ValueError("source is an empty list; give a model, or None")
    first = members[0]
    if len(members) == 1:
        return first
    ensemble = Ensemble(members)
    about = {"model": " and ".join(member.name for member in members)}
    setup = DetectorSetup.of(ensemble, first.device, precision=first.setup.precision, about=about)
    return Detector(setup=setup, seed=first.seed, batching=replace(first.batching))


def members_of(detector: Detector) -> list[Detector]:
    adapter = detector.adapter
    return adapter._cached_members if isinstance(adapter, Ensemble) else [detector]
