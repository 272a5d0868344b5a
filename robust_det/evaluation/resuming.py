"""Opens a run folder for a launch, once its records are shown to be of the same work.

Changed code is refused. Changed values within the model may be a mere cache, so its stored answers
are then all computed again and compared. A probe catches what no hash sees, such as a file or a
library that the model reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np
from msgspec.structs import replace as amended

from robust_det.core.files import sha256, write_json
from robust_det.data.truth import TruthDocument
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import without_tf32
from robust_det.evaluation.plan import Task, attack_identity
from robust_det.evaluation.slope import checked_objective, missed_objects
from robust_det.evaluation.worker import Round, Scene, Worker
from robust_det.runs.folder import RunFolder, check_settings, new_id, with_jobs
from robust_det.runs.identity import changed_paths, deployment, identify, merged
from robust_det.runs.records import Records
from robust_det.runs.schema import CLEAN, FORMAT, Identity, Manifest, Record

# These shape attacks alone, so they may change for as long as the folder holds none.
_ATTACK_SETTINGS = (
    *("steps", "objective", "attack_losses", "norm", "mask", "every_step"),
    *("precision", "source"),
)
_REPLAYED = 1
_REPLAYED_WITHOUT_HASHES = 20
_PROJECTIONS = 64


class Resumption:
    def __init__(self, folder: RunFolder, worker: Worker) -> None:
        self.folder = folder
        self.worker = worker
        self.tasks: list[Task] = []

    def begin(self, wanted: Manifest, truth: TruthDocument) -> Manifest:
        """Start a run, or check that this launch continues the one here, and add its new jobs."""
        stored = self.folder.manifest() if self.folder.started else None
        if stored is None:
            self.folder.check_unused()
        else:
            settings = map(msgspec.to_builtins, (stored.settings, wanted.settings))
            check_settings(self.folder.path, *settings, () if stored.attacks else _ATTACK_SETTINGS)
        plan = self.worker.plan
        jobs = with_jobs(stored.attacks if stored else [], [job for job, _ in plan.tasks])
        self.tasks = plan.tasks_in(jobs)
        identity = identify(self._parts())
        identity.probes = self._probes()
        manifest = amended(wanted, attacks=jobs, id=new_id(), identity=identity)
        if stored is not None:
            self._check_same(stored, identity)
            manifest = self._continued(stored, manifest, identity)
        self._at_start = identity
        self.folder.save(manifest)
        write_json(self.folder.path / "truth.json", truth)
        return manifest

    def end(self) -> None:
        """What the work itself has changed, such as a count of calls, says nothing of sameness."""
        if changed := changed_paths(self._at_start.values, identify(self._parts()).values, ()):
            manifest = self.folder.manifest()
            assert manifest.identity is not None
            known = {*manifest.identity.volatile, *changed}
            outermost = (path for path in known if path.rpartition(".")[0] not in known)
            manifest.identity.volatile = sorted(outermost)
            self.folder.save(manifest)

    def _parts(self) -> dict[str, object]:
        plan = self.worker.plan
        parts: dict[str, object] = {"model": deployment(plan.detector)}
        if plan.source and self.tasks:
            parts["source"] = deployment(plan.source)
        for job, attack in self.tasks:
            objective = attack.aim(plan.attacked).objective if job.traits.gradients else None
            parts[_part_name(job.key)] = attack_identity(attack) | {"objective": objective}
        return parts

    def _continued(self, stored: Manifest, manifest: Manifest, identity: Identity) -> Manifest:
        unsealed = stored.unsealed
        if stored.format == 1:
            unsealed = {
                path.name: sha256(path) for path in self.folder.path.glob("records/*.jsonl")
            }
        return amended(
            manifest,
            format=FORMAT,
            id=stored.id or manifest.id,
            launches=stored.launches + manifest.launches,
            identity=merged(stored.identity or Identity(), identity),
            unsealed=unsealed,
        )

    def _check_same(self, stored: Manifest, now: Identity) -> None:
        records, then = Records(self.folder, stored).refresh(), stored.identity or Identity()
        code = changed_paths(then.code, now.code, then.volatile)
        values = changed_paths(then.values, now.values, then.volatile)
        if refused := code + [path for path in values if not path.startswith("model.")]:
            raise self._refusal(f"{refused[0]} has changed")
        device = self.worker.scoring.device.type
        if self.worker.scoring.is_random and not stored.launches[-1].device.startswith(device):
            return  # each kind of device draws its own numbers
        cause = f"{values[0]} has changed, and " if values else ""
        count = _REPLAYED if stored.identity else _REPLAYED_WITHOUT_HASHES
        done = (place for place in records.places(CLEAN).values() if not place.failed)
        for record in map(records.read, islice(done, None if values else count)):
            ((again, _),) = self.worker.clean([self._scene(record.image)])
            if not _same_detections(record, again):
                raise self._refusal(f"{cause}the detections on image {record.image} are others now")
        for name in then.probes.keys() & now.probes.keys():
            if not _same_gradient(then.probes[name], now.probes[name]):
                raise self._refusal(f"{cause}the gradient of {name} is another now")
        hashed = {path.partition(".")[0] for path in then.code}
        for job, attack in self.tasks:
            if _part_name(job.key) not in hashed:
                self._replay_format_1(records, (job, attack), stored.settings.precision)

    def _replay_format_1(self, records: Records, task: Task, precision: str) -> None:
        """It has no hashes, but it has the objective's values on the way up."""
        job, attack = task
        done = (place for place in records.places(job.key).values() if not place.failed)
        probed = sorted(done, key=lambda place: -place.score)[:1]
        for record in map(records.read, probed if job.traits.gradients else ()):
            objective = attack.aim(self.worker.attacked).objective
            if not record.values:
                if checked_objective(attack.aim(self.worker.attacked)).objective is objective:
                    raise self._refusal(
                        f"the objective of {job.spec} cannot be shown to be the same"
                    )
                continue
            ((again, _),) = self.worker.attack(Round(job), attack, [self._scene(record.image)])
            old, new = (np.array(each.values[:2], float) for each in (record, again))
            slack = (1e-3 if precision == "fp32" else 5e-2) * abs(old[0]) + 1e-6
            slack += np.abs(old - old[0]) / 2  # one step can magnify a difference in rounding
            if old.shape != new.shape or (np.abs(old - new) > slack).any():
                raise self._refusal(f"the objective of {job.spec} has other values now")

    def _probes(self) -> dict[str, list[float]]:
        """A gradient for each attack's objective, on the first image that has objects."""
        probes, known = {}, dict[object, list[float]]()
        for job, attack in self.tasks if self.worker.probed else ():
            if job.traits.gradients and not job.suite and not job.unaware:
                detector = attack.aim(self.worker.attacked)
                if detector.objective == "training":  # whose sampling differs between devices
                    detector = replace(detector, objective=missed_objects)
                detector = checked_objective(detector)
                name = repr(detector.objective)
                if name not in known:
                    known[name] = self._projected_gradient(detector)
                if known[name]:
                    probes[job.key] = known[name]
        return probes

    def _projected_gradient(self, detector: Detector) -> list[float]:
        try:
            scene = self._scene(self.worker.probed[0])
            with without_tf32(detector.device):
                exact = replace(detector, precision="fp32", draws=1)
                (gradient,) = exact.gradients([scene.image], [scene.attacked.target])
        except Exception:  # the run itself meets this too, and reports it for that image
            return []
        values = gradient.flatten().double().cpu().nan_to_num(0, 0, 0)
        random = np.random.default_rng(0)
        signs, bins = (
            random.choice([-1, 1], len(values)),
            random.integers(_PROJECTIONS, size=len(values)),
        )
        return [float(f"{each:.4g}") for each in np.bincount(bins, signs * values.numpy())]

    def _scene(self, index: int) -> Scene:
        return self.worker.prepare(index, self.worker.dataset.image(index))

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.folder.path} holds the records of other work: {cause}. "
            "Undo the change, or give another --out."
        )


def _part_name(key: str) -> str:
    return f"attack {key.replace('.', '_')}"


def _same_detections(old: Record, new: Record) -> bool:
    """But for rounding, which may also tip one detection in fifty over a threshold."""
    one, other = old.detections(), new.detections()
    twins = one.labels[:, None] == other.labels
    twins &= np.abs(one.scores[:, None] - other.scores) < 5e-4
    twins &= (np.abs(one.boxes[:, None] - other.boxes) < 0.25).all(2)
    return max((~twins.any(axis)).sum() for axis in (0, 1)) <= len(one) // 50


def _same_gradient(old: Sequence[float], new: Sequence[float]) -> bool:
    """Loosely, since rounding flips a few ReLUs and proposals."""
    return bool(np.linalg.norm(np.subtract(old, new)) <= 0.25 * np.linalg.norm(old))
