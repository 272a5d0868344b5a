"""Turns whatever a user gives as an attack into an `Attack` and the spec that names it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from functools import partial
from importlib import import_module
from types import ModuleType

from art.attacks.attack import EvasionAttack
from torch import Tensor

from robust_det.attacks.ap_descent import APDescent
from robust_det.attacks.base import Attack, Batch, PixelAttack, unstated_traits
from robust_det.core import defaults
from robust_det.core.options import check_options, parameters, warn_ignored
from robust_det.core.registry import ATTACKS
from robust_det.core.specs import Spec, describe, parse_eps, public_spec, public_value
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector

_OF_THE_THREAT = ("eps", "norm", "quantize")
_OF_NO_EFFECT = ("verbose", "batch_size", "summary_writer", "targeted")


class FunctionAttack(PixelAttack):
    """An attack given as `function(detector, images, targets, **options)`, which returns images."""

    function: Callable[..., Sequence[Tensor]]
    options: Mapping[str, object] = field(default_factory=dict)
    objective: object = None
    steps: int | None = None

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return unstated_traits(self.estimator)

    def uses(self, option: str) -> bool:
        return option == "objective" or option in parameters(self.function)

    def run(self, detector: Detector, batch: Batch) -> Sequence[Tensor]:
        return self.function(detector, batch.images, batch.targets, **self._arguments())

    def _arguments(self) -> dict[str, object]:
        offered = {"eps": self.ball.eps, "norm": self.ball.norm, "steps": self.steps}
        taken = {name: value for name, value in offered.items() if self.uses(name)}
        return check_options(self.function, taken | dict(self.options), _name(self.function), 3)

    def _check_params(self) -> None:
        super()._check_params()
        if len(parameters(self.function)) < 3:
            raise ValueError(
                f"the attack {_name(self.function)} must take (detector, images, targets)"
            )
        self._arguments()


def resolve_attack(
    given: object, detector: Detector, run: Mapping[str, object]
) -> tuple[str, Attack]:
    """Return an attack's spec and object. `run` has the inherited options, for pixels in [0, 1]."""
    thing, spec = _named(given)
    kind = thing if isinstance(thing, type) else type(thing)
    if "steps" in run and run["steps"] is None and not issubclass(kind, APDescent):
        run = {**run, "steps": defaults.STEPS}
    if isinstance(thing, EvasionAttack):
        if spec.options:
            raise ValueError(f"{spec.name} is built already; name its class to give it options")
        return _built(thing, detector, run)
    if not callable(thing):
        raise ATTACKS.unknown(given)
    text = public_spec(given) if isinstance(given, str) else _redacted_spec(spec, thing)
    options = dict(spec.options)
    if fixed := options.keys() & {"norm", "quantize"}:
        raise ValueError(f"{text}: {min(fixed)} belongs to the whole run; use --norm or --threat")
    if "eps" in options:
        run = {**run, "eps": parse_eps(options.pop("eps"), str(run["norm"]))}
    attack = _build(thing, RobustDetector.around(detector), options, run)
    if "eps" in spec.options and not (attack.uses("eps") or isinstance(attack, PixelAttack)):
        raise ValueError(f"{text}: {spec.name} has no eps; drop it")
    if idle := list(filter(attack.ignores, spec.options)):
        warn_ignored(", ".join(idle), f"{spec.name} does not use it")
        kept = {name: value for name, value in spec.options.items() if name not in idle}
        return _redacted_spec(Spec(spec.name, kept), thing), attack
    return text, attack


def _named(given: object) -> tuple[object, Spec]:
    """Return the class, function or object, and a spec of its name and given options."""
    if isinstance(given, str):
        spec = Spec.parse(given, ATTACKS)
        may_be_arts = spec.name not in ATTACKS and ":" not in spec.name
        if may_be_arts and (kind := _art_classes().art_class(spec.name)):
            return kind, spec
        return spec.resolve(ATTACKS), spec
    if isinstance(given, partial) and not given.args:
        return given.func, Spec(_name(given.func), given.keywords)
    return given, Spec(_name(given), {})


def _redacted_spec(spec: Spec, owner: object) -> str:
    """Write a spec for the results. A string for the user's code may be a secret, so it becomes a digest."""
    options = {}
    for name, value in spec.options.items():
        is_plain = isinstance(value, int | float | str | tuple | None)
        options[name] = public_value(owner, name, value) if is_plain else _name(value)
    return str(Spec(spec.name, options))


def _build(
    kind: Callable[..., object],
    estimator: RobustDetector,
    options: dict[str, object],
    run: Mapping[str, object],
) -> Attack:
    if not isinstance(kind, type):
        ours: dict[str, object] = {"function": kind, "options": options}
        if "objective" in options.keys() - parameters(kind):
            ours["objective"] = options.pop("objective")
        return FunctionAttack.build(estimator, ours, run)
    if issubclass(kind, Attack) and _is_run_directly(kind):
        return kind.build(estimator, options, run)
    if issubclass(kind, EvasionAttack):
        return _art_classes().ArtClass.build(estimator, options, run, kind)
    raise ValueError(
        f"{_name(kind)} must subclass robust_det.attacks.Attack or ART's EvasionAttack"
    )


def _is_run_directly(kind: type[Attack]) -> bool:
    """Check whether a class keeps our `generate`. One that overrides it is run as ART's are."""
    return kind.generate.__module__.startswith("robust_det.")


def _built(
    attack: EvasionAttack, detector: Detector, run: Mapping[str, object]
) -> tuple[str, Attack]:
    """Wrap an attack that is already built. Its spec lists each option that is not the default."""
    usual = {name: parameter.default for name, parameter in parameters(type(attack)).items()}
    if isinstance(attack, Attack) and _is_run_directly(type(attack)):
        usual |= {name: value for name, value in run.items() if attack.uses(name)}
        result = attack = copy.copy(attack)
        if attack.uses("objective") and attack.objective is None:
            attack.objective = run.get("objective")
        if attack.uses("source") and attack.source is parameters(type(attack))["source"].default:
            attack.source = run.get("source", attack.source)
    elif isinstance(attack.estimator, RobustDetector):
        usual |= {name: None for name in ("max_iter", "steps") if name in usual}
        result = _art_classes().ArtInstance(
            attack.estimator, instance=attack, quantize=bool(run["quantize"])
        )
    else:
        raise ValueError(
            f"this {type(attack).__name__} is built on a {type(attack.estimator).__name__}; "
            "build it on the RobustDetector that is evaluated"
        )
    unlisted = [*_OF_THE_THREAT, *_OF_NO_EFFECT]
    if result.uses("source"):  # the job holds these; a user's attack may mean other things by them
        unlisted += ["source", "version"]
    options = {}
    for name in list(usual)[1:]:
        value = getattr(attack, name, usual[name])
        if name not in unlisted and str(value) != str(usual[name]):
            options[name] = value
    if result.estimator is None:
        result.estimator = RobustDetector.around(detector)
        result.set_params()  # which checks it against that detector
    return _redacted_spec(Spec(_name(type(attack)), options), type(attack)), result


def _art_classes() -> ModuleType:
    """Import the module that runs ART's attacks. That takes seconds, which most runs are spared."""
    return import_module("robust_det.attacks.art_classes")


def _name(thing: object) -> str:
    if isinstance(thing, str):
        return thing
    if hasattr(thing, "__name__"):
        return ATTACKS.name_of(thing) or thing.__name__.strip("<>")
    return describe(thing).rpartition(":")[2]
