"""Opens a run folder for a launch, once its records are shown to be of the same work.

Changed code is refused. Changed values within the model may be a mere cache, so its stored answers
are then all computed again and compared. A changed file, variable or library may not matter either,
so an attack that names one is tried again on a few images. A probe catches what no hash sees.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import msgspec
import numpy as np
from msgspec.structs import replace as amended

from robust_det.attacks.base import Attack
from robust_det.core.files import sha256, write_json
from robust_det.data.truth import TruthDocument
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import without_tf32
from robust_det.evaluation.plan import Task, attack_identity
from robust_det.evaluation.slope import checked_objective, missed_objects
from robust_det.evaluation.worker import Round, Scene, Worker
from robust_det.runs.folder import RunFolder, check_settings, new_id, with_jobs
from robust_det.runs.identity import (
    changes,
    deployment,
    identify,
    merged,
    part_names,
    part_of,
    without,
)
from robust_det.runs.records import Place, Records
from robust_det.runs.schema import CLEAN, FORMAT, Identity, Job, Manifest, Record

# These shape attacks alone, so they may change for as long as the folder holds none.
_ATTACK_SETTINGS = (
    *("steps", "objective", "attack_losses", "norm", "mask", "every_step"),
    *("precision", "source"),
)
_REPLAYED = 1
_REPLAYED_WITHOUT_HASHES = 20
_ATTACKED_AGAIN = 3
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
            check_continues(self.folder, stored, wanted)
        plan = self.worker.plan
        jobs = with_jobs(stored.attacks if stored else [], [job for job, _ in plan.tasks])
        self.tasks = plan.tasks_in(jobs)
        identity = identify(self._parts())
        identity.probes = self._probes()
        manifest = amended(wanted, attacks=jobs, id=new_id(), identity=identity)
        if stored is not None:
            records = Records(self.folder, stored).refresh()
            # An attack that has only failed so far may be mended.
            empty = {
                _part_name(job.key)
                for job, attack in self.tasks
                if job.traits == attack.traits and not any(_done(records, job))
            }
            then = without(stored.identity or Identity(), empty)
            self._check_model(stored, records, then, identity)
            self._check_attacks(stored, records, then, identity)
            manifest = self._continued(stored, manifest, merged(then, identity))
        self._at_start = identity
        self.folder.save(manifest)
        write_json(self.folder.path / "truth.json", truth)
        return manifest

    def end(self) -> None:
        """What the work itself has changed, such as a count of calls, says nothing of sameness."""
        if changed := list(chain(*changes(self._at_start, identify(self._parts())))):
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
            identity=identity,
            unsealed=unsealed,
        )

    def _check_model(
        self, stored: Manifest, records: Records, then: Identity, now: Identity
    ) -> None:
        code, values, surroundings = changes(then, now)
        if refused := code + [path for path in values if part_of(path) != "model"]:
            raise self._refusal(f"{refused[0]} has changed")
        if not self._draws_alike(stored):
            return
        doubts = [path for path in values + surroundings if part_of(path) == "model"]
        cause = f"{doubts[0]} has changed, and " if doubts else ""
        is_hashed = stored.identity and self.worker.scoring.adapter.model.state_dict()
        count = _REPLAYED if is_hashed else _REPLAYED_WITHOUT_HASHES
        done = _done(records, Job(CLEAN, key=CLEAN))
        for record in map(records.read, islice(done, None if doubts else count)):
            ((again, _),) = self.worker.clean([self._scene(record.image)])
            if not _same_detections(record, again):
                raise self._refusal(f"{cause}the detections on image {record.image} are others now")
        for name in then.probes.keys() & now.probes.keys():
            if not _same_gradient(then.probes[name], now.probes[name]):
                raise self._refusal(f"{cause}the gradient of {name} is another now")

    def _check_attacks(
        self, stored: Manifest, records: Records, then: Identity, now: Identity
    ) -> None:
        doubts = {part_of(path): path for path in changes(then, now).surroundings}
        for job, attack in self.tasks if self._draws_alike(stored) else ():
            name = _part_name(job.key)
            if name not in part_names(then):
                self._replay_format_1(records, (job, attack), stored.settings.precision)
            elif doubt := doubts.get(name, doubts.get("source")):
                for record in map(records.read, islice(_done(records, job), _ATTACKED_AGAIN)):
                    if not _same_detections(record, self._attack_again(job, attack, record)):
                        cause = f"{doubt} has changed, and {job.spec} has other results now"
                        raise self._refusal(cause)

    def _draws_alike(self, stored: Manifest) -> bool:
        """Behind a random defense, each kind of device draws its own numbers."""
        scoring = self.worker.scoring
        return not scoring.is_random or stored.launches[-1].device.startswith(scoring.device.type)

    def _attack_again(self, job: Job, attack: Attack, record: Record) -> Record:
        return self.worker.attack(Round(job), attack, [self._scene(record.image)])[0][0]

    def _replay_format_1(self, records: Records, task: Task, precision: str) -> None:
        """It has no hashes, but it has the objective's values on the way up."""
        job, attack = task
        probed = sorted(_done(records, job), key=lambda place: -place.score)[:1]
        for record in map(records.read, probed if job.traits.gradients else ()):
            if not record.values:
                aimed = attack.aim(self.worker.attacked)
                if checked_objective(aimed) is aimed:  # not one of ours
                    raise self._refusal(f"the objective of {job.spec} cannot be shown to be alike")
                continue
            again = self._attack_again(job, attack, record)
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
                    probes[_part_name(job.key)] = known[name]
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
        signs = random.choice([-1, 1], len(values))
        bins = random.integers(_PROJECTIONS, size=len(values))
        return [float(f"{each:.4g}") for each in np.bincount(bins, signs * values.numpy())]

    def _scene(self, index: int) -> Scene:
        return self.worker.prepare(index, self.worker.dataset.image(index))

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.folder.path} holds the records of other work: {cause}. "
            "Undo the change, or give another --out."
        )


def check_continues(folder: RunFolder, stored: Manifest, wanted: Manifest) -> None:
    old, new = msgspec.to_builtins([stored.settings, wanted.settings])
    check_settings(folder.path, old, new, () if stored.attacks else _ATTACK_SETTINGS)


def _done(records: Records, job: Job) -> Iterator[Place]:
    """Of its first round."""
    return (place for place in records.places(job.round_key(0)).values() if not place.failed)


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
