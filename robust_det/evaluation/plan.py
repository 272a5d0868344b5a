"""From what the user asks for to jobs, with everything checked before any work."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from robust_det.attacks.base import Attack
from robust_det.attacks.corruption import Corruption
from robust_det.attacks.resolve import resolve_attack
from robust_det.core import defaults
from robust_det.core.registry import ATTACKS
from robust_det.core.specs import format_eps, parse_number
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector
from robust_det.evaluation.access import check_access
from robust_det.runs.gates import Gate
from robust_det.runs.identity import deployment, identify
from robust_det.runs.schema import IDLE_DEFAULTS, AttackSettings, Job

logger = logging.getLogger(__name__)
Task = tuple[Job, Attack]
_ARTS_BOOKKEEPING = ("estimator", "_estimator", "_summary_writer", "_summary_writer_arg")


@dataclass(frozen=True)
class Plan:
    """`stored` are the jobs in the run folder, whose versions a bare name keeps meaning."""

    detector: Detector
    source: Detector | None
    attacks: Sequence[object]
    budgets: Sequence[float]
    settings: AttackSettings
    objective: object = None
    patch: str | Path | None = None
    save_images: bool = False
    stored: Sequence[Job] = field(default_factory=list)
    threshold: float = defaults.THRESHOLD
    gates: Sequence[Gate] = ()

    @property
    def attacked(self) -> Detector:
        """The model that attacks are crafted on."""
        return self.source or self.detector

    @cached_property
    def tasks(self) -> list[Task]:
        tasks: list[Task] = []
        for given in self.attacks:
            for eps in self.budgets if given != "none" else ():
                tasks += self._new_tasks(given, eps, tasks)
        return tasks

    def check(self) -> None:
        """Refuse what cannot work, and warn of what has no effect."""
        if self.objective is not None:
            self.attacked.with_objective(self.objective)
        if not self.budgets:
            raise ValueError("eps is empty; give at least one budget, such as 2/255")
        if self.settings.threat == "resized" and self.save_images:
            raise ValueError(
                "a PNG cannot hold the resized float image; drop --save-images or --threat resized"
            )
        if self.settings.threat == "resized" and self.source:
            raise ValueError("two models resize differently, so transfer needs --threat stored")
        for job, attack in self.tasks:
            self._check_threat(job)
            self._check_task(job, attack)
        if self.patch is not None and not any(attack.uses("file") for _, attack in self.tasks):
            raise ValueError("--patch needs --attack patch")
        for option in self._of_no_effect():
            flag = "--" + option.replace("_", "-")
            logger.warning("%s has no effect on this run's attacks, and is ignored", flag)

    def _new_tasks(self, given: object, eps: float, known: list[Task]) -> list[Task]:
        """An object whose name another has taken gets a number; what was typed keeps its name."""
        spec, attack = self._resolve(given, eps)
        name, colon, options = spec.partition(":")
        numbers = () if isinstance(given, str) else range(2, len(known) + 2)
        for each in (spec, *(f"{name}-{number}{colon}{options}" for number in numbers)):
            tasks = list(self._tasks_of(each, attack))
            alike = [(new, old) for new in tasks for old in known if new[0].work == old[0].work]
            if not any(_differ(new, old) for (_, new), (_, old) in alike):
                return [task for task in tasks if all(task is not new for new, _ in alike)]
        raise ValueError(f"two different attacks are both called {spec}; rename one")

    def _tasks_of(self, spec: str, attack: Attack) -> Iterator[Task]:
        members = attack.members(self._estimator)
        job = self._job(spec, attack, suite=bool(members))
        for name, member in members:
            yield self._job(name, member, member=True, digest=job.digest, eps=job.eps), member
        yield job, attack
        for control in attack.controls:
            control_spec = control + spec.removeprefix(job.name)
            twin = ATTACKS[control](self._estimator, **_options(attack))
            yield self._job(control_spec, twin), twin
        name, main = members[0] if members else (spec, attack)
        if self.attacked.defenses and main.traits.gradients and not attack.traits.minimal:
            yield self._job(name, main, unaware=True), main

    def _resolve(self, given: object, eps: float) -> tuple[str, Attack]:
        run = {
            **msgspec.structs.asdict(self.settings),
            "eps": eps,
            "quantize": self.settings.threat == "stored",
            "objective": self.objective,
            "file": self.patch,
            "threshold": self.threshold,
        }
        spec, attack = resolve_attack(given, self._estimator, run)
        if type(attack) is Corruption:  # one name, however it was asked for
            return attack.spec, attack
        is_bare = isinstance(given, str | type) and "version=" not in spec
        if is_bare and "version" in attack.attack_params:
            name = Job(spec).name
            held = [job.digest for job in self.stored if job.name == name and not job.member]
            if held and held[0] and held[0] != attack.digest:
                attack.set_params(version=int(held[0].removeprefix("v")))
        return spec, attack

    @cached_property
    def _estimator(self) -> RobustDetector:
        return RobustDetector.around(self.attacked)

    def _job(self, spec: str, attack: Attack, **fields: object) -> Job:
        eps = attack.ball.eps if attack.ball and not attack.traits.minimal else None
        job = Job(spec, eps, digest=attack.digest, traits=attack.traits)
        job = msgspec.structs.replace(job, **fields)
        return msgspec.structs.replace(job, uses=self._options_used(job, attack))

    def _options_used(self, job: Job, attack: Attack) -> tuple[str, ...]:
        """Those of the run that have an effect on this job."""
        inherited = () if job.member else ("steps", "objective", "every_step")
        used = [name for name in inherited if attack.uses(name) and name not in job.options]
        if attack.ball:
            used += ["mask", "norm"]
        if job.traits.gradients and not job.suite:
            used.append("precision")
            if self.attacked.is_random:
                used.append("draws")
            aimed = attack.aim(self.attacked)
            if aimed.objective == "training":
                used.append("attack_losses")
            elif aimed is self.attacked and self.objective is None:  # the detector's own
                used.append("objective")
        return tuple(used)

    def _check_task(self, job: Job, attack: Attack) -> None:
        check_access(job, attack, self.source, self.attacked)
        if self.source and job.traits.moves_boxes:
            raise ValueError(
                f"{job.name} moves the source model's boxes, so it cannot be transferred; "
                "drop --source-model"
            )
        if attack.estimator is not None and not _alike(attack.estimator.detector, self.attacked):
            raise ValueError(
                f"{job.spec} is built on another estimator than the one that this run attacks, with "
                "other weights, defenses or settings. Build it on that one; for transfer, pass source=."
            )
        if (ball := attack.ball) is None:
            return
        if ball.norm != self.settings.norm:
            raise ValueError(
                f"{job.spec} has the norm {ball.norm}, and the run {self.settings.norm}; "
                f"pass norm={ball.norm!r} to evaluate"
            )
        if ball.quantize != (self.settings.threat == "stored"):
            raise ValueError(
                f"{job.spec} has quantize={ball.quantize}, which is at odds with the threat model "
                f"{self.settings.threat!r}; stored images are on the 8-bit grid, and resized ones not"
            )
        if ball.norm == "2" and abs(ball.eps - parse_number(defaults.EPS)) < 1e-9:
            raise ValueError(
                f"in the L2 norm, eps {format_eps(ball.eps)} moves four values of an image by one "
                "level, which tests nothing. Give an --eps for the whole image's change, such as 1."
            )

    def _check_threat(self, job: Job) -> None:
        """Corruptions and min-eps each mean something under one threat model alone."""
        if (job.traits.corruption or job.traits.minimal) and self.settings.threat != "stored":
            raise ValueError(f"{job.name} acts on the stored 8-bit image; drop --threat resized")
        obstacles = {
            "counts 8-bit levels in the L-inf norm; drop --norm": self.settings.norm != "inf",
            "must ask the scored model whether it broke; drop --source-model": self.source,
            "needs one answer for each image, and the defense is random; give several --eps to "
            "another attack": self.detector.is_random,
        }
        for problem, is_there in obstacles.items():
            if job.traits.minimal and is_there:
                raise ValueError(f"{job.name} {problem}")

    def _of_no_effect(self) -> list[str]:
        jobs = [job for job, _ in self.tasks]
        used = {name for job in jobs for name in job.uses}
        given = vars(self.attacked) | msgspec.structs.asdict(self.settings)
        given["objective"] = self.objective
        idle = [name for name, usual in IDLE_DEFAULTS.items() if given[name] != usual]
        idle = [name for name in idle if name not in used]
        is_usual_eps = list(self.budgets) == [parse_number(defaults.EPS)]
        if not is_usual_eps and not any(job.eps in self.budgets for job in jobs):
            idle.append("eps")
        if self.source and not jobs:
            idle.append("source_model")
        return idle

    def tasks_in(self, jobs: Sequence[Job]) -> list[Task]:
        """Those of a run folder's jobs that this plan asks for, each with its attack."""
        return [(job, each) for job in jobs for new, each in self.tasks if job.work == new.work]


def attack_identity(attack: Attack) -> dict[str, object]:
    """Its class and its values. The job holds the budget, and the digest of a file."""
    is_ours = type(attack).__module__.startswith("robust_det.")
    values = _options(attack) if is_ours else vars(attack)
    apart = {*_ARTS_BOOKKEEPING, "objective"}
    if attack.ball:
        apart |= {"eps", "norm", "budget"}
    if attack.digest and is_ours:
        apart.add("file")
    return {"class": type(attack)} | {name: values[name] for name in values if name not in apart}


def _options(attack: Attack) -> dict[str, object]:
    """Without those at their defaults, so that a later release may add some."""

    def is_default(name: str) -> bool:
        value, default = getattr(attack, name), getattr(type(attack), name, None)
        return value is default or (isinstance(value, int | float | str) and value == default)

    return {name: getattr(attack, name) for name in attack.attack_params if not is_default(name)}


def _differ(one: Attack, other: Attack) -> bool:
    def hashes(attack: Attack) -> object:
        return identify({"": (attack_identity(attack), getattr(attack, "objective", None))})

    return hashes(one) != hashes(other)


def _alike(one: Detector, other: Detector) -> bool:
    def hashes(detector: Detector) -> object:
        settings = detector.objective, detector.attack_losses, detector.seed
        return identify({"": (deployment(detector), settings)})

    return one.copies is other.copies or hashes(one) == hashes(other)
