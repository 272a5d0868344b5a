"""What to do to a photo, in the words of the command line, and the plan that follows from it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from robust_det.core import defaults
from robust_det.core.options import Count, check_value
from robust_det.core.specs import describe, format_eps, is_reference, parse_eps
from robust_det.defenses import describe_defense, read_defense
from robust_det.defenses.stage import Stage
from robust_det.detectors.detector import Detector, Transform
from robust_det.estimator import RobustDetector
from robust_det.evaluation.plan import Plan, Task
from robust_det.runs.schema import AttackSettings

SHARED = ("eps", "steps", "objective")


class Models(NamedTuple):
    detector: Detector
    source: Detector | None

    @classmethod
    def of(cls, detector: object, source: object) -> "Models":
        return cls(_as_detector(detector), None if source is None else _as_detector(source))

    def pin(self) -> "Models":
        return Models(self.detector.pin(), self.source and self.source.pin())


@dataclass(frozen=True)
class Settings:
    """Each is as `evaluate` takes it. In a trial, those that had no effect are None."""

    attack: str = defaults.ATTACK
    eps: str | float | None = None
    steps: int | None = None
    objective: str | None = None
    defense: str | None = None
    source: str | None = None  # the name of the model that it is crafted on

    def applied_to(self, models: Models) -> Models:
        """The detector with this defense after its own, and the source if it is asked for."""
        detector = models.detector
        if self.defense is not None:
            defense = read_defense(self.defense)
            names = [*detector.about.get("defenses", ()), describe_defense(defense)]  # type: ignore[misc]
            stages: list[Transform] = [*detector.defenses, Stage(defense, True, (0.0, 1.0))]
            detector = replace(
                detector, defenses=stages, about={**detector.about, "defenses": names}
            )
        return Models(detector, models.source if self.source else None)

    def plan(self, models: Models) -> Plan:
        """`evaluate`'s, not yet checked. `models` are what `applied_to` gave."""
        eps = parse_eps(defaults.EPS if self.eps is None else self.eps, defaults.NORM)
        steps = check_value(self.steps, Count | None, "the explorer: steps") or defaults.STEPS
        return Plan(
            detector=models.detector,
            source=models.source,
            attacks=[self.attack],
            budgets=[eps],
            settings=AttackSettings(steps=steps),
            objective=self.objective,
        )

    def used(self, models: Models) -> list[str]:
        """Those of `SHARED` that have an effect on this attack."""
        job, attack = main_task(replace(self, objective=None).plan(models))
        return [name for name in SHARED if attack.uses(name) and name not in job.options]

    def effective(self, models: Models) -> "Settings":
        """With the defaults spelled out, and without what has no effect."""
        used, plan = self.used(models), self.plan(models)
        return replace(
            self,
            eps=_spelled(plan.budgets[0]) if "eps" in used else None,
            steps=plan.settings.steps if "steps" in used else None,
            objective=self.objective if "objective" in used else None,
        )

    def __str__(self) -> str:
        attack, *rest = (item for item in vars(self).items() if item[1] is not None)
        return ", ".join([short_name(attack[1]), *(f"{name} {value}" for name, value in rest)])


def main_task(plan: Plan) -> Task:
    """The attack that was asked for. The others are a suite's members, or controls."""
    if not plan.tasks:
        raise ValueError("choose an attack; the clean photo is shown without one")
    return next(task for task in plan.tasks if not task[0].member)


def spec_of(attack: object) -> str:
    """A class or function goes by its name, so that the code that repeats it can name it too."""
    if not isinstance(attack, str) and not is_reference(describe(attack)):
        raise ValueError(
            "give an attack as text, such as 'apgd:restarts=2', or as a class or function "
            "that is defined at the top level of a module or a notebook"
        )
    return describe(attack)


def short_name(spec: str) -> str:
    return spec.removeprefix("__main__:")


def _spelled(eps: float) -> str:
    """In levels, where that reads back as the same budget."""
    levels = format_eps(eps)
    return levels if parse_eps(levels, defaults.NORM) == eps else repr(eps)


def _as_detector(given: object) -> Detector:
    detector = given.detector if isinstance(given, RobustDetector) else given
    if not isinstance(detector, Detector):
        raise ValueError("this takes a RobustDetector; wrap your model as RobustDetector(model)")
    return detector
