"""Opens a run folder for a launch, once its records are shown to be of the same work.

Changed code is refused. A changed value in the model may be only a cache, so all its clean
detections are then recomputed and compared. A user's own code may also depend on files, variables
and modules that no hash sees, so a few stored images are always replayed through it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, takewhile

import msgspec
import numpy as np
from msgspec.structs import replace as amended

from robust_det.attacks.base import Attack, Batched
from robust_det.core.files import write_json
from robust_det.core.fingerprint import Fingerprint
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.inspection import missed_objects
from robust_det.evaluation.plan import Task, attack_identity
from robust_det.evaluation.provenance import deployment, identify, launch_facts
from robust_det.evaluation.worker import Prepared, Round, Worker, checked_objective
from robust_det.runs.folder import RunFolder, check_settings, new_id, with_jobs
from robust_det.runs.identity import attack_part, differences, merged, part_names, part_of, without
from robust_det.runs.records import Location, Records
from robust_det.runs.schema import CLEAN, FORMAT, Identity, Job, Manifest, Record
from robust_det.runs.truth import Truth

# These affect only attacks, so they may change as long as the folder holds none.
_ATTACK_SETTINGS = (
    *("steps", "objective", "attack_losses", "norm", "mask", "every_step"),
    *("precision", "source"),
)
_REPLAYED = 3
_REPLAYED_WITHOUT_WEIGHTS = 20
_ATTACKED_AGAIN = 3
_MOST_DRIFT = 0.1  # in image score
_PROJECTIONS = 64


class Resumption:
    def __init__(self, folder: RunFolder, worker: Worker) -> None:
        self.folder = folder
        self.worker = worker
        self.tasks: list[Task] = []

    def begin(self, wanted: Manifest, truth: Truth) -> Manifest:
        """Start a run, or check that this launch continues the one here, and add its new jobs."""
        stored = self.folder.manifest() if self.folder.started else None
        if stored is None:
            self.folder.check_unused()
        else:
            check_continues(self.folder, stored, wanted)
        plan = self.worker.plan
        jobs = with_jobs(
            stored.attacks if stored else [], [job for job, _ in plan.tasks], plan.options.norm
        )
        self.tasks = plan.tasks_in(jobs)
        identity = identify(self._parts())
        identity.probes = self._probes()
        asked = [job.key for job, _ in self.tasks]
        manifest = amended(wanted, attacks=jobs, asked=asked, id=new_id(), identity=identity)
        if stored is not None:
            records = Records(self.folder, stored).refresh()
            # An attack that has only failed so far may be fixed.
            empty = {
                attack_part(job.key)
                for job, attack in self.tasks
                if job.traits == attack.traits and not any(_done(records, job))
            }
            then = without(stored.identity or Identity(), empty)
            self._check_model(stored, records, then, identity)
            self._check_attacks(stored, records, then, identity)
            manifest = self._continued(stored, manifest, merged(then, identity))
        self._at_start = identity
        self.folder.save(manifest)
        write_json(self.folder.path / "truth.json", msgspec.to_builtins(truth))
        return manifest

    def end(self) -> None:
        """Mark what the run itself changed, such as a call counter, so that a resume ignores it."""
        if changed := list(chain(*differences(self._at_start, identify(self._parts())))):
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
            parts[attack_part(job.key)] = attack_identity(attack) | {"objective": objective}
        return parts

    def _continued(self, stored: Manifest, manifest: Manifest, identity: Identity) -> Manifest:
        # Earlier attacks keep their description, and all records keep the same number of draws.
        adaptation = amended(manifest.adaptation, scored_draws=stored.adaptation.scored_draws)
        if not any(job.traits.gradients for job, _ in self.tasks):
            adaptation = stored.adaptation
        return amended(
            manifest,
            adaptation=adaptation,
            format=FORMAT,
            id=stored.id,
            launches=stored.launches + manifest.launches,
            identity=identity,
            unsealed=stored.unsealed,
        )

    def _check_model(
        self, stored: Manifest, records: Records, then: Identity, now: Identity
    ) -> None:
        code, values = differences(then, now)
        if refused := code + [path for path in values if part_of(path) != "model"]:
            if name := now.built_in.get(refused[0]):
                raise self._refusal(f"{refused[0]} is now {name}, which gives other results")
            raise self._refusal(f"{refused[0]} has changed")
        if not self._draws_alike(stored):
            return
        doubts = [path for path in values if part_of(path) == "model"]
        cause = f"{doubts[0]} has changed, and " if doubts else ""
        has_weights = self.worker.scoring.adapter.model.state_dict()
        count = _REPLAYED if has_weights else _REPLAYED_WITHOUT_WEIGHTS
        done = _done(records, Job(CLEAN, key=CLEAN))
        for record in map(records.read, islice(done, None if doubts else count)):
            try:
                ((again, _),) = self.worker.clean([self._prepare(record.image)])
            except Exception:  # a service may fail now and then, which does not show a change
                continue
            if not _same_detections(record, again):
                raise self._refusal(f"{cause}the detections on image {record.image} have changed")
        for name in then.probes.keys() & now.probes.keys():
            if not _same_gradient(then.probes[name], now.probes[name]):
                raise self._refusal(f"{cause}the gradient of {name} is different now")

    def _check_attacks(
        self, stored: Manifest, records: Records, then: Identity, now: Identity
    ) -> None:
        source, last = self.worker.plan.source, stored.launches[-1]
        here = launch_facts(self.worker.scoring)
        is_same_machine = (
            last.hardware == here.hardware and last.versions["torch"] == here.versions["torch"]
        )
        parts = self._parts()
        for job, attack in self.tasks if self._draws_alike(stored) else ():
            name = attack_part(job.key)
            own = {name: parts[name], "source": source and source.setup.defenses}
            if name not in part_names(then) and any(_done(records, job)):
                raise self._refusal(f"its {job.spec} is from format 1, which cannot be continued")
            if not job.suite and Fingerprint(own, read_tensor=id).has_foreign_code:
                is_unbatched = last.batch_size == here.batch_size == 1
                is_alone = not isinstance(attack, Batched) or is_unbatched
                self._replay(records, job, attack, is_same_machine and is_alone)

    def _replay(self, records: Records, job: Job, attack: Attack, is_exact: bool) -> None:
        """Repeat a few images of the last round that has records, and refuse different results.

        Another processor or batch size rounds differently, and many steps magnify that. In that
        case, and for a non-deterministic attack, only the mean image score must stay close.
        """
        rounds = list(takewhile(lambda pair: pair[1], records.rounds(job)))
        if not rounds:
            return
        *earlier, (basis, locations) = rounds
        seen = [self.worker.seen_matches(records, each) for _, each in earlier]
        round_ = Round(job, len(earlier), basis, attack.review(seen) if earlier else None)
        done = (location for location in locations.values() if not location.failed)
        drifts = []
        for record in map(records.read, islice(done, _ATTACKED_AGAIN)):
            replay = partial(self.worker.attack, round_, attack, [self._prepare(record.image)])
            try:
                again = replay()[0][0]
                differs = is_exact and not _same_detections(record, again)
                differs = differs and _same_detections(again, replay()[0][0])
            except Exception:  # a failure does not show a change, and the run reports its own
                continue
            drifts.append(math.inf if differs else again.score - record.score)
        if drifts and abs(np.mean(drifts)) > _MOST_DRIFT:
            raise self._refusal(f"{job.spec} has other results now")

    def _draws_alike(self, stored: Manifest) -> bool:
        """Check whether random draws match the stored run's; each kind of device draws its own."""
        scoring = self.worker.scoring
        return not scoring.is_random or stored.launches[-1].device.startswith(scoring.device.type)

    def _probes(self) -> dict[str, list[float]]:
        """Return a projected gradient for each attack's objective, on the first image with objects."""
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
                    probes[attack_part(job.key)] = known[name]
        return probes

    def _projected_gradient(self, detector: Detector) -> list[float]:
        try:
            prepared = self._prepare(self.worker.probed[0])
            with without_tf32(detector.device):
                exact = detector.with_setup(precision="fp32", draws=1)
                (gradient,) = exact.gradients([prepared.attacked.image], [prepared.attacked.target])
        except Exception:  # the run itself meets this too, and reports it for that image
            return []
        values = gradient.flatten().double().cpu().nan_to_num(0, 0, 0)
        random = np.random.default_rng(0)
        signs = random.choice([-1, 1], len(values))
        bins = random.integers(_PROJECTIONS, size=len(values))
        return [float(f"{each:.4g}") for each in np.bincount(bins, signs * values.numpy())]

    def _prepare(self, index: int) -> Prepared:
        return self.worker.prepare(index, self.worker.dataset.image(index))

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.folder.path} holds the records of other work: {cause}. "
            "Undo the change, or give another --out."
        )


def check_continues(folder: RunFolder, stored: Manifest, wanted: Manifest) -> None:
    if stored.format == 1:
        raise ValueError(
            f"{folder.path} is of format 1, which can be read but not continued; give a new --out"
        )
    if stored.attacks and wanted.is_black_box and not stored.is_black_box:
        raise ValueError(
            f"{folder.path} holds white-box attacks; drop --black-box, or give another --out"
        )
    old, new = msgspec.to_builtins([stored.settings, wanted.settings])
    check_settings(folder.path, old, new, () if stored.attacks else _ATTACK_SETTINGS)


def _done(records: Records, job: Job) -> Iterator[Location]:
    """Return the locations of the successful records of the job's first round."""
    locations = records.places(job.round_key(0)).values()
    return (location for location in locations if not location.failed)


def _same_detections(old: Record, new: Record) -> bool:
    """Check that two sets of detections match, allowing 2% to differ through rounding."""
    one, other = old.detections(), new.detections()
    twins = one.labels[:, None] == other.labels
    twins &= np.abs(one.scores[:, None] - other.scores) < 5e-4
    twins &= (np.abs(one.boxes[:, None] - other.boxes) < 0.25).all(2)
    return max((~twins.any(axis)).sum() for axis in (0, 1)) <= len(one) // 50


def _same_gradient(old: Sequence[float], new: Sequence[float]) -> bool:
    """Check that two gradients match loosely, since rounding flips a few ReLUs and proposals."""
    return bool(np.linalg.norm(np.subtract(old, new)) <= 0.25 * np.linalg.norm(old))
