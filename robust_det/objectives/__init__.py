"""What an attack maximises: a callable `(candidates, target) -> scalar`, or the training loss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import check_options
from robust_det.core.padded import CandidateBatch, InstanceBatch
from robust_det.core.registry import OBJECTIVES, did_you_mean
from robust_det.core.specs import Spec
from robust_det.objectives.terms import BatchObjective

Objective = Callable[[Candidates, Instances], Tensor] | Literal["training"]


def values_of(
    objective: Callable[[Candidates, Instances], Tensor],
    candidates: CandidateBatch,
    targets: InstanceBatch,
) -> Tensor:
    """Evaluate the objective on each image, in one call if it is written for batches."""
    # A subclass that overrides `__call__` must be called image by image.
    is_batched = type(objective).__call__ is BatchObjective.__call__
    if is_batched:
        return cast(BatchObjective, objective).batch(candidates, targets)
    values = [objective(*pair) for pair in zip(candidates.each(), targets.given, strict=True)]
    if any(not isinstance(value, Tensor) or value.numel() != 1 for value in values):
        raise ValueError("an objective must return one number, as a tensor, for each image")
    return torch.stack([value.reshape(()) for value in values])


def read_objective(
    objective: object, classes: Sequence[str | None] | None, labels: range
) -> Objective:
    """Build an objective from a function, a class, or a spec such as `mislabel:label=dog` or `module:name`."""
    spec = Spec("the objective", {})
    if isinstance(objective, str):
        if objective == "training":
            return "training"
        spec = Spec.parse(objective, OBJECTIVES)
        objective = spec.resolve(OBJECTIVES)
    if not callable(objective):
        raise OBJECTIVES.unknown(objective)
    options = dict(spec.options)
    for name in ("label", "source"):  # the built-in options that name a class
        if spec.name in OBJECTIVES and options.get(name) is not None:
            options[name] = label_of(options[name], classes or [], labels)
    if isinstance(objective, type):
        return objective(**check_options(objective, options, spec.name))
    is_users_function = ":" in spec.name  # as in `module:name`
    if is_users_function:  # whose first two arguments are the candidates and the target
        options = check_options(objective, options, spec.name, given=2)
    return partial(objective, **options) if options else objective


def label_of(label: object, classes: Sequence[str | None], labels: range) -> object:
    """Return the model's label for a class that a user gave by its name or number."""
    if isinstance(label, str):
        alike = [name for name in classes if name and name.casefold() == label.casefold()]
        if not alike:
            hint = did_you_mean(label, filter(None, classes))
            raise ValueError(
                f"the model has no class named {label!r}.{hint} Give one of its names, or a label."
            )
        return classes.index(label if label in alike else alike[0])
    if label not in labels:
        raise ValueError(f"label {label!r} is not one of this model's, {labels[0]} to {labels[-1]}")
    return label
