"""report.html: one file, with no script and nothing to fetch, whose size does not grow with the data."""

import base64
import contextlib
import warnings
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from robust_det.data.images import read_pixels
from robust_det.evaluation.checks import full_title, single_attacks
from robust_det.evaluation.matching import Found, Truth
from robust_det.report import charts, prose, tables
from robust_det.report.pictures import plot_attack
from robust_det.runs.folder import CLEAN, Records, RunFolder

_MOST_CLASSES = 300


def run_page(results: Mapping[str, Any], folder: RunFolder) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names in full
        sections = {
            "Curves": _charts(results),
            "Worst-hit images": "".join(_gallery(results, folder)),
        }
    sections["AP by class"] = _classes(results)
    sections["Data"] = "".join(
        f"<pre>{escape(note[:4000])}</pre>" for note in results["data"]["notes"]
    )
    sections["To repeat this run"] = _provenance(results)
    body = "".join(
        f"<h2>{heading}</h2>{content}" for heading, content in sections.items() if content
    )
    return document(f"Robustness of {results['settings']['model']}", headline(results) + body)


def document(heading: str, body: str) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(heading)}</title><style>{style}</style></head>"
        f"<body><h1>{escape(heading)}</h1>{body}</body></html>\n"
    )


def headline(results: Mapping[str, Any]) -> str:
    kinds = {True: "passed", False: "failed", None: "skipped"}
    checks = "".join(
        f'<li class="{kinds[check["passed"]]}"><b>{check["name"]}: {prose.VERDICTS[check["passed"]]}.</b> '
        f"{escape(check['message'])}</li>"
        for check in results["checks"]
    )
    return (
        f"<p>{escape(prose.threat_model(results))}</p>{tables.as_html(tables.cells(results))}"
        f'<p class="note">{prose.LEGEND}</p><h2>Self-checks</h2><ul class="checks">{checks}</ul>'
    )


def _source(figure: Any, dpi: int) -> str:
    return f"data:{figure.mime};base64,{base64.b64encode(figure.encoded(dpi)).decode()}"


def _charts(results: Mapping[str, Any]) -> str:
    images = []
    for plot, text in (
        (charts.plot_ap_by_eps, "AP against eps"),
        (charts.plot_ap_by_step, "AP by step"),
        (charts.plot_class_drop, "AP of each class, clean and attacked"),
    ):
        with contextlib.suppress(ValueError):  # this run has nothing for that chart
            images.append(
                f'<figure><img alt="{text}" src="{_source(plot(results), 150)}"></figure>'
            )
    return f'<div class="charts">{"".join(images)}</div>' if images else ""


def _gallery(results: Mapping[str, Any], folder: RunFolder) -> Iterator[str]:
    entry = charts.strongest([each for each in single_attacks(results) if each["worst"]])
    if entry is None:
        return
    yield '<p class="note">Detections that score 0.5 or more, marked by what the attack did to each object.</p>'
    records, truth = Records(folder), folder.truth()
    for index in entry["worst"]:
        if not (path := folder.preview_path(entry["key"], index)).exists():
            continue
        image, (clean, attacked) = truth["images"][index], np.split(read_pixels(path), 2, axis=1)
        before, after = (records.read(key, index) for key in (CLEAN, entry["key"]))
        boxed = [Found.from_json(record).as_prediction() for record in (before, after)]
        boxed.append(Truth.from_json(after.get("truth", image)).as_target())
        for each in boxed:
            each["boxes"] *= [clean.shape[1] / image["width"], clean.shape[0] / image["height"]] * 2
        options = {
            "truth": boxed[2] if after.get("moved") else None,
            "classes": truth["model_classes"],
        }
        wide, tall = (
            _source(
                plot_attack(clean / 255, attacked / 255, *boxed[:2], vertical=vertical, **options),
                110,
            )
            for vertical in (False, True)
        )
        caption = escape(f"{image['name']}, under {full_title(entry)}")
        yield (
            f'<figure><figcaption>{caption}</figcaption><picture><source media="(max-width: 640px)" '
            f'srcset="{tall}"><img alt="{caption}" src="{wide}"></picture></figure>'
        )


def _classes(results: Mapping[str, Any]) -> str:
    names = list(results["clean_details"]["per_class"])
    columns = [results["clean_details"], *results["attacks"]]
    table = [["class", "clean", *map(full_title, results["attacks"])]]
    for name in names[:_MOST_CLASSES]:
        table.append(
            [
                name,
                *(
                    f"{100 * c['per_class'][name]:.1f}" if name in c["per_class"] else "-"
                    for c in columns
                ),
            ]
        )
    shown = f"{len(table) - 1} of {len(names)} classes"
    return f"<details><summary>{shown}</summary>{tables.as_html(table)}</details>" if names else ""


def _provenance(results: Mapping[str, Any]) -> str:
    def listed(facts: Mapping[str, Any]) -> str:
        pairs = ((name, value) for name, value in facts.items() if value not in (None, [], {}))
        return (
            "<dl>"
            + "".join(f"<dt>{escape(n)}</dt><dd>{escape(str(v))}</dd>" for n, v in pairs)
            + "</dl>"
        )

    commands = "".join(f"<pre>{escape(command)}</pre>" for command in results["commands"][-20:])
    launch = {
        name: results[name]
        for name in ("started", "device", "hardware", "workers", "weights_file_sha256")
    }
    settings = f"<details><summary>Every setting</summary>{listed(results['settings'])}</details>"
    return commands + listed(launch | results["versions"]) + settings
