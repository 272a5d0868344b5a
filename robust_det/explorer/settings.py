"""What to do to a photo, in the words of the command line, and the plan that follows from it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from robust_det.attacks.corruption import Corruption
from robust_det.core import defaults
from robust_det.core.settings import EvaluateOptions
from robust_det.core.specs import describe, format_eps, is_reference, parse_eps
from robust_det.defenses import read_defense
from robust_det.detectors.detector import Detector
from robust_det.estimator.art_estimator import as_detector
from robust_det.evaluation.plan import Plan, Task

SHARED = ("eps", "steps", "objective")
_ALWAYS = {
    "boxes_only": True,
    "save_images": True,
    "no_pictures": True,
    "progress": False,
    "without_defense": True,  # the explorer's own menu chooses the defense
}


class Models(NamedTuple):
    detector: Detector
    source: Detector | None

    @classmethod
    def of(cls, detector: object, source: object) -> "Models":
        return cls(as_detector(detector), None if source is None else as_detector(source))


@dataclass(frozen=True)
class Settings:
    """An attack's settings, as `evaluate` takes them. In a trial, those with no effect are None."""

    attack: str = defaults.ATTACK
    eps: str | float | None = None
    steps: int | None = None
    objective: str | None = None
    defense: str | None = None
    source: str | None = None  # the name of the model that it is crafted on

    def applied_to(self, models: Models) -> Models:
        """Return the models with this defense added, and with the source only if it is asked for."""
        detector = models.detector
        if self.defense is not None:
            detector = detector.behind([read_defense(self.defense)])
        return Models(detector, models.source if self.source else None)

    @property
    def options(self) -> EvaluateOptions:
        """The options of `evaluate` that run this attack, and keep the attacked image."""
        given = {name: getattr(self, name) for name in SHARED if getattr(self, name) is not None}
        return EvaluateOptions.read({"attacks": self.attack, **given, **_ALWAYS})

    def plan(self, models: Models) -> Plan:
        """Return the plan that `evaluate` would run, unchecked. `models` come from `applied_to`."""
        return Plan(models.detector, models.source, self.options)

    def used(self, models: Models) -> list[str]:
        """Return the `SHARED` options that have an effect on this attack, whatever their values."""
        job, attack = main_task(Settings(self.attack).plan(models))
        return [name for name in SHARED if attack.uses(name) and name not in job.options]

    def effective(self, models: Models) -> "Settings":
        """Return the settings with defaults filled in, and those that have no effect set to None."""
        used = self.used(models)
        settings = replace(
            self,
            eps=self.eps if "eps" in used else None,
            steps=self.steps if "steps" in used else None,
            objective=self.objective if "objective" in used else None,
        )
        plan = settings.plan(models)
        job, attack = main_task(plan)
        if type(attack) is Corruption:
            spec = f"corruption:name={attack.name},severity={attack.severity}"
            settings = replace(settings, attack=spec)
        if "eps" in used:
            settings = replace(settings, eps=_spelled(plan.options.budgets[0]))
        if "steps" in used and not job.converges:
            settings = replace(settings, steps=plan.options.steps or defaults.STEPS)
        return settings

    def __str__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value is not None}
        attack = short_name(given.pop("attack"))
        return ", ".join([attack, *(f"{name} {value}" for name, value in given.items())])


def main_task(plan: Plan) -> Task:
    """Return the task that was asked for, as opposed to a suite's members or the controls."""
    if not plan.tasks:
        raise ValueError("choose an attack; the clean photo is shown without one")
    return next(task for task in plan.tasks if not task.job.member)


def spec_of(attack: object) -> str:
    """Return an attack's spec. A class or function must have a name that saved code can import."""
    if not isinstance(attack, str) and not is_reference(describe(attack)):
        raise ValueError(
            "give an attack as text, such as 'apgd:restarts=2', or as a class or function "
            "that is defined at the top level of a module or a notebook"
        )
    return describe(attack)


def short_name(spec: str) -> str:
    return spec.removeprefix("__main__:")


def _spelled(eps: float) -> str:
    """Write eps in 8-bit levels, if that reads back as the same budget."""
    levels = format_eps(eps)
    return levels if parse_eps(levels, defaults.NORM) == eps else repr(eps)
