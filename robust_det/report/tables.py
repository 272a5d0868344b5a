"""The tables of one run, and the table of runs by attacks that papers show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from robust_det.analysis.grades import of_type
from robust_det.analysis.percent import percent
from robust_det.core.corruptions import SEVERITIES
from robust_det.core.registry import did_you_mean
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.metrics import voc
from robust_det.metrics.coco import NAMES
from robust_det.metrics.operating import RATES
from robust_det.report import answer
from robust_det.report.formats import Table
from robust_det.runs.gates import Grade
from robust_det.runs.results import HiddenShare, Row, Summary, shape_metrics, strongest
from robust_det.runs.schema import CLEAN


class _Cost(NamedTuple):
    """A figure of what an attack costs, which unlike AP is no percentage."""

    header: str
    number_format: str
    meaning: str


_SHAPE_METRICS = {key: kind for kind in SHAPE_NAMES for key in shape_metrics(kind).values()}
_COSTS = {
    "psnr": _Cost("PSNR", ".1f", "Mean PSNR in dB"),
    "ssim": _Cost("SSIM", ".3f", "Mean SSIM"),
    "l2": _Cost("L2", ".2f", "Mean L2 norm of the change, for pixels in [0, 1]"),
    "seconds_per_image": _Cost("s/image", ".3f", "Seconds that the attack took per image"),
}
COST_COLUMNS = [cost.header for cost in _COSTS.values()]
_WORK_COLUMNS = ["gradients per image", "queries per image"]
METRICS = (*NAMES, voc.NAME, *_SHAPE_METRICS, "retained", *RATES, *_COSTS)
AP_LEGEND = (
    "AP is COCO's mAP, in percent. Its interval is for all images like these. Retained is the share "
    "of the clean AP that is left. Eps is the attacker's budget: in the L-infinity norm, the largest "
    "change of any pixel value, where 1/255 is one 8-bit level. A figure is robust if AP descent ran "
    "on the model's own gradients until it converged, and limited under any lesser attack."
)
COST_LEGEND = (
    "PSNR (in dB, of the images that changed), SSIM and L2 (for pixels in [0, 1]) are means over "
    "the images. The seconds per image are the attack's own, without loading and scoring."
)
RATES_LEGEND = (
    "In percent, with 95% intervals in brackets. A hit has the right class and an IoU of 0.5. False "
    "positives are per image. Objects lost is the share of the objects found on the clean image "
    "that are no longer found: each has vanished, is mislocalised or is mislabelled. Fabricated "
    "counts fewer boxes than false positives does: only those that the clean image lacks, and that "
    "are on no object."
)
UNAWARE_LEGEND = (
    "A defense-unaware attack is made on the model without its defense, and scored behind it. "
    "A defense that stops only this attack is not robust."
)
_MOST_CORRUPTIONS = 5  # with more, a short table shows only the worst
_MOST_CLASSES = 300
# On a phone only the first columns are in view.
_RATE_ORDER = list(dict.fromkeys(["targeted_success_rate", "success_rate", "recall", *RATES]))


def named_rows(summary: Summary) -> Iterator[tuple[str, Row]]:
    """Yield the clean pass, each attack and each member of a suite, as tables name them."""
    for row in (summary.clean_row, *summary.attacks):
        yield row.label, row
        for member in row.members or ():
            yield f"{row.name}/{member.label}", member


def short_corruption_rows(summary: Summary) -> list[Row]:
    rows = summary.corruption_rows
    return rows if len(rows) <= _MOST_CORRUPTIONS else list(filter(None, [strongest(rows)]))


def main_rows(summary: Summary) -> list[tuple[str, Row]]:
    """Return the named rows of a short table, which has no members of a suite."""
    rows = summary.clean_row, *summary.ap_attacks, *short_corruption_rows(summary)
    return [(row.label, row) for row in rows]


def rows_table(summary: Summary, rows: Iterable[tuple[str, Row]], columns: Sequence[str]) -> Table:
    """Tabulate named rows of a run, under these headers of `_cells`."""
    lines = []
    for name, row in rows:
        cells = _cells(summary, row)
        lines.append([name, *(cells[column] for column in columns)])
    return Table(["attack", *columns], lines)


def ap_table(summary: Summary) -> Table:
    rows = [(name, row) for name, row in named_rows(summary) if row.kind == "attack"]
    columns = ["eps", "grade", "AP", "95% interval", "retained", "AP50", "AP75", "VOC07 AP50"]
    return rows_table(summary, _with_fault_marks(rows), columns)


def cost_table(summary: Summary, with_members: bool = True) -> Table | None:
    """Tabulate how far each attack changed the images, and the work that it took."""
    rows = [(name, row) for name, row in _rows(summary, with_members) if row.key != CLEAN]
    columns = ["eps", *COST_COLUMNS, *_WORK_COLUMNS]
    table = rows_table(summary, _with_fault_marks(rows), columns)
    return table.without_empty_columns() if rows else None


def shape_tables(summary: Summary, with_members: bool = True) -> Iterator[Table]:
    """Tabulate the mask AP and the keypoint AP, where the run scores them."""
    columns = ["eps", "grade", "AP", "95% interval", "AP50", "AP75"]
    for iou_type in summary.iou_types:
        rows = [(name, row.of_type(iou_type)) for name, row in _rows(summary, with_members)]
        table = rows_table(summary, _with_fault_marks(rows), columns)
        table.header[table.header.index("AP")] = f"{SHAPE_NAMES[iou_type]} AP"
        yield table.without_empty_columns()


def results_table(runs: Mapping[str, Summary]) -> Table:
    """Tabulate what papers report of each run and attack: accuracy, distortion and time."""
    columns = ["eps", "grade", "AP", "95% interval", "AP50", "VOC07 AP50"]
    if len(runs) > 1:  # a single run has tables of its own for these
        columns += [f"{name} AP" for name in SHAPE_NAMES.values()]
    columns += [*COST_COLUMNS, *_WORK_COLUMNS]
    lines = []
    for name, summary in runs.items():
        table = rows_table(summary, main_rows(summary), columns)
        lines += [[name if len(runs) > 1 else "", *line] for line in table.rows]
    caption = "AP and AP50 are COCO's, and VOC07 AP50 is the 11-point AP of Pascal VOC 2007."
    if any(summary.rows[1:] for summary in runs.values()):
        machines = dict.fromkeys(summary.hardware for summary in runs.values())
        caption += f" {COST_LEGEND} Timed on {' and on '.join(machines)}."
    table = Table(["run", "attack", *columns], lines, names=2, caption=caption)
    return table.without_empty_columns()


def _rows(summary: Summary, with_members: bool) -> list[tuple[str, Row]]:
    if not with_members:
        return main_rows(summary)
    attacks = [(name, row) for name, row in named_rows(summary) if row.kind == "attack"]
    return attacks + [(row.label, row) for row in short_corruption_rows(summary)]


def _with_fault_marks(rows: Iterable[tuple[str, Row]]) -> list[tuple[str, Row]]:
    return [(name + answer.fault_mark(row), row) for name, row in rows]


def _cells(summary: Summary, row: Row) -> dict[str, str]:
    """Write each figure of a row, by the header of its column."""
    is_targeted = row.figure("targeted_success_rate")[0] is not None
    return {
        "eps": row.budget,
        "grade": answer.short_grade(row),
        "AP": percent(row.metrics["AP"]),
        "95% interval": interval_of(row),
        "retained": _share(row, "retained") or "-",
        "AP50": percent(row.metrics["AP50"]),
        "AP75": percent(row.metrics["AP75"]),
        "VOC07 AP50": percent(row.metrics[voc.NAME]),
        **{f"{name} AP": _shape_ap(row, kind) for kind, name in SHAPE_NAMES.items()},
        "recall": _share(row, "recall"),
        "objects lost": "" if is_targeted else _share(row, "success_rate"),
        **{cost.header: _cell(_value(summary, row, name), name) for name, cost in _COSTS.items()},
        "gradients per image": _count_per_image(row.gradients, summary),
        # With the model's own gradients, a further forward pass is no query.
        "queries per image": _count_per_image(row.queries if summary.black_box else 0, summary),
    }


def _shape_ap(row: Row, iou_type: IouType) -> str:
    is_faulty = iou_type in row.shapes and bool(row.shapes[iou_type].faults)
    return _cell(row.metrics.get(shape_metrics(iou_type)["AP"]), "AP", is_faulty)


def _count_per_image(count: int, summary: Summary) -> str:
    return f"{round(count / summary.images, 1):g}" if count else "-"


def _value(summary: Summary, row: Row, metric: str) -> float | None:
    if metric == "seconds_per_image":
        return summary.seconds_per_image(row)
    return row.figure(metric)[0]


def _share(row: Row, name: str) -> str:
    value, _ = row.figure(name)
    return "" if value is None else f"{percent(value, 0)}%"


def rates_table(summary: Summary, every_row: bool = False) -> Table:
    """Tabulate the figures at the threshold."""
    corrupted = summary.corruption_rows if every_row else short_corruption_rows(summary)
    rows = [
        [
            row.label + answer.fault_mark(row),
            row.budget,
            *(_rate(row, name) for name in _RATE_ORDER),
        ]
        for row in (summary.clean_row, *summary.ap_attacks, *corrupted)
    ]
    header = [
        f"at score {summary.threshold:g}",
        "eps",
        *(RATES[name].label for name in _RATE_ORDER),
    ]
    return Table(header, rows).without_empty_columns()


def class_rates_tables(summary: Summary) -> Iterator[tuple[str, Table]]:
    for row in (summary.clean_row, *summary.headline_rows):
        by_class = row.operating_point.per_class if row.operating_point else {}
        rows = [
            [label, str(rates.objects), *(_rate(row, name, label) for name in RATES)]
            for label, rates in list(by_class.items())[:_MOST_CLASSES]
        ]
        if rows:
            header = ["class", "objects", *(rate.label for rate in RATES.values())]
            yield row.title + answer.fault_mark(row), Table(header, rows).without_empty_columns()


def class_table(summary: Summary) -> Table:
    columns = [summary.clean_row, *summary.ap_attacks]
    rows = [
        [name, *(percent(column.per_class.get(name)) for column in columns)]
        for name in list(summary.clean_details.per_class)[:_MOST_CLASSES]
    ]
    return Table(["class", *(column.title for column in columns)], rows)


def corruption_table(summary: Summary) -> Table | None:
    by_name: dict[str, dict[int, str]] = {}
    for row in summary.corruption_rows:
        cell = _cell(row.metrics["AP"], "AP", bool(row.faults))
        by_name.setdefault(row.name, {})[row.severity or 1] = cell
    rows = [
        [name, *(cells.get(severity, "") for severity in SEVERITIES)]
        for name, cells in by_name.items()
    ]
    return Table(["AP at severity", *map(str, SEVERITIES)], rows) if rows else None


def hidden_tables(summary: Summary) -> Iterator[Table]:
    """Tabulate the share of objects that each patch hides, by its size and by the viewing angle."""
    patches = {row.label: row.patch for row in summary.attacks if row.patch}
    by_size = {label: patch.by_size for label, patch in patches.items()}
    by_angle = {label: patch.by_angle for label, patch in patches.items()}
    for title, unit, columns in (
        ("patch side, % of the image", 100, by_size),
        ("viewing angle, degrees", 1, by_angle),
    ):
        cells: dict[tuple[float, float], dict[str, str]] = defaultdict(dict)
        for label, shares in columns.items():
            for share in shares:
                cells[share.low, share.high][label] = _hidden(share)
        rows = [
            [f"{unit * low:g} to {unit * high:g}", *(cell.get(label, "") for label in patches)]
            for (low, high), cell in sorted(cells.items())
        ]
        if rows:
            yield Table([title, *patches], rows).without_empty_columns()


def _hidden(share: HiddenShare) -> str:
    return f"{percent(share.hidden, 0)}% of {share.objects}"


def every_table(summary: Summary) -> list[Table]:
    ap_tables = [ap_table(summary), *shape_tables(summary)]
    others = [cost_table(summary), rates_table(summary), corruption_table(summary)]
    return [*ap_tables, *filter(None, others)]


def records(summary: Summary) -> list[dict[str, object]]:
    """Return every figure of each row, for CSV and pandas."""
    corrupted = [(row.label, row) for row in summary.corruption_rows]
    return [record(summary, name, row) for name, row in (*named_rows(summary), *corrupted)]


def record(summary: Summary, name: str, row: Row) -> dict[str, object]:
    """Return every figure of one row, with AP and rates as fractions, and all that qualifies them."""
    figures = _figures_for_programs(summary, row)
    if row.kind == "min-eps":  # it has no single budget, so its other figures mean nothing
        median = (row.min_eps and row.min_eps.median) or None
        figures = dict.fromkeys(row.metrics) | {"median_eps": median}
    notes = [*row.notes, *summary.notes, *answer.warnings(summary)]
    notes += [*map(answer.gate, summary.gates), *answer.search_counts(summary)]
    return {
        "attack": name,
        "norm": row.norm,
        "eps": row.eps,
        **figures,
        "failed_images": len(row.failed),
        "bad_gradients": row.nan_gradients + row.zero_gradients,
        "gradients": row.gradients,
        "queries": row.queries,
        "source": row.source,
        "faults": "; ".join(row.faults),
        "grade": row.grade,
        "limits": "; ".join(row.limits),
        "notes": "; ".join(notes),
        "threat_model": answer.threat_model(summary),
    }


def check_metric(metric: str) -> str:
    """Return the metric in its usual spelling, or refuse it."""
    known = {name.lower(): name for name in METRICS}
    if (name := metric.lower().replace("-", "_")) not in known:
        hint = did_you_mean(name, METRICS)
        raise ValueError(f"unknown metric {metric!r}.{hint} Use {', '.join(METRICS)}.")
    return known[name]


def paper_table(
    runs: Sequence[Summary], labels: Sequence[str], metric: str, comparable: bool
) -> tuple[Table, str]:
    """Return the table of runs by attacks, and its caption. Only figures of one grade compete."""
    figures = [_figures_by_attack(run, metric) for run in runs]
    attacks = list(dict.fromkeys(attack for by_attack in figures for attack in by_attack))
    rows = [[label] for label in labels]
    bold = set()
    for column, attack in enumerate(attacks, 1):
        cells = [by_attack.get(attack, _Figure(None)) for by_attack in figures]
        best = _best_cell(cells, metric) if comparable else None
        for row, cell in enumerate(cells):
            rows[row].append(_cell(cell.value, metric, cell.grade == "faulty"))
            if rows[row][-1] == best:
                bold.add((row + 1, column))
    caption = _meaning(metric, runs) + ("; the best of each column is in bold." if bold else ".")
    return Table(["run", *attacks], rows, bold=frozenset(bold)), caption[0].upper() + caption[1:]


def _best_cell(cells: Sequence["_Figure"], metric: str) -> str | None:
    """Return the text of a column's best figure, or None if its figures do not compete."""
    sound = [cell for cell in cells if cell.value is not None and cell.grade != "faulty"]
    if metric in _COSTS or len(sound) < 2 or len({cell.grade for cell in sound}) > 1:
        return None
    best_of = min if metric in RATES and not RATES[metric].higher_is_better else max
    return _cell(best_of(cell.value or 0 for cell in sound), metric)


def _meaning(metric: str, runs: Sequence[Summary]) -> str:
    """Name a metric with its unit, and for a rate with the runs' thresholds."""
    if metric in _COSTS:
        return _COSTS[metric].meaning
    if metric not in RATES:
        return f"{metric.replace('_', ' ')} in percent"
    unit = "per image" if RATES[metric].per_image else "in percent"
    scores = [f"{run.threshold:g}" for run in runs]
    distinct_scores = scores if len(set(scores)) > 1 else scores[:1]
    return f"{RATES[metric].label} {unit}, at score {' and '.join(distinct_scores)}"


def interval_of(row: Row) -> str:
    return " to ".join(map(percent, row.interval)) if row.interval else "-"


def _figures_for_programs(summary: Summary, row: Row) -> dict[str, object]:
    """Return a row's figures by the names of their CSV columns, with each interval as two columns."""
    figures: dict[str, object] = {**row.metrics, "retained": row.retained, **(row.rates or {})}
    figures["threshold"] = row.operating_point and row.operating_point.threshold
    for name in ("AP", *RATES):
        value, interval = row.figure(name)
        low, high = interval or (None, None)
        figures |= {name: figures.get(name, value), f"{name}_low": low, f"{name}_high": high}
    figures |= {name: _value(summary, row, name) for name in _COSTS}
    figures["unchanged_images"] = None if row.key == CLEAN else row.unchanged
    for iou_type, shapes in row.shapes.items():
        name = SHAPE_NAMES[iou_type]
        low, high = shapes.interval or (None, None)
        figures |= {f"{name}_AP_low": low, f"{name}_AP_high": high, f"{name}_grade": shapes.grade}
        figures[f"{name}_limits"] = "; ".join(shapes.faults or shapes.limits)
    return figures | {f"AP[{label}]": ap for label, ap in row.per_class.items()}


class _Figure(NamedTuple):
    value: float | None
    grade: Grade | None = None


def _figures_by_attack(run: Summary, metric: str) -> dict[str, _Figure]:
    """Return each column's figure. All of COCO-C is one column."""

    def value_of(row: Row) -> float | None:
        targeted = row.figure("targeted_success_rate")[0] if metric == "success_rate" else None
        return _value(run, row, metric) if targeted is None else targeted

    if _SHAPE_METRICS.get(metric) in run.iou_types:  # for the grades of that figure
        run = of_type(run, _SHAPE_METRICS[metric])
    whole = run.corruptions if run.corruptions and run.corruptions.mPC is not None else None
    figures = {}
    for row in (run.clean_row, *run.ap_attacks, *(() if whole else run.corruption_rows)):
        name = f"{row.title} ({row.key})" if row.title in figures else row.title  # two patches, say
        figures[name] = _Figure(value_of(row), row.grade)
    if whole:
        values = [value for row in whole.rows if (value := value_of(row)) is not None]
        mean = sum(values) / len(values) if len(values) == len(whole.rows) else None
        name = {"AP": "mPC", "retained": "rPC"}.get(metric, "COCO-C mean")
        figures[name] = _Figure(mean, "faulty" if whole.faults else None)
    return figures


def _cell(value: float | None, metric: str, is_faulty: bool = False) -> str:
    if value is None:
        text = "-"
    elif metric in _COSTS:
        text = format(value, _COSTS[metric].number_format)
    elif metric in RATES and RATES[metric].per_image:
        text = f"{value:.2f}"
    else:
        text = percent(value)
    return f"{text} FAULTY" if is_faulty else text


def _rate(row: Row, name: str, class_name: str | None = None) -> str:
    value, interval = row.figure(name, class_name)
    bounds = f" ({_cell(interval[0], name)}-{_cell(interval[1], name)})" if interval else ""
    return _cell(value, name) + bounds
