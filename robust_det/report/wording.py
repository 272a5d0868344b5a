"""Puts notes, checks and verdicts into words. No decision anywhere depends on these sentences."""

import json
from collections.abc import Callable, Iterator, Mapping
from string import Formatter
from typing import Any

import msgspec

from robust_det.core.messages import counted, listed
from robust_det.core.traits import PastedPatch
from robust_det.runs.notes import Note
from robust_det.runs.schema import CLEAN

# A value is shown as `{name:points}` in percent, as `{name:list}` with commas, or as `{name:images}`
# before that or any other plural noun.
_OF_THE_RUN = {
    "classes left out": "Not scored: {boxes:boxes} of classes that the model lacks ({names:list}). See --label-map.",
    "source lacks classes": "The source model lacks these classes, and so does not attack them: {names:list}.",
    "model cap": "The model reports at most {cap} detections per image, but an image has {objects} objects. "
    "Raise the model's own limit, and --max-detections with it.",
    "likely model cap": "The model reports at most {cap} detections per image here, even on one with {objects} "
    "objects. If that is its own limit, raise it, and --max-detections with it.",
    "crowded images": "In {count:images}, a class has more objects (up to {most}) than the {cap} detections that "
    "count, so even a perfect detector misses some; raise --max-detections to {most} or more.",
    "other cap": "Up to {cap} detections of a class count in an image, not COCO's 100.",
    "tiled": "The model ran on tiles of {width}x{height} that overlap by {overlap:.0%}, and on the whole image.",
    "half weights": "The weights are in half precision, and were run in float32.",
    "random weights": "The weights are random.",
    "black box": "The model is a black box here. An attacker with its gradients may leave far less AP.",
    "own detections": "No labels were used: the ground truth is the model's own clean detections "
    "from a score of {score:g}.",
    "approximated": "Gradients were approximated (BPDA) at these steps: {steps}.",
    "averaged gradients": "Each gradient is the mean of {draws} random samples (EOT).",
    "random model": "The model or its defense is random, so each figure is the mean of {draws} fresh samples.",
    "blocked gradient": "No gradient reaches the image through the model's own code. The run fell back on "
    "black-box attacks, and on transfer from the detector inside it (defense-unaware).",
    "fast layers unused": "Compared with the model's own layers, the fast ones {fault}, so they were not used.",
    "dropped jobs": "Begun earlier, no longer asked for, and left out: {keys:list}.",
    "gates kept": "The gates stay judged at the run's own threshold of {threshold:g}.",
    "under cut-off": "The threshold {threshold:g} is under the model's own cut-off of {cutoff:g}, so precision, "
    "recall and the rates are those at {cutoff:g}.",
    "likely cut-off": "No detection scores under {cutoff:g}. If the model's own cut-off is there, the threshold "
    "{threshold:g} is under it, and precision, recall and the rates are those at the cut-off.",
}
_OF_A_ROW = {
    "images failed": "images failed",
    "bad gradients": "NaN or zero gradients",
    "masked gradients": "masked gradients",
    "no objects": "The images have no objects of the model's classes, so there is no AP.",
    "no pixel changed": "no pixel changed",
    "biased": "Few objects per class: this AP is probably about {points:points too high}.",
    "biases": "Few objects per class: these APs are probably {least} to {most} points too high.",
    "images unchanged": "The attack left {count:images} unchanged.",
    "small L2 budget": "This L2 budget is too small to move {values} values by one 8-bit level.",
    "eps on the grid": "In whole 8-bit levels, this eps is {eps}.",
    "chosen by scored answers": "The suite chose among its attacks by the scored detections, which the attacker "
    "cannot see, so its AP may be too low.",
}
_OF_CHECKS = {
    "failures: passed": "Every image was scored.",
    "failed images": "{count} of {images:images} failed in the row {row}, and count as all missed. The first is "
    "{image} ({error}). The same command tries them again.",
    "more failed corruptions": "Images failed in {count:more corruptions}.",
    "unfinished": "Not finished, and so left out: {keys:list}.",
    "records: passed": "No record is damaged or out of place.",
    "records left out": "{count:records} left out: {first}.",
    "clean: passed": "The model detects objects on the clean images.",
    "clean: not run": "No object was scored.",
    "low clean AP": "The clean AP50 is only {ap50:points}, so the attacked figures do not show robustness.",
    "cause: classes": "{share:.0%} of the objects have a detection of another class on them, so the classes "
    "may be mismatched (see --classes and --label-map).",
    "cause: shrunk": "The model shrinks the images {factor:.0f}-fold (see --min-size and --max-size).",
    "cause: enlarged": "The model enlarges the images {factor:.0f}-fold (see --min-size and --max-size).",
    "cause: unknown": "Look for mismatched classes, labels of other images, or other weights, another input size "
    "or another pixel range than in training.",
    "fidelity: passed": "Gradients came from a pass that gives the model's own detections.",
    "fidelity: not run": "No gradient was compared with the model's own call.",
    "unfaithful": "The pass that gradients came from does not give the model's own detections, so the attacks "
    "aimed at something else. Write an Adapter, and try it with check_adapter.",
    "gradients: passed": "No gradient was NaN or zero.",
    "gradients: not run": "No attack took a gradient.",
    "gradient counts": "{attack} took {count:gradients}, {nan} NaN and {zero} zero, so its AP does not show "
    "robustness. Look for a step that rounds or detaches, and try --attack square.",
    "masking: passed": "No sign of gradient masking.",
    "masking: not run": "No gradient was compared with the objective's change.",
    "masked": "The gradient of {attack} is masked: a step along it did no better than noise, or not what it "
    "predicts. That AP does not show robustness. Make the step that hides the gradient differentiable, or use "
    "--attack square or --source-model.",
    "effect: passed": "Every attack changed pixels.",
    "effect: not run": "No attack was run.",
    "no effect": "{attack} changed no pixel of any image with a detected object, so its AP does not show "
    "robustness. Look for steps under half an 8-bit level, or an objective that does no harm.",
    "budget: passed": "Every attack stayed within its budget and the pixel range.",
    "budget: not run": "No attack was run.",
    "over budget": "{attack} left its budget or the pixel range on {count:images}, which were clipped back.",
    "convergence: passed": "{gains} Another attack may leave less.",
    "convergence: not run": "This needs an attack of several steps.",
    "still improving": "{attack} was still improving: {gain}. More --steps would leave less AP.",
    "was lower": "{attack} left {ap:points} AP, but had reached {lowest:points} at an earlier step, so the true "
    "figure is at most that. Try --attack auto.",
    "last gain": "For {attack}, {gain}.",
    "AP gain": "the last fifth of its steps took off {gain:points} points of AP",
    "objective gain": "its last step made {share:.0%} of the objective's rise",
    "weaker attacks: passed": "The iterative attack was not beaten by {attacks:list}.",
    "weaker attacks: not run": "This needs fgsm, noise or square beside an iterative attack; auto has them all.",
    "beaten": "{weak} left {weak_ap:points} AP, less than the {strong_ap:points} of {strong}, so the gradients "
    "mislead that attack. Report the lower figure.",
    "rising eps: passed": "AP did not rise noticeably with eps.",
    "rising eps: not run": "This needs two values of eps.",
    "rises": "{attack} left {ap:points} AP, more than the {smaller_ap:points} at {smaller}, so the attack fails "
    "at the larger budget.",
    "repeatability: passed": "The model gave the same detections twice.",
    "repeatability: not run": "No image was scored.",
    "randomness averaged": "Randomness was found, and averaged over {draws} samples.",
    "not repeatable": "The model gave different detections for the same image, so each figure is one sample. "
    "Repeat with another --seed.",
}
_OF_GATES_AND_COMPARISONS = {
    "no figure": "the row {row} has no {figure}",
    "nothing to judge": "the run has no figure for the gate: {gate}",
    "unmatched classes": "the model has no class for {names:list}, so the figure leaves out their objects; pair "
    "them with --label-map, or leave them out with --label-map '{first}='",
    "nothing scored": "no image could be scored in the row {row}",
    "within interval": "The limit lies within the 95% interval, so other images could give the other verdict.",
    "other thresholds": "Recall and the counts are at each run's own threshold, {a:g} and {b:g}. Give "
    "--threshold to compare them at one.",
    "many rows": "Among many rows, about one in twenty exceeds noise by chance.",
    "other setting": "The runs differ in their {name} ({a} and {b}).",
    "other attacks": "The runs had different attacks, so one may only have been attacked harder.",
    "only in": "Only in {run}: {rows:list}.",
    "lacks row": "{b} lacks {row}, as {a} ran it",
    "of run": "{run}: {note}",
}
_OF_RESULTS_FILES = {
    "detections cut": "Only the best {cap} detections of a class count in an image, which leaves out {cut}; "
    "with --max-detections {most} all would count, and AP would be {ap:.3f}.",
    "first images covered": "The detections cover {covered} of the {images:images}, and every object in the "
    "others counts as missed. If only the first {first} were run, score with --limit {first}.",
    "some images covered": "The detections cover {covered} of the {images:images}, and every object in the "
    "others counts as missed. If only some were run, score against those alone, with --data or --limit.",
    "unknown categories": "Detections of categories that the data lacks are left out: {count}, with "
    "category_id {ids:list}.",
    "inverted boxes": "Detections with a negative width or height can hit nothing; the file has {count}.",
    "misread": "{mistake}: read so, AP on {images} of the images is {ap:.3f} and not {written:.3f}. The figures "
    "are of the file as written.",
    "boxes xyxy": "The boxes look like x1, y1, x2, y2 (xyxy), where COCO has x, y, width, height",
    "boxes cxcywh": "The boxes look like a centre and a size (cxcywh), where COCO has x, y, width, height",
    "ids shifted": "The category ids look off by one, too {side}",
    "ids are positions": "The category ids look like places in the list of classes, from {first}",
}
_FINDINGS = {
    "within noise": "which is within noise",
    "identical": "and no image tells them apart",
    "too few images": "but the images are too few to tell that from noise",
    "faulty": "but a figure is FAULTY, so this shows nothing",
}


def in_words(note: Note | str) -> str:
    """Return the sentence or phrase for a note."""
    if isinstance(note, str):
        return note
    if "text" in note.values:
        return str(note.values["text"])
    wording = WORDINGS[note.kind]
    if callable(wording):
        return wording(**note.values)
    return _Formatter().format(wording, **note.values)


def as_json(value: object) -> tuple[Any, dict[str, object]]:
    """Return a value as JSON data with its notes in words, and the note behind each sentence."""
    kinds: dict[str, object] = {}

    def worded(note: Note) -> str:
        kinds[sentence := in_words(note)] = note.stored()
        return sentence

    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=worded))), kinds


class JsonMapping(Mapping[str, Any]):
    """A typed result, exposed as a read-only mapping of its JSON data."""

    _stored: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def percent(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{100 * value:.{digits}f}"


def describe_patch(patch: PastedPatch) -> str:
    """Say what is pasted where, how large, and under which distortions."""
    placed, size = patch.placement, f"{patch.width}x{patch.height} pixels"
    subject = {
        "file": f"A stored patch of {size}",
        "noise": f"A random patch of {size}",
        "optimised": f"A patch of {size}, optimised for each image,",
    }[patch.origin]
    objects = f"each {' or '.join(map(str, placed.classes)) or 'object'}"
    if placed.at:
        where = f"at ({placed.at[0]:g}, {placed.at[1]:g}) of each image"
        length = "the image's shorter side"
    else:
        where = f"on the {placed.placement} of {objects}"
        length = (
            "the box's diagonal" if placed.placement == "chest" else "the root of the box's area"
        )
    jitter = f"with a jitter of {placed.jitter:g}" if placed.jitter else "without jitter"
    sentence = (
        f"{subject} is pasted {where}, with a side of {placed.scale:g} of {length}, {jitter}."
    )
    if not placed.physical:
        return sentence
    simulated = f"Printing and the camera are simulated, at a strength of {placed.physical:g}"
    return f"{sentence} {simulated}; nothing was printed or photographed."


def signed(fraction: float) -> str:
    """Write a difference in points, with its sign."""
    return f"{100 * fraction:+.1f}" if abs(fraction) >= 5e-4 else "0.0"


def beside_limit(value: float, limit: float) -> str:
    """Write a figure in percent, with enough digits to show on which side of the limit it lies."""
    texts = (percent(value, digits) for digits in range(1, 12))
    is_under = value < limit - 1e-12
    return next((text for text in texts if (float(text) < round(100 * limit, 10)) == is_under), "0")


class _Formatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Note):
            return in_words(value)
        if format_spec == "points":
            return percent(value)
        if format_spec == "list":
            return listed(value)
        if format_spec[1:2].isalpha():  # a plural noun
            return counted(value, format_spec)
        return format(value, format_spec)


def _gate(
    figure: str,
    at_least: float,
    under: str | None,
    eps: str,
    threshold: float | None,
    skips_min_eps: bool,
) -> str:
    places = {
        None: "under every attack" if eps else "in every row",
        "clean": "on clean images",
        "attacks": "under every attack",
        "corruptions": "under every corruption",
        "COCO-C": "",
    }
    parts = [
        f"{figure} must be at least {100 * at_least:g}",
        places.get(under, f"under {under}"),
        f"at {eps}" if eps else "",
        "" if threshold is None else f"(at score {threshold:g})",
        "except min-eps" if skips_min_eps else "",
    ]
    return " ".join(filter(None, parts))


def _under_gate(row: str, figure: str, value: float, at_least: float) -> str:
    return f"the row {row} has {figure} {beside_limit(value, at_least)}, under {100 * at_least:g}"


def _drop(a: str, b: str, row: str, drop: float, allowed: float) -> str:
    amount = beside_limit(-drop, -allowed).lstrip("-")
    return f"{b} is {amount} AP under {a} in the row {row}, and {100 * allowed:g} is allowed"


def _difference(
    first: str,
    second: str,
    of_attacks: bool,
    by_eps: bool,
    row: str,
    a: float,
    b: float,
    difference: float,
    interval: list[float] | None,
    finding: str,
    eps: float | None,
) -> str:
    if by_eps:
        where = f"At {row}" if eps else "On the same images"
    else:
        where = "On clean images" if row == CLEAN else f"Under {row}"
    amount = signed(difference)
    if interval and finding != "identical":
        amount += f" (95% interval {' to '.join(map(signed, interval))})"
    higher = "the weaker attack" if of_attacks else "better"
    lower = "the stronger attack" if of_attacks else "worse"
    meaning = f"so {second} is {higher if finding == 'higher' else lower}, by more than noise"
    figures = f"{second} has {percent(b)} AP and {first} {percent(a)}"
    return f"{where}, {figures}: a difference of {amount}, {_FINDINGS.get(finding, meaning)}."


WORDINGS: dict[str, str | Callable[..., str]] = {
    **_OF_THE_RUN,
    **_OF_A_ROW,
    **_OF_CHECKS,
    **_OF_GATES_AND_COMPARISONS,
    **_OF_RESULTS_FILES,
    "joined": lambda notes: " ".join(map(in_words, notes)),
    "gate": _gate,
    "under gate": _under_gate,
    "drop": _drop,
    "difference": _difference,
}
