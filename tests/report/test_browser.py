"""The reports in Chromium, at the widths of a desktop and of a phone."""

import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from robust_det import RobustDetector, evaluate, run_plan
from robust_det.cli import main

import toy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 720}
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
    settings = f"version = 1\ndata = '{data}'\nsteps = 2\ndefenses = ['none', 'squeezing:bit_depth=7']"
    (folder / "plan.toml").write_text(f"{settings}\n{models}\n{gate}")
    return run_plan(folder / "plan.toml", folder / "out").path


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
    "failing plan": (lambda folder, data: plan(folder, data, 100) / "index.html", "FAILED"),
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


def test_a_plans_report_links_back_to_its_index(visit, pair, tmp_path):
    page = visit(plan(tmp_path, pair, 10) / "runs/plain/report.html")
    page.locator(".place a").click()
    expect(page.locator(".verdict")).to_contain_text("2 of 2 gates met")


def test_the_browser_agrees_with_the_figures(visit, squares, tmp_path):
    name = "</script><b>$x"
    detector = cpu(toy.Toy(classes=[name, "green"]))
    results = evaluate(detector, squares, attacks="apgd", eps="3/255", label_map={"red": name}, out=tmp_path)
    point, page = results["attacks"][0]["operating_point"], visit(tmp_path / "report.html")
    cells = [row.split("\t") for row in page.locator("#list tbody tr").all_inner_texts()]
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
