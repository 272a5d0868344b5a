import base64
import csv
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from robust_det import Results, RobustDetector, evaluate, report
from robust_det.cli import main
from robust_det.report.comparison import comparison, differences

import toy

NAME = "=<script>$x_1^{&%"


@pytest.fixture(scope="module")
def results(squares, tmp_path_factory):
    """A run whose class, image and folder names would be markup if they were not escaped."""
    folder = shutil.copytree(squares.parent, tmp_path_factory.mktemp("odd") / "data")
    document = json.loads(squares.read_text())
    document["categories"][0]["name"] = NAME
    for image in document["images"]:
        (folder / image["file_name"]).rename(folder / (NAME + image["file_name"]))
        image["file_name"] = NAME + image["file_name"]
    (folder / squares.name).write_text(json.dumps(document))
    detector = RobustDetector(toy.Toy(classes=[NAME, "green"]), device="cpu")
    return evaluate(detector, folder, attacks="apgd", eps=["1/255", "4/255"], steps=3, out=folder.parent / NAME)


def test_the_page_is_self_contained_and_names_stay_text(results):
    page = (results.path / "report.html").read_text()
    assert "<script>$" not in page and "=&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|srcset|href)="(\w+):', page)) == {"data"}
    assert page.count("<img") == 5
    assert len(list(results.path.glob("previews/*.png"))) == 2 * 4
    assert "by up to 1/255 or 4/255" in page


def test_the_page_opens_with_the_answer(results):
    top = re.sub(
        r"<[^>]+>|\s+", " ", (results.path / "report.html").read_text().partition("<h1>")[2].partition("<h2>")[0]
    )
    for entry, eps in zip(results["attacks"], ("1/255", "4/255"), strict=True):
        assert re.search(rf"AP under apgd at {eps} +{100 * entry['metrics']['AP']:.1f} ", top)
    assert top.index("at 4/255") < top.index("at 1/255")
    assert all(words in top for words in ("For the robust mAP", "knows the model", "3 gradients per image"))


def test_a_pages_chart_puts_each_point_at_its_height_on_the_axis(results):
    page = (results.path / "report.html").read_text()
    charts = dict(re.findall(r'alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page))
    drawn = {name: ElementTree.fromstring(base64.b64decode(text)) for name, text in charts.items()}
    assert NAME in drawn["AP of each class, clean and attacked"].itertext()
    chart = drawn["AP against eps"]
    ticks = chart.findall("{*}text[@text-anchor='end']")
    ap_at = np.polynomial.Polynomial.fit([float(t.get("y")) for t in ticks], [float(t.text) for t in ticks], 1)
    heights = re.findall(r"[ML][\d.]+ ([\d.]+)", chart.find("{*}path[@stroke-width='2']").get("d"))
    aps = [results["clean"]["AP"], *(row["metrics"]["AP"] for row in results["attacks"])]
    assert ap_at(np.array(heights, float)) / 100 == pytest.approx(aps, abs=1e-3)


def test_the_top_names_the_defense_and_what_must_not_be_quoted(run, make):
    def page_of(attack, **options):
        results = run(attack, make(**options), limit=1, steps=1)
        page = (results.path / "report.html").read_text()
        assert not re.search(r"\b1 (image|gradient|object|corruption)s", page + str(results))
        return page

    page = page_of("apgd", preprocessing_defences="jpeg")
    assert "toy:Toy, behind JpegCompression, on 1 image" in page
    assert "A defense-unaware attack is made" in page and "Retained is" in page
    assert "limited (another attack than AP descent)" in page_of("noise").partition("<h2>")[0]
    top = page_of("apgd:steps=0").partition("<h2>")[0]
    assert "FAULTY, do not quote: no pixel changed" in top and "Warning:" in top


def test_exports_keep_names_as_text(results, detector, squares, tmp_path, monkeypatch):
    runs = [results, evaluate(detector, squares, attacks="none", steps=3, out=tmp_path / "other")]
    assert r"=\textless{}script\textgreater{}\$x\_1\textasciicircum{}\{\&\%" in comparison(runs, "latex")
    assert r"=\<script\>\$x\_1^{\&%" in comparison(runs, "markdown")
    assert "<script" not in comparison(runs, "html")
    monkeypatch.chdir(results.path.parent)
    rows = list(csv.DictReader(io.StringIO(comparison([Results(NAME)], "csv"))))
    assert rows[0]["run"] == f"'{NAME}"
    assert [float(row["AP"]) for row in rows] == list(results.to_pandas()["AP"])
    assert float(rows[0][f"AP[{NAME}]"]) == results["clean_details"]["per_class"][NAME]


def test_runs_say_when_they_are_not_comparable(make, squares, tmp_path, capsys):
    def run(name, detector, **options):
        return evaluate(detector, squares, attacks="none", out=tmp_path / name, **options)

    plain = run("plain", make())
    assert differences([plain, run("defended", make(preprocessing_defences="jpeg"))]) == []
    run("short", make(), limit=2)
    assert main(["report", str(tmp_path / "plain"), str(tmp_path / "short"), f"--out={tmp_path}/both.md"]) == 0
    assert "differ in their number of images" in capsys.readouterr().err
    assert "Not comparable" in (tmp_path / "both.md").read_text()


def test_charts_show_the_results(results):
    aps = [100 * metrics["AP"] for metrics in (results["clean"], *(entry["metrics"] for entry in results["attacks"]))]
    assert list(report.plot_ap_by_eps(results).axes[0].lines[0].get_ydata()) == aps
    assert report.plot_ap_by_step(results).axes[0].lines[1].get_ydata()[-1] == pytest.approx(aps[2])
    assert len(report.plot_class_drop(results).axes[0].get_yticklabels()) == 2
    assert "<table>" in results._repr_html_()


def test_boxes_are_marked_by_fate_and_labels_never_overlap():
    image, boxes = np.zeros((3, 200, 300)), np.array([[x, 10, x + 40, 60] for x in (0, 60, 120)], float)
    corners = np.random.default_rng(0).uniform((0, 90), (250, 150), (60, 2))
    before = {"boxes": boxes, "labels": np.zeros(3, int), "scores": np.ones(3)}
    after = {"boxes": np.vstack([boxes[:2], np.hstack([corners, corners + 40])]), "scores": np.ones(62)}
    figure = report.plot_attack(
        image, image + 0.01, before, after | {"labels": np.array([0] + [1] * 61)}, classes=["a", "b"]
    )
    legend = [text.get_text() for text in figure.legends[0].texts]
    assert legend == ["kept (1)", "vanished (1)", "mislabelled (1)", "mislocalised (0)", "fabricated (60)"]
    extents = [text.get_window_extent() for text in figure.axes[1].texts]
    assert len(extents) > 5 and not any(a.overlaps(b) for a, b in itertools.combinations(extents, 2))


def test_the_heat_map_is_hottest_where_the_gradient_is():
    gradient = np.zeros((3, 40, 60))
    gradient[1, 10, 45] = -1
    heat = report.plot_gradient(np.zeros((3, 40, 60)), gradient).axes[1].images[1].get_array()
    assert np.unravel_index(heat.argmax(), heat.shape) == (10, 45)


def test_writing_a_report_does_not_import_matplotlib(results):
    script = "import sys, robust_det.cli as cli; cli.main(sys.argv[1:]); assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "report", results.path], check=True, capture_output=True)
