"""From a run folder's records to results.json and the COCO files. It needs neither the model nor the data."""

import heapq
import shutil
from typing import Any

import numpy as np

from robust_det.core.files import replacing, write_json
from robust_det.evaluation.bootstrap import class_ap, mean_ap, resample
from robust_det.evaluation.checks import self_checks
from robust_det.evaluation.coco_metrics import coco_metrics, id_order
from robust_det.evaluation.matching import Truth
from robust_det.evaluation.scored import COUNTS, Scored
from robust_det.runs.folder import CLEAN, FORMAT, Records, Row, RunFolder

WORST_SHOWN = 4


def summarise(folder: RunFolder) -> dict[str, Any]:
    results = _Summary(folder).results()
    write_json(folder.path / "results.json", results, indent=1)
    return results


class _Summary:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest, self.records = folder, folder.manifest(), Records(folder)
        self.settings, self.truth = self.manifest["settings"], folder.truth()
        self.order = id_order([image["id"] for image in self.truth["images"]])
        self.images = [self.truth["images"][index] for index in self.order]
        self.categories = {category["label"]: category for category in self.truth["categories"]}
        if not self._finished(CLEAN):
            done = f"{self.records.count(CLEAN)} of {len(self.order)}"
            raise ValueError(
                f"{folder.path} has {done} images so far; run its evaluate command again to finish"
            )
        # Every attack is scored on the same resamples, so that their differences can be judged too.
        self.weights = resample(len(self.order), self.settings["seed"] % 2**32)
        self.resampled: dict[str, np.ndarray] = {}
        self.clean = self._gather(
            [CLEAN] * len(self.order), [Truth.from_json(image) for image in self.images]
        )

    def results(self) -> dict[str, Any]:
        clean = self._figures(CLEAN, self.clean)
        attacks, unfinished = [], []
        rows = self.folder.rows()
        for row in (row for row in rows if not row.member):
            members = [
                m
                for m in rows
                if m.member and row.name == "auto" and (m.eps, m.digest) == (row.eps, row.digest)
            ]
            if not all(self._finished(each.key) for each in members or [row]):
                unfinished.append(row.key)
            else:
                attacks.append(
                    self._suite(row, members, clean) if members else self._single(row, clean)
                )
        launches = self.manifest["launches"]
        results = {
            "format": FORMAT,
            "images": len(self.order),
            "boxes": self.manifest["data"]["boxes"],
            "clean": clean.pop("metrics"),
            "clean_details": clean
            | {"repeatable": all(facts.get("repeatable", True) for facts in self.clean.facts)},
            "attacks": attacks,
            "unfinished": unfinished,
            "settings": self.settings,
            "data": self.manifest["data"],
            "commands": list(
                dict.fromkeys(each["command"] for each in launches if each["command"])
            ),
            **{name: value for name, value in launches[-1].items() if name != "command"},
        }
        return results | {"checks": self_checks(results, self.resampled)}

    def _finished(self, key: str) -> bool:
        return self.records.count(key) == len(self.order)

    def _gather(self, keys: list[str], truths: list[Truth] | None = None) -> Scored:
        records = (
            self.records.read(key, index) for key, index in zip(keys, self.order, strict=True)
        )
        return Scored.gather(records, truths or self.clean.truths)

    def _single(self, row: Row, clean: dict[str, Any]) -> dict[str, Any]:
        scored = self._gather([row.key] * len(self.order))
        return self._entry(row, scored, clean) | {"worst": self._worst(row.key, scored)}

    def _suite(self, row: Row, members: list[Row], clean: dict[str, Any]) -> dict[str, Any]:
        """Each image's lowest image_score. AP is no sum over images, so one member alone may still do better."""
        entries = [self._single(member, clean) for member in members]
        done = self.records.done
        keys = [
            min((m.key for m in members), key=lambda key: done[key].get(i, -np.inf))
            for i in self.order
        ]
        scored, best = (
            self._gather(keys),
            min(entries, key=lambda entry: entry["metrics"]["AP"] or 0),
        )
        if scored.ap() > (best["metrics"]["AP"] or 0) - 1e-6:
            keys = [best["key"]] * len(keys)
            scored = self._gather(keys)
        for key, image in zip(keys, self.images, strict=True):
            if (saved := self.folder.image_path(key, image["png"])).exists():
                with replacing(self.folder.image_path(row.key, image["png"])) as scratch:
                    shutil.copyfile(saved, scratch)
        return self._entry(row, scored, clean) | {
            **{name: sum(entry[name] for entry in entries) for name in COUNTS},
            "ap_by_step": None,
            "objective_by_step": None,
            "worst": [],
            "suite_version": row.digest,
            "members": [entry | {"chosen": keys.count(entry["key"])} for entry in entries],
        }

    def _entry(self, row: Row, scored: Scored, clean: dict[str, Any]) -> dict[str, Any]:
        figures = self._figures(row.key, scored)
        before, after = clean["metrics"]["AP"], figures["metrics"]["AP"]
        if (self.folder.path / "images" / row.key).is_dir():
            self._write_annotations(row.key, scored)
        return {
            "name": row.name,
            "spec": row.spec,
            "key": row.key,
            "norm": None if row.eps is None else self.settings["norm"],
            "eps": row.eps,
            "unaware": row.unaware,
            **figures,
            "retained": after / before if before and after is not None else None,
            "ap_by_step": scored.ap_by_step(),
            "objective_by_step": scored.objective_by_step(),
            **scored.effort(),
        }

    def _figures(self, key: str, scored: Scored) -> dict[str, Any]:
        samples = self.resampled[key] = mean_ap(
            class_ap(scored.truths, scored.matches, self.weights)
        )
        per_class = class_ap(scored.truths, scored.matches)
        self._write_detections(key, scored)
        pairs = zip(self.images, scored.facts, strict=True)
        return {
            "metrics": coco_metrics(scored.truths, scored.found),
            "interval": np.percentile(samples, [2.5, 97.5]).tolist() if len(samples) else None,
            "per_class": {
                self.categories[label]["name"]: float(ap.mean()) for label, ap in per_class.items()
            },
            "rates": scored.rates(self.clean, list(self.categories)),
            "failed": [
                {"image": image["name"], "error": facts["error"]}
                for image, facts in pairs
                if "error" in facts
            ],
            "detections": f"detections/{key}.json",
        }

    def _worst(self, key: str, scored: Scored) -> list[int]:
        """The images whose image_score fell most. The previews of the others are no longer needed."""
        pairs = zip(self.clean.facts, scored.facts, strict=True)
        drops = [
            (a["score"] - b["score"], -b["image"])
            for a, b in pairs
            if "error" not in a and "error" not in b
        ]
        worst = [-index for _, index in heapq.nlargest(WORST_SHOWN, drops)]
        for path in (self.folder.path / "previews").glob("*.png"):
            owner, _, index = path.stem.rpartition("-")
            if owner == key and int(index) not in worst:
                path.unlink()
        return worst

    def _write_detections(self, key: str, scored: Scored) -> None:
        detections = [
            {
                "image_id": image["id"],
                "category_id": self.categories[label]["id"],
                "bbox": box,
                "score": score,
            }
            for image, found in zip(self.images, scored.found, strict=True)
            for box, label, score in zip(
                *(part.tolist() for part in vars(found).values()), strict=True
            )
            if label in self.categories
        ]
        write_json(self.folder.path / "detections" / f"{key}.json", detections)

    def _write_annotations(self, key: str, scored: Scored) -> None:
        """Labels for the saved PNGs, which is how those of an attack that moves the objects are scored again."""
        images, annotations = [], list[dict[str, Any]]()
        for image, truth in zip(self.images, scored.truths, strict=True):
            images.append(
                {
                    "file_name": f"{key}/{image['png']}",
                    **{k: image[k] for k in ("id", "width", "height")},
                }
            )
            for box, label, crowd, area in zip(*truth.to_json().values(), strict=True):
                ids = {
                    "id": len(annotations) + 1,
                    "image_id": image["id"],
                    "category_id": self.categories[label]["id"],
                }
                annotations.append(ids | {"bbox": box, "area": area, "iscrowd": int(crowd)})
        categories = [{"id": each["id"], "name": each["name"]} for each in self.categories.values()]
        document = {
            "info": {},
            "images": images,
            "annotations": annotations,
            "categories": categories,
        }
        write_json(self.folder.path / "images" / f"{key}.json", document)
