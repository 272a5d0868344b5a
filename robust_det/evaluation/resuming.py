"""Opens a run folder for a launch, once its records are shown to be of the same work.

The settings and the hashes of weights, data, code and values must be as they were. Code may also
depend on files, variables and services that no hash sees, so some stored images are then replayed.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from robust_det.attacks.black_box.sources import source_detectors
from robust_det.core.files import write_json
from robust_det.core.privacy import without_hidden_texts
from robust_det.evaluation.plan import Task, attack_identity
from robust_det.evaluation.provenance import deployment, identify
from robust_det.evaluation.replay import Replay, finished_rounds, other_work
from robust_det.evaluation.worker import Worker
from robust_det.runs import migration
from robust_det.runs.folder import RunFolder, check_settings, json_digest, new_id, with_jobs
from robust_det.runs.identity import attack_part, changed_names, is_code, marked_volatile, merged
from robust_det.runs.records import Records
from robust_det.runs.schema import Manifest
from robust_det.runs.truth import Truth

# These affect only attacks, so they may change as long as the folder holds none.
_ATTACK_SETTINGS = (
    *("steps", "objective", "attack_losses", "norm", "mask", "every_step"),
    *("precision", "source"),
)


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
            objective = (
                attack.with_objective(plan.attacked).objective if job.traits.gradients else None
            )
            parts[attack_part(job.key)] = attack_identity(attack) | {"objective": objective}
            if job.traits.features and not plan.source:
                for number, source in enumerate(
                    source_detectors(attack.used_source, plan.detector.device)
                ):
                    parts[f"source {number} of {job.key}"] = deployment(source)
            if job.traits.patch and attack.digest:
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
            name=manifest.name or stored.name,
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
            not can_replay or any(finished_rounds(records, job) for job in absent_jobs)
        ):
            raise other_work(self.folder, f"{changed_value} has changed")
        if can_replay:
            self.worker.retry_failed_calls()
            replay = Replay(self.folder, self.worker, records, changed_value)
            replay.check_clean()
            for job, attack in self.tasks:
                replay.check_attack(job, attack, launches)

    def _compare_hashes(self, stored: Manifest, manifest: Manifest, records: Records) -> str | None:
        """Refuse any change but one of the model's values, which may be a cache. Return its name."""
        # An attack that has only failed so far may be mended.
        mendable_parts = {
            attack_part(job.key)
            for job, attack in self.tasks
            if job.traits == attack.traits and not finished_rounds(records, job)
        }
        changed_value = None
        for part, hashes in manifest.identity.items():
            changed = changed_names(stored.identity.get(part, {}), hashes)
            if not changed or part in mendable_parts:
                continue
            if part != "model" or is_code(changed[0]):
                raise other_work(self.folder, f"{changed[0]} has changed")
            changed_value = changed[0]
        return changed_value


def check_continues(folder: RunFolder, stored: Manifest, wanted: Manifest) -> None:
    """Refuse a folder whose format or settings do not allow this launch."""
    migration.check_continuable(stored.format, folder.path)
    if stored.attacks and wanted.is_black_box and not stored.is_black_box:
        raise ValueError(
            f"{folder.path} holds white-box attacks; drop --black-box, or give another --out"
        )
    if stored.iou_types != wanted.iou_types:
        raise ValueError(
            f"{folder.path} scores other masks or keypoints than this launch would. Repeat its "
            "labels and options, or give another --out."
        )
    old, new = msgspec.to_builtins([stored.settings, wanted.settings])
    check_settings(folder.path, old, new, () if stored.attacks else _ATTACK_SETTINGS)
