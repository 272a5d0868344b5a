"""Opens a run folder for a launch, once its records are shown to be of the same work.

The settings and the hashes of weights, data, code and values must be as they were. Code may also
depend on files, variables and services that no hash sees, so some stored images are then replayed.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from robust_det.attacks.base import Attack, Batched
from robust_det.core.files import write_json
from robust_det.core.messages import Meter
from robust_det.core.privacy import public_error, without_hidden_texts
from robust_det.evaluation.plan import Task, attack_identity
from robust_det.evaluation.provenance import deployment, identify
from robust_det.evaluation.worker import Worker
from robust_det.runs import migration
from robust_det.runs.folder import RunFolder, check_settings, json_digest, new_id, with_jobs
from robust_det.runs.identity import attack_part, changed_names, is_code, marked_volatile, merged
from robust_det.runs.records import Location, Records
from robust_det.runs.schema import CLEAN, Job, Launch, Manifest, Record
from robust_det.runs.truth import Truth

T = TypeVar("T")
logger = logging.getLogger(__name__)

# These affect only attacks, so they may change as long as the folder holds none.
_ATTACK_SETTINGS = (
    *("steps", "objective", "attack_losses", "norm", "mask", "every_step"),
    *("precision", "source"),
)
_CLEAN_REPLAYS = 20
_ATTACKED_REPLAYS = 4  # for each attack
_ATTEMPTS = 3  # at one replay, since a service may fail now and then
_MOST_DRIFT = 0.1  # of the mean image score, where results cannot be repeated exactly


class Resumption:
    """Starts a run, or checks that a launch continues the one in its folder."""

    def __init__(self, folder: RunFolder, worker: Worker) -> None:
        self.folder = folder
        self.worker = worker
        self.tasks: list[Task] = []

    def begin(self, wanted: Manifest, truth: Truth) -> Manifest:
        """Save and return the manifest, with this launch and its new jobs added."""
        plan = self.worker.plan
        asked_jobs = [job for job, _ in plan.tasks]
        stored = self.folder.manifest() if self.folder.started else None
        if stored is None:
            self.folder.check_unused()
        else:
            check_continues(self.folder, stored, wanted)
        known_jobs = migration.with_current_specs(stored.attacks, asked_jobs) if stored else []
        jobs = with_jobs(known_jobs, asked_jobs, plan.options.norm)
        self.tasks = plan.tasks_in(jobs)
        asked_keys = [job.key for job, _ in self.tasks]
        identity = identify(self._parts())
        manifest = replace(wanted, attacks=jobs, asked=asked_keys, id=new_id(), identity=identity)
        if stored is not None:
            self._check_same_work(stored, manifest)
            manifest = self._continued(stored, manifest)
        self.folder.save(manifest)
        write_json(self.folder.path / "truth.json", msgspec.to_builtins(truth))
        return manifest

    def end(self) -> None:
        """Mark the values that the run itself has changed, so that a resume ignores them."""
        manifest = self.folder.manifest()
        identity = marked_volatile(manifest.identity, identify(self._parts()))
        if identity != manifest.identity:
            self.folder.save(replace(manifest, identity=identity))

    def _parts(self) -> dict[str, dict[str, object]]:
        plan = self.worker.plan
        parts = {"model": deployment(plan.detector)}
        if plan.source and self.tasks:
            parts["source"] = deployment(plan.source)
        for job, attack in self.tasks:
            objective = attack.aim(plan.attacked).objective if job.traits.gradients else None
            parts[attack_part(job.key)] = attack_identity(attack) | {"objective": objective}
            if job.traits.patch and job.digest:
                file = Path(vars(attack)["file"]).resolve()
                parts[f"patch {json_digest(str(file))[:12]}"] = {file.name: job.digest}
        return parts

    def _continued(self, stored: Manifest, manifest: Manifest) -> Manifest:
        # Earlier attacks keep their description, and all records keep the same number of draws.
        adaptation = replace(manifest.adaptation, scored_draws=stored.adaptation.scored_draws)
        if not any(job.traits.gradients for job, _ in self.tasks):
            adaptation = stored.adaptation
        # A text that is hidden now must not stay in an earlier command.
        earlier_launches = [
            replace(launch, command=launch.command and without_hidden_texts(launch.command))
            for launch in stored.launches
        ]
        return replace(
            manifest,
            adaptation=adaptation,
            id=stored.id,
            launches=earlier_launches + manifest.launches,
            identity=merged(stored.identity, manifest.identity),
            unsealed=stored.unsealed,
        )

    def _check_same_work(self, stored: Manifest, manifest: Manifest) -> None:
        records = Records(self.folder, stored).refresh()
        changed_value = self._compare_hashes(stored, manifest, records)
        launches = stored.launches + manifest.launches
        # Each kind of device draws other random numbers.
        device_kinds = {launch.device.partition(":")[0] for launch in launches}
        can_replay = len(device_kinds) == 1 or not self.worker.scoring.is_random
        absent_jobs = [job for job in stored.attacks if job.key not in manifest.asked]
        if changed_value and (
            not can_replay or any(_finished(records, job) for job in absent_jobs)
        ):
            raise _refusal(self.folder, f"{changed_value} has changed")
        if can_replay:
            self.worker.retry_failed_calls()
            replay = _Replay(self.folder, self.worker, records, changed_value)
            replay.check_clean()
            for job, attack in self.tasks:
                replay.check_attack(job, attack, _has_same_arithmetic(launches, attack))

    def _compare_hashes(self, stored: Manifest, manifest: Manifest, records: Records) -> str | None:
        """Refuse any change but one of the model's values, which may be a cache. Return its name."""
        # An attack that has only failed so far may be mended.
        mendable_parts = {
            attack_part(job.key)
            for job, attack in self.tasks
            if job.traits == attack.traits and not _finished(records, job)
        }
        changed_value = None
        for part, hashes in manifest.identity.items():
            changed = changed_names(stored.identity.get(part, {}), hashes)
            if not changed or part in mendable_parts:
                continue
            if part != "model" or is_code(changed[0]):
                raise _refusal(self.folder, f"{changed[0]} has changed")
            changed_value = changed[0]
        return changed_value


class _Replay:
    """Computes stored records again, and refuses other results.

    It takes images from all over the set. After a `changed_value`, it takes every record, and each
    must come out the same.
    """

    def __init__(
        self, folder: RunFolder, worker: Worker, records: Records, changed_value: str | None
    ) -> None:
        self.folder = folder
        self.worker = worker
        self.records = records
        self.changed_value = changed_value
        self.shows_progress = worker.plan.options.progress
        if changed_value and self.shows_progress:
            logger.info("%s has changed, so every stored result is checked.", changed_value)

    def check_clean(self) -> None:
        def detect_again(record: Record) -> Record:
            prepared = self.worker.prepare(record.image, self.worker.dataset.image(record.image))
            return self.worker.clean([prepared])[0][0]

        locations = _successful(self.records.places(CLEAN))
        # Without weights to hash, only its answers tell one release of a service from the next.
        has_weights = bool(self.worker.scoring.adapter.model.state_dict())
        if has_weights and not self.changed_value:
            locations = evenly_spaced(locations, _CLEAN_REPLAYS)
        self._check(locations, detect_again, "the clean pass", is_exact=True)

    def check_attack(self, job: Job, attack: Attack, is_exact: bool) -> None:
        rounds = _finished(self.records, job)
        if self.changed_value:
            locations = [location for locations in rounds for location in locations]
        else:
            # A first round may leave the images clean, and the later ones cost the most.
            locations = evenly_spaced(rounds[:2][-1], _ATTACKED_REPLAYS) if rounds else []
        attack_again = partial(self.worker.replay, self.records, job, attack)
        self._check(locations, attack_again, job.spec, is_exact)

    def _check(
        self,
        locations: Sequence[Location],
        compute: Callable[[Record], Record],
        title: str,
        is_exact: bool,
    ) -> None:
        """Compare each result. Where one cannot be repeated, only the mean score must stay close."""
        drifts = []
        with Meter(self.shows_progress).start(
            f"checking {title}", len(locations), "images"
        ) as meter:
            for record in map(self.records.read, locations):
                again = self._computed(compute, record, title)
                drifts.append(again.score - record.score)
                meter.advance()
                if _same_detections(record, again):
                    continue
                difference = f"{title} has other results now, on image {record.image}"
                if self.changed_value:
                    raise _refusal(
                        self.folder, f"{self.changed_value} has changed, and {difference}"
                    )
                if is_exact and _same_detections(again, self._computed(compute, record, title)):
                    raise _refusal(self.folder, difference)
        if drifts and abs(np.mean(drifts)) > _MOST_DRIFT:
            raise _refusal(self.folder, f"{title} has other results now")

    def _computed(self, compute: Callable[[Record], Record], record: Record, title: str) -> Record:
        for _ in range(_ATTEMPTS):
            try:
                return compute(record)
            except Exception as error:  # the user's code may raise anything
                failure = error
        cause = public_error(f"{type(failure).__name__}: {failure}")
        raise ValueError(
            f"{title} now fails on image {record.image} ({cause}), so the records in "
            f"{self.folder.path} cannot be confirmed. Fix that, or give another --out."
        ) from failure


def check_continues(folder: RunFolder, stored: Manifest, wanted: Manifest) -> None:
    """Refuse a folder whose format or settings do not allow this launch."""
    migration.check_continuable(stored.format, folder.path)
    if stored.attacks and wanted.is_black_box and not stored.is_black_box:
        raise ValueError(
            f"{folder.path} holds white-box attacks; drop --black-box, or give another --out"
        )
    old, new = msgspec.to_builtins([stored.settings, wanted.settings])
    check_settings(folder.path, old, new, () if stored.attacks else _ATTACK_SETTINGS)


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` of the items, from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(position)] for position in positions]


def _refusal(folder: RunFolder, cause: str) -> ValueError:
    return ValueError(
        f"{folder.path} holds the records of other work: {cause}. "
        "Undo the change, or give another --out."
    )


def _successful(locations: dict[int, Location]) -> list[Location]:
    return [locations[image] for image in sorted(locations) if not locations[image].failed]


def _finished(records: Records, job: Job) -> list[list[Location]]:
    """Return the successful records of each round that has any."""
    rounds = (_successful(locations) for _, locations in records.rounds(job))
    return [locations for locations in rounds if locations]


def _has_same_arithmetic(launches: Sequence[Launch], attack: Attack) -> bool:
    """Check that an attack's arithmetic is the same in each launch. Many steps magnify any rounding."""
    machines = [(launch.hardware, launch.versions) for launch in launches]
    is_unbatched = not isinstance(attack, Batched) or all(
        launch.batch_size == 1 for launch in launches
    )
    return is_unbatched and all(machine == machines[0] for machine in machines)


def _same_detections(old: Record, new: Record) -> bool:
    """Check that two sets of detections match, allowing 2% to differ through rounding."""
    before = old.detections()
    after = new.detections()
    is_pair = before.labels[:, None] == after.labels
    is_pair &= np.abs(before.scores[:, None] - after.scores) < 5e-4
    is_pair &= (np.abs(before.boxes[:, None] - after.boxes) < 0.25).all(2)
    unpaired = max((~is_pair.any(axis)).sum() for axis in (0, 1))
    return unpaired <= len(before) // 50
