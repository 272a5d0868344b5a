"""Downloads COCO's val2017 annotations, and only the images that are asked for."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from robust_det.core.files import cache_folder, download, replacing
from robust_det.core.messages import tracked
from robust_det.core.settings import DataOptions
from robust_det.data.assemble import assemble
from robust_det.data.dataset import Dataset
from robust_det.data.formats.coco import parse_coco
from robust_det.data.images import portable
from robust_det.data.locate import Locator
from robust_det.data.selection import chosen_rows

# The bucket behind images.cocodataset.org, by the address at which its certificate is valid.
_SERVER = "https://s3.amazonaws.com/images.cocodataset.org"
_ARCHIVE = "annotations/annotations_trainval2017.zip"
_MEMBER = "annotations/instances_val2017.json"
_FIX = "Run the command again to resume, or fetch COCO yourself and give its JSON as --data."


def read_val2017(request: DataOptions) -> Dataset:
    server = os.environ.get("ROBUST_DET_COCO_URL", _SERVER).rstrip("/")
    folder = cache_folder() / "coco"
    if not (folder / _MEMBER).exists():
        _extract(download(f"{server}/{_ARCHIVE}", folder / _ARCHIVE, fix=_FIX), folder / _MEMBER)
    home = Path(request.images or folder / "val2017")
    parsed = parse_coco(folder / _MEMBER, Locator([], home))
    if request.with_images and not request.images:
        rows = chosen_rows(len(parsed.entries), request.limit, request.sample, request.seed)
        names = [portable(parsed.entries[row].name).name for row in rows]
        _fetch_images(names, f"{server}/val2017", home)
    return replace(assemble(parsed, request), source="coco-val2017")


def _extract(archive: Path, target: Path) -> None:
    try:
        with (
            zipfile.ZipFile(archive) as files,
            replacing(target) as scratch,
            scratch.open("wb") as out,
        ):
            shutil.copyfileobj(files.open(_MEMBER), out)
    except (zipfile.BadZipFile, KeyError) as error:
        archive.unlink(missing_ok=True)
        raise OSError(
            f"the downloaded {archive.name} was damaged ({error}) and is removed. {_FIX}"
        ) from error


def _fetch_images(names: list[str], server: str, folder: Path) -> None:
    missing = [name for name in names if not (folder / name).exists()]

    def fetch(name: str) -> None:
        download(f"{server}/{name}", folder / name, fix=_FIX, progress=False)

    pool = ThreadPoolExecutor(8)
    try:
        for _ in tracked(pool.map(fetch, missing), len(missing), "downloading", "images"):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
