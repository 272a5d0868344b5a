"""The two long jobs, as one call each: evaluating a detector and training a patch."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from robust_det.attacks.patch import Placement
from robust_det.attacks.threat import read_norm
from robust_det.core.specs import describe
from robust_det.data import Dataset, load_dataset
from robust_det.data.in_memory import from_pairs
from robust_det.estimator import RobustDetector
from robust_det.evaluation import provenance
from robust_det.evaluation.plan import Plan
from robust_det.evaluation.runner import Runner, Work
from robust_det.evaluation.worker import Crafter, Worker
from robust_det.objectives import read_objective
from robust_det.report.results import Results, rebuild
from robust_det.runs.distributed import joined, team_size
from robust_det.runs.folder import RunFolder
from robust_det.training import patch as patch_training

_GPU_LOADERS = 4


@torch.inference_mode(False)
def evaluate(
    detector: RobustDetector,
    data: Any = None,
    *,
    attacks: str | Sequence[str] = "apgd",
    eps: float | str | Sequence[float | str] = "2/255",
    steps: int = 10,
    objective: Any = None,
    norm: Any = "inf",
    threat: str = "stored",
    mask: str | None = None,
    source: RobustDetector | None = None,
    patch: str | Path | None = None,
    every_step: bool = False,
    limit: int | None = None,
    label_map: Mapping[str, str | None] | None = None,
    data_classes: Sequence[str | None] | None = None,
    save_images: bool = False,
    out: str | Path | None = None,
    loaders: int | None = None,
    progress: bool = True,
    command: str | None = None,
) -> Results:
    """Score `detector` on `data`, clean and under each attack, into the run folder `out`.

    `data` is whatever `--data` takes, a `robust_det.data.Dataset`, or any torch `Dataset` of
    (image, target), whose labels `data_classes` names. The options are those of `robust-det evaluate`;
    `eps` is for pixels in [0, 1]. Called again with the same `out`, it computes only what is missing.
    """
    if not isinstance(detector, RobustDetector):
        raise ValueError(
            "evaluate takes a RobustDetector; wrap your model as RobustDetector(model)"
        )
    if out is None and team_size() > 1:
        raise ValueError(
            "several workers need one folder that all of them can reach; give it as --out"
        )
    plan, crafted_on = (
        Plan(steps, objective, read_norm(norm), threat, mask, every_step),
        source or detector,
    )
    specs = [attacks] if isinstance(attacks, str) else attacks
    budgets = [eps] if isinstance(eps, str | float | int) else eps
    wanted = plan.rows(specs, budgets, patch, defended=bool(crafted_on.preprocessing_defences))
    _check_combination(plan, [row.name for row in wanted], source, save_images)
    if objective is not None:
        read_objective(objective, crafted_on.classes)
    built = [(row, plan.attack(row, crafted_on, patch)) for row in wanted if row.name != "auto"]

    dataset = _read(data, limit, data_classes)
    classes = provenance.match_model(dataset, detector, label_map)
    truths = provenance.truths_of(dataset, classes)
    aims = (
        provenance.truths_of(dataset, provenance.match_model(dataset, source, label_map))
        if source
        else truths
    )
    truth = provenance.truth_document(dataset, classes, truths)
    pngs = [image["png"] for image in truth["images"]]
    notes = [dataset.summary(), *classes.notes]
    folder = RunFolder(Path(out).expanduser() if out else _new_folder())

    with joined(detector.device) as team, ExitStack() as held:

        def begin() -> tuple[Any, Work]:
            settings = _settings(detector, objective) | provenance.data_settings(dataset, truth)
            settings |= asdict(replace(plan, objective=None)) | {"objective": settings["objective"]}
            settings["source"] = source and _settings(source, objective)
            about = {
                "source": dataset.source,
                "labelled": dataset.labelled,
                "boxes": dataset.boxes_read,
            }
            held.enter_context(folder.locked())
            header = {"settings": settings, "data": about | {"notes": notes}}
            folder.begin(
                header, provenance.launch_facts(detector, command, team.size), truth, wanted
            )
            rows = [row for row in folder.rows() if any(row.same_work(each) for each, _ in built)]
            return rows, Work.left_in(folder, rows, pngs, save_images)

        if progress and team.leads:
            print(*notes, f"Writing to {folder.path}", sep="\n", file=sys.stderr)
        rows, work = team.from_leader(begin)
        by_key = {row.key: attack for row in rows for each, attack in built if row.same_work(each)}
        worker = Worker(
            detector, truths if dataset.labelled else None, Crafter(crafted_on, aims, by_key), plan
        )
        loaders = (
            loaders if loaders is not None else _GPU_LOADERS * (detector.device.type == "cuda")
        )
        runner = Runner(worker, folder, rows, pngs if save_images else None)
        runner.run(dataset, work.share(team.rank, team.size), loaders, progress and team.leads)
        team.wait()
        return team.from_leader(lambda: rebuild(folder.path))


@torch.inference_mode(False)
def train_patch(
    detector: RobustDetector,
    data: Any = None,
    *,
    out: str | Path | None = None,
    size: int = 32,
    scale: float = Placement.scale,
    at: tuple[float, float] | None = None,
    epochs: int = 10,
    learning_rate: float = 0.1,
    smoothness: float = 0.02,
    objective: Any = None,
    limit: int | None = None,
    label_map: Mapping[str, str | None] | None = None,
    data_classes: Sequence[str | None] | None = None,
    progress: bool = True,
) -> Path:
    """Train a universal patch and return its PNG. The options are those of `robust-det patch`.

    Called again with the same `out`, it goes on from where it stopped, also to further `epochs`.
    """
    recipe = patch_training.Recipe(Placement(scale, at), size, learning_rate, smoothness, objective)
    dataset = _read(data, limit, data_classes)
    if not dataset.labelled:
        raise ValueError(f"{dataset.source} has no labels; a patch is trained on labelled images")
    classes = provenance.match_model(dataset, detector, label_map)
    truths = provenance.truths_of(dataset, classes)
    settings = _settings(detector, objective)
    settings |= provenance.data_settings(
        dataset, provenance.truth_document(dataset, classes, truths)
    )
    folder = Path(out).expanduser() if out else _new_folder()
    if progress:
        print(dataset.summary(), *classes.notes, f"Writing to {folder}", sep="\n", file=sys.stderr)
    return patch_training.train(
        detector, dataset, truths, recipe, epochs, folder, settings, progress
    )


def _read(data: Any, limit: int | None, classes: Sequence[str | None] | None) -> Dataset:
    if data is None or isinstance(data, str | Path):
        return load_dataset(data, limit=limit)
    return data.head(limit) if isinstance(data, Dataset) else from_pairs(data, classes, limit)


def _settings(detector: RobustDetector, objective: Any) -> dict[str, Any]:
    if objective is None and detector.objective != "training":
        objective = detector.objective
    own = {
        name: getattr(detector, name)
        for name in ("attack_losses", "seed", "precision", "tuned", "draws")
    }
    return (
        provenance.model_settings(detector) | own | {"objective": objective and describe(objective)}
    )


def _check_combination(
    plan: Plan, names: list[str], source: RobustDetector | None, save_images: bool
) -> None:
    if plan.threat == "resized" and save_images:
        raise ValueError(
            "a PNG cannot hold the resized float image; drop --save-images or --threat resized"
        )
    if source is not None and plan.threat == "resized":
        raise ValueError("two models resize differently, so transfer needs --threat stored")
    if source is not None and "spatial" in names:
        raise ValueError(
            "spatial moves the source model's boxes, so it cannot be transferred; drop --source-model"
        )


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    name = time.strftime("%Y-%m-%d_%H%M%S")
    try:
        Path("runs", name).mkdir()
    except FileExistsError:
        return Path("runs", Path(tempfile.mkdtemp(prefix=f"{name}_", dir="runs")).name)
    return Path("runs", name)
