"""Drives the explorer in JupyterLab, in headless Chromium on loopback, and takes screenshots.

It needs the notebooks extra, `pip install playwright`, and chromium on the PATH.
"""

import argparse
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
import numpy as np
from jupyter_server.serverapp import list_running_servers
from PIL import Image
from playwright.sync_api import Locator, Page, expect, sync_playwright

from robust_det.data.discover import SAMPLE

PATIENCE = 120_000  # ms
LONG_NAME = "holiday_" * 20 + "0042.jpg"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
LAB = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.news_url=None"]
LAB += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
LAB += ["--LabApp.extension_manager=readonly"]


@contextmanager
def jupyter_lab(folder: Path, cells: list[str]) -> Iterator[str]:
    """The address of a notebook with these cells."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "explore.ipynb")
    token = f"--IdentityProvider.token={secrets.token_hex()}"
    command = [sys.executable, "-m", "jupyterlab", *LAB, token, f"--LabApp.workspaces_dir={folder}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as lab:
        try:
            while not (server := _server_of(lab.pid)):
                if lab.poll() is not None:
                    sys.exit("JupyterLab did not start")
                time.sleep(0.5)
            yield f"{server['url']}doc/tree/explore.ipynb?token={server['token']}"
        finally:
            lab.terminate()


def _server_of(pid: int) -> dict | None:
    return next((server for server in list_running_servers() if server["pid"] == pid), None)


class User:
    def __init__(self, page: Page, out: Path) -> None:
        self.page = page
        self.out = out
        self.explorer = page.locator(".jp-OutputArea-output > .widget-vbox")

    def run_cell(self, index: int) -> None:
        self.page.locator(".jp-Cell .cm-content").nth(index).click()
        self.page.keyboard.press("Control+Enter")

    def control(self, label: str) -> Locator:
        return self.explorer.locator(f".jupyter-widgets:has(> label:text-is('{label}'))")

    def button(self, label: str) -> Locator:
        return self.explorer.get_by_role("button", name=label, exact=True)

    def choose(self, label: str, value: str | int) -> None:
        select = self.control(label).locator("select")
        select.select_option(index=value) if isinstance(value, int) else select.select_option(value)

    def slide(self, label: str, key: str, times: int) -> None:
        for _ in range(times):
            self.control(label).locator(".noUi-handle").press(key)

    def upload(self, path: Path) -> None:
        with self.page.expect_file_chooser() as chooser:
            self.button("Upload").click()
        chooser.value.set_files(path)

    def sees(self, pattern: str, screenshot: str = "") -> None:
        expect(self.explorer).to_contain_text(re.compile(pattern, re.DOTALL), timeout=PATIENCE)
        print("saw:", pattern, flush=True)
        if screenshot:
            self.page.wait_for_timeout(3000)
            self.explorer.screenshot(path=self.out / f"{screenshot}.png")


def attack_and_compare(user: User) -> None:
    user.sees("not attacked", "start")
    user.control("Eps").locator("input").fill("8")
    user.control("Eps").locator("input").press("Enter")
    user.choose("Attack", "noise")
    user.sees("Did you mean 8/255")
    expect(user.control("No steps")).to_be_visible(timeout=PATIENCE)
    user.control("Eps").locator("input").fill("5/255")
    user.button("Attack").dblclick()
    user.sees("Done: number 1 ")

    user.choose("Attack", "apgd")
    user.button("Attack").click()
    user.sees(r"Step \d+ of 10")
    user.button("Stop").click()
    user.sees("Stopped; nothing was added")
    user.button("Attack").click()
    user.sees("Done: number 2 ", "attacked")

    user.choose("Beside it", 2)
    user.sees(r"1\. [^:]*noise, eps 5/255AP.*2\. [^:]*apgd, eps 5/255, steps 10AP", "compared")
    user.choose("Beside it", 0)
    user.slide("Score from", "ArrowLeft", 4)
    user.slide("Step", "ArrowLeft", 8)
    user.sees("At step 3,", "step")
    for view in "Perturbation", "Gradient", "Boxes":
        user.button(view).click()
        user.sees("At step 3,", view.lower())
    user.button("Save").click()
    user.sees(r"Saved .*attacked\.png")


def attack_one_class(user: User, old_class: str, new_class: str) -> None:
    """Choose an objective, which picks its attack, and its two classes."""
    user.choose("Attack", "ap-descent")
    user.choose("Objective", "mislabel")
    expect(user.control("Attack").locator("select")).to_have_value("apgd", timeout=PATIENCE)
    user.choose("Turn", new_class)
    user.choose("into", old_class)
    user.sees(f"the photo has no {new_class}")
    user.choose("Turn", old_class)
    user.choose("into", new_class)
    user.button("Attack").click()
    user.sees(rf"\d+ of \d+ {old_class}[ a-z]* now called {new_class}", "targeted")


def stop_from_outside(user: User) -> None:
    """Interrupt the kernel during an attack, and check that the pictures fit a laptop's screen."""
    user.button("Attack").click()
    user.sees(r"Step \d+ of 10")
    user.page.get_by_title("Interrupt the kernel").first.click()
    user.sees("Stopped; nothing was added")
    user.choose("Attack", "fog")
    user.page.set_viewport_size({"width": 1280, "height": 720})
    user.explorer.evaluate("element => element.scrollIntoView()")
    expect(user.explorer.locator("img").first).to_be_in_viewport(ratio=0.99, timeout=PATIENCE)
    expect(user.button("Attack")).to_be_in_viewport()
    user.page.screenshot(path=user.out / "laptop.png")


def upload_photos(user: User, folder: Path) -> None:
    noise = np.random.default_rng(0).integers(256, size=(3000, 4000, 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / "phone.jpg", quality=97)
    Image.fromarray(np.tile(np.arange(512, dtype=np.uint16) * 128, (384, 1))).save(
        folder / "16.png"
    )
    shutil.copy(SAMPLE.parent / "cat.jpg", folder / LONG_NAME)
    (folder / "notes.jpg").write_text("words")
    print(f"phone.jpg has {(folder / 'phone.jpg').stat().st_size / 1e6:.1f} MB")
    for name, answer in (
        ("phone.jpg", "Added phone.jpg, scaled from 4000x3000"),
        ("notes.jpg", "notes.jpg is not a readable image"),
        ("16.png", r"Added 16\.png\."),
        ("16.png", r"Added 16\.png \(2\)"),
        (LONG_NAME, "Added holiday"),
    ):
        user.upload(folder / name)
        user.sees(answer, "uploaded")
    user.button("Attack").click()
    user.sees(r"4\.\sAP.*corruption:name=fog,severity=3\s\|\s…", "long name")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the screenshots")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--options", default="min_size=320", help="RobustDetector's, as Python")
    parser.add_argument("--data", help="an absolute path; by default the bundled photos")
    parser.add_argument("--photo", default="coffee.jpg", help="the name of the one to attack")
    parser.add_argument(
        "--turn",
        nargs=2,
        default=["cup", "dog"],
        help="a class of that photo, and one that it lacks",
    )
    flags = parser.parse_args()
    cells = [
        "from robust_det import RobustDetector, explore\n"
        f"detector = RobustDetector({flags.model!r}, {flags.options})\n"
        f"explorer = explore(detector, {flags.data!r})\nexplorer",
        "print(len(explorer.history), 'results')",
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab(Path(folder), cells) as address,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 1800})
        page.set_default_timeout(PATIENCE)
        page.goto(address)
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        user = User(page, flags.out)
        try:
            user.run_cell(0)
            user.choose("Photo", flags.photo)
            user.sees(f"{re.escape(flags.photo)}, not attacked")
            attack_and_compare(user)
            attack_one_class(user, *flags.turn)
            stop_from_outside(user)
            upload_photos(user, Path(folder))
            user.run_cell(1)
            expect(page.locator(".jp-OutputArea").last).to_contain_text(
                "4 results", timeout=PATIENCE
            )
        finally:
            page.screenshot(path=flags.out / "page.png")
    print("All as expected.")


if __name__ == "__main__":
    main()
