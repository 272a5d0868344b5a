"""`robust-det train`: its flags, and how they reach the library."""

import os
import shlex
from collections.abc import Callable

from robust_det.cli import commands
from robust_det.core import defaults as shared
from robust_det.core.registry import OBJECTIVES, READERS
from robust_det.core.specs import parse_eps, parse_number
from robust_det.training import defaults

Add = Callable[..., object]


def number(text: str) -> float:
    """argparse names this function in its error."""
    return parse_number(text)


def _training(add: Add) -> None:
    """It comes after the sections of the model and the data, and replaces four of their flags."""
    add("--data", "PATH", f"labels ({', '.join(READERS)}) or a folder", required=True)
    add("--split", "NAME", "of YOLO or Darknet data", "train")
    add("--out", "DIR", "for the weights; an existing one is resumed", "a new one under runs/")
    add("--epochs", int, "passes over the data", defaults.EPOCHS)
    add("--batch-size", int, "images for each update, on each worker", defaults.BATCH_SIZE)
    add("--learning-rate", number, "AdamW's peak", "1e-4 to 1e-3, by the model's size")
    add("--backbone-factor", number, "the backbone's share of that rate", defaults.BACKBONE_FACTOR)
    add("--weight-decay", number, "of AdamW", defaults.WEIGHT_DECAY)
    add("--freeze-batch-norm", bool, "keep batch norm's statistics as they are")
    add("--flip", ("horizontal", "both", "none"), "random flips", defaults.FLIP)
    add("--crop", number, "the largest shift of a random crop, over the side", defaults.CROP)
    precisions = ("fp32", "bf16", "fp16", "auto")
    add("--precision", precisions, "of the passes; weights stay in float32", defaults.PRECISION)
    add("--loaders", int, "threads that decode images", defaults.LOADERS)


def _method(add: Add) -> None:
    add("--method", ("free", "pgd", "plain"), "how the images are attacked", defaults.METHOD)
    add("--eps", "EPS", "the budget, for pixels in [0, 1]", defaults.EPS)
    add("--norm", ("inf", "2"), "of the budget", shared.NORM)
    add("--eps-warm-up", number, "the share of the run over which eps rises", defaults.EPS_WARM_UP)
    add("--clean-share", number, "the share of images that stay clean", defaults.CLEAN_SHARE)
    add("--replays", int, "for free: updates on each batch", defaults.REPLAYS)
    add("--steps", int, "for pgd: of the inner attack", defaults.STEPS)
    add("--objective", "NAME", f"for pgd: {OBJECTIVES.choices()}", defaults.OBJECTIVE)


def _validation(add: Add) -> None:
    add("--val", "PATH", "held-out data, by which the best epoch is kept")
    add("--val-images", "DIR", "where its images are, if not beside its labels")
    add("--val-limit", int, "its first N images")
    add("--val-every", int, "epochs between two validations", defaults.VAL_EVERY)


SECTIONS = _training, _method, _validation


def train(flags: commands.Flags, command: str) -> int:
    parse_eps(flags.get("eps", defaults.EPS), flags.get("norm", shared.NORM))
    if "val" not in flags and flags.keys() & {"val_images", "val_limit"}:
        raise ValueError("--val-images and --val-limit need --val")

    from robust_det.data.discover import load_dataset, split_of

    flags.setdefault("split", split_of(flags["data"], "train", flags.get("data_format")))
    skips, defenses = "skip_unreadable" in flags, flags.get("defense", ())
    data = commands._dataset(flags)
    if path := flags.pop("val", None):
        images, limit = flags.pop("val_images", None), flags.pop("val_limit", None)
        split = split_of(path, "val")
        flags["val"] = load_dataset(path, images, limit, split=split, skip_unreadable=skips)
    model, own = flags["model"], commands._taken(flags, "batch_size", "precision")
    detector = commands._detector(flags, commands._detector_options(flags))

    from robust_det import api

    weights = api.train(detector, data, **flags, **own)
    if os.environ.get("RANK", "0") == "0":
        print(f"Saved {weights}. Curves: {weights.with_name('training.html')}")
        print("Score it on other images with:")
        words = ["robust-det", "evaluate", "--model", model, "--weights", str(weights)]
        print(shlex.join([*words, *(f"--defense={each}" for each in defenses)]), "...")
    return 0
