"""The reports in Chromium, at the widths of a desktop and of a phone."""

import re
import shutil
from pathlib import Path

import pypdfium2
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from robust_det import RobustDetector, evaluate, run_plan
from robust_det.cli import main
from robust_det.version import __version__

import toy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 720}
LONG_NAME = "candidate_2027_resnet50_fpn_free_adversarial_training_seed_0"
DEFENDED = f"{LONG_NAME}+squeezing:bit_depth=7"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")]


@pytest.fixture(scope="module")
def visit():
    """Opens a file, and fails on an error in its script or a request to the network."""
    with sync_playwright() as playwright:
        browser, problems = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE), []

        def visit(path, size=DESKTOP):
            page = browser.new_page(viewport=size)
            page.on("pageerror", problems.append)
            page.on("request", lambda each: each.url.startswith(("file:", "data:", "blob:")) or problems.append(each))
            page.goto(path.resolve().as_uri())
            if page.locator("#browser").count():
                expect(page.locator("#caption")).not_to_be_empty()
            assert not problems
            return page

        yield visit
        assert not problems


def cpu(model=None, **options):
    return RobustDetector(model or toy.Toy(), device="cpu", **options)


def plan(folder, data, least):
    models = "[[models]]\nname = 'plain'\nmodel = 'toy:adapter'"
    gate = f"[[gates]]\nmetric = 'AP'\nat_least = {least}\nunder = 'clean'"
    (folder / "plan.toml").write_text(f"version = 1\ndata = '{data}'\nsteps = 2\n{models}\n{gate}")
    return run_plan(folder / "plan.toml", folder / "out").path


@pytest.fixture(scope="module")
def sweep(squares, tmp_path_factory):
    """A plan with a long name, wide tables, and a gate that fails at its middle eps."""
    path = tmp_path_factory.mktemp("sweep") / "plan.toml"
    path.write_text(
        f"version = 1\ndata = '{squares}'\nlimit = 4\nattacks = ['fgsm', 'noise']\n"
        "eps = ['1/255', '3/255', '5/255']\ndefenses = ['none', 'squeezing:bit_depth=7']\n"
        f"[[models]]\nname = '{LONG_NAME}'\nmodel = 'toy:adapter'\n"
        "[[gates]]\nmetric = 'AP'\nat_least = 90\neps = '3/255'"
    )
    return run_plan(path, path.with_name("out"), command="robust-det run plan.toml")


def report(folder, data, detector=None, **options):
    return evaluate(detector or cpu(), data, out=folder / "run", progress=False, **options).path / "report.html"


def eighty_classes(folder):
    class Many(toy.Toy):
        def candidates(self, images):
            found = super().candidates(images)
            for each in found:
                each.logits = each.logits.repeat(1, 40)
            return found

    names, (x, y) = [f"class {n}" for n in range(80)], toy.batch(40)
    pairs = [(torch.tensor(x[n]), y[n] | {"labels": [2 * n, 2 * n + 1]}) for n in range(40)]
    return report(folder, pairs, cpu(Many(classes=names)), attacks="fgsm", data_classes=names)


def not_comparable(folder, data):
    runs = [evaluate(cpu(), data, attacks="fgsm", limit=n, out=folder / str(n)).path for n in (1, 2)]
    assert main(["report", *map(str, runs), "--out", str(folder / "both.html")]) == 0
    return folder / "both.html"


STATES = {
    "passing plan": (lambda folder, data: plan(folder, data, 10) / "index.html", "PASSED"),
    "faulty run": (lambda folder, data: report(folder, data, attacks="apgd:steps=0"), "Do not quote"),
    "min-eps": (lambda folder, data: report(folder, data, attacks="min-eps"), "Median eps"),
    "COCO-C": (lambda folder, data: report(folder, data, corruptions="all", limit=1), "mPC"),
    "80 classes": (lambda folder, data: eighty_classes(folder), "80 of 80"),
    "not comparable": (not_comparable, "Not comparable"),
}


@pytest.mark.parametrize("state", STATES)
def test_each_state_fits_the_screen(state, visit, pair, tmp_path):
    build, words = STATES[state]
    path = build(tmp_path, pair)
    for size in DESKTOP, PHONE:
        page = visit(path, size)
        page.screenshot(path=tmp_path / f"{size['width']}.png", full_page=True)
        assert words in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        for part in page.locator("#trust, #threat, .cards:first-of-type .card").all():
            box = part.bounding_box()
            assert box["y"] + box["height"] <= size["height"]


def cells_of(page, table):
    return [row.split("\t") for row in page.locator(f"{table} tbody tr").all_inner_texts()]


def test_a_report_has_the_plans_name_for_its_run_and_links_back_to_the_index(visit, sweep):
    page = visit(sweep.runs[DEFENDED].path / "report.html")
    assert page.title() == f"Run {DEFENDED}"
    page.locator(".place a").click()
    expect(page.locator(".verdict")).to_contain_text(f"FAILED for {LONG_NAME}, {DEFENDED}: 0 of 2 gates met")


def test_the_index_says_how_it_was_made_and_gives_each_gates_margin(visit, sweep):
    page = visit(sweep.path / "index.html")
    results = sweep.runs[LONG_NAME]
    opening = rf"Judged on \d{{4}}-\d\d-\d\d .* by robust_det {__version__}\. .* robust-det run plan\.toml"
    expect(page.locator(".place")).to_have_text(re.compile(opening))
    expect(page.locator("#plan + pre")).to_contain_text("at_least = 90")
    _, _, _, margin, *_ = cells_of(page, "h2:text-is('Gates') + div")[0]
    assert float(margin) == pytest.approx(100 * results["gates"][0]["value"] - 90, abs=0.05)
    assert "at 3/255" in page.locator("th").nth(3).inner_text()


def test_a_report_leads_with_the_gated_eps_and_names_the_class_that_lost_most(visit, sweep):
    results = sweep.runs[LONG_NAME]
    page = visit(results.path / "report.html")
    expect(page.locator(".card .what").first).to_have_text("AP under fgsm at 3/255")
    expect(page.locator("#row option:checked")).to_have_text("fgsm at 3/255")
    attacked = results["attacks"][1]["per_class"]
    clean = results["clean_details"]["per_class"]
    worst = max(clean, key=lambda name: clean[name] - attacked[name])
    expect(page.locator("body")).to_contain_text(f"Hit hardest: the class {worst} (")


@pytest.mark.parametrize("file", ["index.html", "report.html"])
def test_on_a_phone_a_scrolled_table_keeps_its_names_and_eps_beside_a_figure(visit, sweep, file):
    folder = sweep.path if file == "index.html" else sweep.runs[DEFENDED].path
    page = visit(folder / file, PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    first_figure = page.locator("td").nth(3).bounding_box()
    assert first_figure["x"] + first_figure["width"] <= PHONE["width"]
    page.locator(".scroll").evaluate_all("boxes => boxes.forEach(box => box.scrollLeft = 9999)")
    hidden = page.locator("td.eps:visible").evaluate_all(
        """cells => cells.filter(cell => {
            const [eps, name] = [cell, cell.previousElementSibling].map(part => part.getBoundingClientRect());
            return name.left < 0 || eps.left < name.right - 1 || eps.right > innerWidth / 2;
        }).length"""
    )
    assert hidden == 0


def printed_pages(page, paper):
    """Return each page's text, without spaces, which wrapping adds and removes."""
    texts = []
    for sheet in pypdfium2.PdfDocument(page.pdf(format=paper)):
        # Text beyond the paper's edge is in the file too, but is not printed.
        text = sheet.get_textpage().get_text_bounded(0, 0, *sheet.get_size())
        texts.append(unspaced(text))
    return texts


def unspaced(text):
    return re.sub(r"[\s\x02\ufffe-]", "", text)  # PDFium replaces a hyphen at the end of a line


@pytest.mark.parametrize("paper", ["A4", "Letter"])
@pytest.mark.parametrize("file", ["index.html", "report.html"])
def test_every_cell_is_printed(visit, sweep, file, paper):
    folder = sweep.path if file == "index.html" else sweep.runs[DEFENDED].path
    page = visit(folder / file)
    printed = "".join(printed_pages(page, paper))
    rows = page.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")
    assert [row for row in rows if unspaced("".join(row)) not in printed] == []
    # Chromium would shrink a page that is too wide, and other browsers would cut it off.
    page.set_viewport_size({"width": 700, "height": 1000})  # A4, less the margins
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 700


def test_a_long_list_is_printed_whole_and_the_pictures_stay_with_their_caption(visit, tmp_path):
    path = report(tmp_path, toy.write_coco(tmp_path, 110), attacks="none")
    page = visit(path)
    pages = printed_pages(page, "A4")
    assert [number for number in range(110) if f"{number}.png" not in "".join(pages)] == []
    (with_caption,) = [text for text in pages if unspaced(page.inner_text("#caption")) in text]
    assert unspaced(page.inner_text("#clean .legend")) in with_caption


def test_a_class_filter_counts_only_that_class(visit, sweep):
    results = sweep.runs[LONG_NAME]
    page = visit(results.path / "report.html")
    for name, rates in results["attacks"][1]["operating_point"]["per_class"].items():
        page.select_option("#class", label=name)
        counts = [list(map(int, row[1].split(" of "))) for row in cells_of(page, "#list")]
        lost, found_clean = zip(*counts, strict=True)
        assert sum(found_clean) == rates["found_clean"]
        assert sum(lost) == round(rates["success_rate"] * rates["found_clean"])
        assert list(lost) == sorted(lost, reverse=True)


def test_an_error_type_is_highlighted_under_the_lists_word(visit, sweep):
    page = visit(sweep.runs[LONG_NAME].path / "report.html")
    error_type = cells_of(page, "#list")[0][4].split()[0]
    page.select_option("#error", error_type)
    listed = cells_of(page, "#list")[0][4]
    expect(page.locator("#attacked .legend")).to_have_text(listed)
    assert listed == f"{error_type} ({page.locator('#attacked g.error').count()})"


def test_another_attack_keeps_the_chosen_image(visit, sweep):
    page = visit(sweep.runs[LONG_NAME].path / "report.html")
    name = cells_of(page, "#list")[2][0]
    page.locator("#list tbody tr").nth(2).click()
    page.select_option("#row", label="noise at 1/255")
    expect(page.locator("#caption")).to_contain_text(f"Under noise at 1/255, {name} lost")
    expect(page.locator("#list .chosen button")).to_have_text(name)


def test_the_browser_agrees_with_the_figures(visit, squares, tmp_path):
    name = "</script><b>$x"
    detector = cpu(toy.Toy(classes=[name, "green"]))
    results = evaluate(detector, squares, attacks="apgd", eps="3/255", label_map={"red": name}, out=tmp_path)
    point, page = results["attacks"][0]["operating_point"], visit(tmp_path / "report.html")
    cells = cells_of(page, "#list")
    lost = [int(row[1].split()[0]) for row in cells]
    assert len(cells) == 8 and lost == sorted(lost, reverse=True)
    assert sum(lost) == round(point["success_rate"] * point["found_clean"]) > 0
    assert sum(int(row[2]) for row in cells) == round(8 * point["fabricated"])
    assert cells[0][0] == f"{results['attacks'][0]['worst'][0]}.png"
    expect(page.locator("#caption")).to_contain_text(f"lost {lost[0]} of the 2 objects")
    expect(page.locator("#attacked .note")).to_be_empty()

    page.locator("#list tbody tr").last.click()
    expect(page.locator("#attacked .note")).to_contain_text("drawn on the clean image")
    page.check("#truth")
    expect(page.locator("#clean .legend")).to_have_text("kept (2)ground truth (2)")
    page.fill("#score", "1")
    expect(page.locator("#clean .legend")).to_have_text("ground truth (2)")
    page.fill("#zoom", "2")
    assert float(page.get_attribute("#attacked > svg", "viewBox").split()[2]) == 32

    page.select_option("#class", label=name)
    with_red = sum(0 in toy.scene(n, height=48 + 8 * (n % 2))[1]["labels"] for n in range(8))
    page.select_option("#row", label="clean")
    expect(page.locator("#count")).to_contain_text(f"{with_red} of 8 images")
    page.select_option("#error", "duplicate")
    expect(page.locator("#viewer")).to_be_hidden()


def test_a_stored_run_gets_the_browser_and_its_error_types(visit, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "format-2/run", tmp_path / "run")
    previews = set(run.glob("previews/*"))
    assert main(["report", str(run)]) == 0 and set(run.glob("previews/*")) == previews
    page = visit(run / "report.html")
    for index in range(page.locator("#row option").count()):
        page.select_option("#row", index=index)
        expect(page.locator("#list tbody tr")).to_have_count(3)
    assert "AP50 lost to" in page.inner_text("body")
