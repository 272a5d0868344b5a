"""What qualifies a run's figures, as far as its records tell. No decision depends on these."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from robust_det.analysis.score_file import cap_in_use, cap_note
from robust_det.analysis.tally import Tally
from robust_det.core import defaults
from robust_det.core.instances import CONFIDENT, reach
from robust_det.core.messages import counted, listed
from robust_det.core.specs import LEVELS, format_eps, whole_levels
from robust_det.metrics.interval import NOTABLE_BIAS
from robust_det.runs.results import Row
from robust_det.runs.schema import Adaptation, Manifest, Settings

_FEWEST_L2_LEVELS = 100  # squared; under this, an L2 budget moves next to nothing
_CUTOFF_OPTIONS = ("score_thresh", "roi_heads.score_thresh")  # of torchvision's models
_TELLING_DETECTIONS = 20  # of which a model without a cut-off would score some low
NO_SCORES = (
    "The model gives no scores, or only scores of 1, so AP ranks its detections in the order of the "
    "images. Precision and recall say more about such a model."
)


def of_queries(queries: int, images: int) -> str:
    return (
        f"The model was queried {counted(queries, 'times')} in all ({queries / images:.1f} per image), "
        "counting the clean pass, the scoring and the checks."
    )


def of_scoring(manifest: Manifest, clean: Tally) -> Iterator[str | None]:
    """Yield the notes on the ground truth, and on the caps on detections."""
    if not any(map(len, clean.truths)):
        yield "The images have no objects of the model's classes, so there is no AP."
    if not manifest.data.labelled:
        yield (
            "No labels were used: the ground truth is the model's own clean detections from a "
            f"score of {CONFIDENT:g}."
        )
    yield cap_note(clean.truths, manifest.settings.max_detections)
    detections, objects = max((len(image.scores), len(image.objects)) for image in clean.matches)
    if manifest.model_cap is None and 0 < detections < objects and detections % 50 == 0:
        yield (
            f"The model reports at most {detections} detections per image here, even on one with "
            f"{objects} objects. If that is its own limit, raise it, and --max-detections with it."
        )
    yield cap_in_use(manifest.settings.max_detections)


def of_adaptation(adaptation: Adaptation) -> Iterator[str]:
    if adaptation.approximated:
        steps = "; ".join(adaptation.approximated)
        yield f"Gradients were approximated (BPDA) at these steps: {steps}."
    if adaptation.scored_draws > 1:
        yield (
            "The model or its defense is random, so each figure is the mean of "
            f"{adaptation.scored_draws} fresh samples."
        )
    if adaptation.gradient_draws > 1:
        yield f"Each gradient is the mean of {adaptation.gradient_draws} random samples (EOT)."
    if fault := adaptation.fast_layers_fault:
        yield f"Compared with the model's own layers, the fast ones {fault}, so they were not used."


def of_cutoff(settings: Settings, threshold: float, lowest: float, detections: int) -> str | None:
    """Note a threshold below the model's own score cut-off, where lowering it has no effect.

    Args:
        lowest, detections: the lowest score in the whole run, and the number of scores.
    """
    stated = 0.0
    for name in settings.model_options.keys() & _CUTOFF_OPTIONS:
        with suppress(ValueError):
            stated = float(settings.model_options[name])
    if threshold < stated:
        return (
            f"The threshold {threshold:g} is under the model's own cut-off of {stated:g}, so "
            f"precision, recall and the rates are those at {stated:g}."
        )
    enough = _TELLING_DETECTIONS if threshold == defaults.THRESHOLD else 1
    if stated or detections < enough or reach(threshold, lowest):
        return None
    return (
        f"No detection scores under {math.floor(1000 * lowest) / 1000:g}. If the model's own "
        f"cut-off is there, the threshold {threshold:g} is under it, and precision, recall and the "
        "rates are those at the cut-off."
    )


def of_bias(rows: Sequence[Row]) -> str | None:
    """Say how far AP leans high, in one sentence for all the rows."""
    biased = [row for row in rows if (row.bias or 0) >= NOTABLE_BIAS]
    if not biased:
        return None
    points = sorted(map(_bias_in_points, biased))
    amount = f"{points[0]} to {points[-1]} points"
    if points[0] == points[-1]:
        amount = f"about {counted(points[0], 'points')}"
    subject = "this AP is" if len(biased) == 1 else "these APs are"
    sentence = f"Few objects per class: {subject} probably {amount} too high."
    if len(biased) == len(rows) > 1:
        return sentence
    return f"{listed((row.title for row in biased), 3)}: {sentence}"


def _bias_in_points(row: Row) -> int:
    # Rounding must not make the bias look larger than the AP itself.
    most = max(int(100 * np.mean([*row.per_class.values()])), 1)
    return min(round(100 * (row.bias or 0)), most)


def of_budget(eps: float, settings: Settings) -> Iterator[str]:
    if settings.norm == "2" and (eps * LEVELS) ** 2 < _FEWEST_L2_LEVELS:
        yield f"This L2 budget is too small to move {_FEWEST_L2_LEVELS} values by one 8-bit level."
    on_grid = whole_levels(eps) / LEVELS
    if settings.norm == "inf" and settings.threat == "stored" and (eps - on_grid) * LEVELS > 0.01:
        yield f"In whole 8-bit levels, this eps is {format_eps(on_grid)}."
