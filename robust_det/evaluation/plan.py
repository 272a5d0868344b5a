"""From what the user asks for to jobs, with everything checked before any work."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from robust_det.attacks.base import Attack
from robust_det.attacks.resolve import resolve_attack
from robust_det.core import defaults
from robust_det.core.registry import ATTACKS
from robust_det.core.specs import Spec, format_eps, parse_number
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector
from robust_det.runs.identity import deployment, identify
from robust_det.runs.schema import AttackSettings, Job

logger = logging.getLogger(__name__)
Task = tuple[Job, Attack]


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

    @property
    def attacked(self) -> Detector:
        """The model that attacks are crafted on."""
        return self.source or self.detector

    @cached_property
    def tasks(self) -> list[Task]:
        tasks: list[Task] = []
        for given in self.attacks:
            for eps in self.budgets if given != "none" else ():
                for job, attack in self._tasks_of(given, eps):
                    same = next((each for old, each in tasks if old.work == job.work), None)
                    if same is None:
                        tasks.append((job, attack))
                    elif not isinstance(given, str) and _differ(same, attack):
                        raise ValueError(
                            f"two different attacks are both called {job.spec}; rename one"
                        )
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
            self._check_task(job, attack)
        if self.patch is not None and not any(attack.uses("file") for _, attack in self.tasks):
            raise ValueError("--patch needs --attack patch")
        for option in self._of_no_effect():
            flag = "--" + option.replace("_", "-")
            logger.warning("%s has no effect on this run's attacks, and is ignored", flag)

    def _tasks_of(self, given: object, eps: float) -> Iterator[Task]:
        spec, attack = self._resolve(given, eps)
        members = attack.members(self._estimator)
        job = self._job(spec, attack, suite=bool(members))
        for name, member in members:
            yield self._job(name, member, member=True, digest=job.digest, eps=job.eps), member
        yield job, attack
        for control in attack.controls:
            control_spec = control + spec.removeprefix(job.name)
            twin = ATTACKS[control](self._estimator, **_options(attack))
            yield self._job(control_spec, twin), twin
        if self.attacked.defenses and attack.traits.gradients:
            name, main = members[0] if members else (spec, attack)
            yield self._job(name, main, unaware=True), main

    def _resolve(self, given: object, eps: float) -> tuple[str, Attack]:
        run = {
            **msgspec.structs.asdict(self.settings),
            "eps": eps,
            "quantize": self.settings.threat == "stored",
            "objective": self.objective,
            "file": self.patch,
        }
        spec, attack = resolve_attack(given, self._estimator, run)
        if isinstance(given, str) and hasattr(attack, "version") and "version=" not in given:
            name, options = Spec.parse(given, ATTACKS)
            held = [job.digest for job in self.stored if job.name == name and not job.member]
            if held and held[0]:
                versioned = Spec(name, {**options, "version": held[0].removeprefix("v")})
                attack = resolve_attack(str(versioned), self._estimator, run)[1]
        return spec, attack

    @cached_property
    def _estimator(self) -> RobustDetector:
        return RobustDetector.around(self.attacked)

    def _job(self, spec: str, attack: Attack, **fields: object) -> Job:
        job = Job(spec, attack.ball and attack.ball.eps, digest=attack.digest, traits=attack.traits)
        own = job.options
        uses = [each for each in ("steps", "objective", "every_step") if attack.uses(each)]
        uses = [each for each in uses if each not in own and not fields.get("member")]
        return msgspec.structs.replace(job, uses=(*uses, *["mask"] * bool(attack.ball)), **fields)

    def _check_task(self, job: Job, attack: Attack) -> None:
        if job.traits.gradients:
            needs = "losses" if attack.aim(self.attacked).objective == "training" else "candidates"
            self.attacked.require(needs, job.spec)  # type: ignore[arg-type]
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

    def _of_no_effect(self) -> list[str]:
        jobs, usual = [job for job, _ in self.tasks], AttackSettings()
        names = "steps", "mask", "every_step"
        given = [name for name in names if getattr(self.settings, name) != getattr(usual, name)]
        given += ["objective"] * (self.objective is not None)
        unused = [name for name in given if not any(name in job.uses for job in jobs)]
        aims = [each.aim(self.attacked) for job, each in self.tasks if job.traits.gradients]
        is_usual_eps = list(self.budgets) == [parse_number(defaults.EPS)]
        idle = {
            "eps": not is_usual_eps and not any(job.eps in self.budgets for job in jobs),
            "norm": self.settings.norm != usual.norm and not any(job.eps for job in jobs),
            "source_model": self.source and not jobs,
            "draws": self.attacked.draws != defaults.DRAWS and not self.attacked.is_random,
            "attack_losses": self.attacked.attack_losses
            and not any(aim.objective == "training" for aim in aims),
        }
        return unused + [name for name, is_idle in idle.items() if is_idle]

    def tasks_in(self, jobs: Sequence[Job]) -> list[Task]:
        """Those of a run folder's jobs that this plan asks for, each with its attack."""
        return [(job, each) for job in jobs for new, each in self.tasks if job.work == new.work]


def attack_identity(attack: Attack) -> dict[str, object]:
    """Its class and the options that differ from their defaults. The job holds the budget."""
    options = _options(attack)
    return {"class": type(attack)} | {
        name: value
        for name, value in options.items()
        if name not in ("eps", "norm", "budget", "file", "objective")
    }


def _options(attack: Attack) -> dict[str, object]:
    if "__dataclass_fields__" not in vars(type(attack)) and "__init__" in vars(type(attack)):
        return dict(vars(attack))
    options = {name: getattr(attack, name) for name in attack.attack_params}
    return {k: v for k, v in options.items() if v != getattr(type(attack), k, None)}


def _differ(one: Attack, other: Attack) -> bool:
    def hashes(attack: Attack) -> object:
        return identify({"": (attack_identity(attack), getattr(attack, "objective", None))})

    return hashes(one) != hashes(other)


def _alike(one: Detector, other: Detector) -> bool:
    def hashes(detector: Detector) -> object:
        settings = detector.objective, detector.attack_losses, detector.seed
        return identify({"": (deployment(detector), settings)})

    return one.copies is other.copies or hashes(one) == hashes(other)
