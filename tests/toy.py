"""A detector of faint red and green squares, small enough to reason about, and images for it.

A window's logit is the mean of (its colour - blue) in 8-bit levels, less 9.5, and a square is 12 levels
strong. So a perturbation of k levels moves a logit by 2k at most. A slope in blue moves the box.
"""

import json
import os
import time

import numpy as np
import torch
from PIL import Image
from robust_det import Adapter, Candidates
from torch import nn

SIDE, STRIDE, STRENGTH = 16, 4, 12
CLASSES = ["red", "green"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.utils.skip_init(nn.Conv2d, 3, 4, SIDE, STRIDE, device="cpu")
        weight, slope = torch.zeros(4, 3, SIDE, SIDE), torch.linspace(-3, 3, SIDE)
        weight[0, 0] = weight[1, 1] = 1
        weight[:2, 2] = -1
        weight[2, 2], weight[3, 2] = slope, slope[:, None]
        self.head.load_state_dict({"weight": weight * 255 / SIDE**2, "bias": torch.tensor([-9.5, -9.5, 0, 0])})

    def forward(self, images):
        out = self.head(images - 0.5).to(images.dtype)
        y, x = (torch.arange(size, device=out.device) * STRIDE for size in out.shape[2:])
        corner = torch.stack([out[:, 2] + x, out[:, 3] + y[:, None]], 3).flatten(1, 2)
        return torch.cat([corner, corner + SIDE], 2), out[:, :2].flatten(2).mT


class Toy(Adapter):
    def __init__(self, before=lambda images: images, classes=CLASSES):
        """`before` acts on the batch first, to break the model on purpose."""
        super().__init__(Network(), classes)
        self.before = before

    def candidates(self, images):
        boxes, logits = self.model(self.before(torch.stack(images)))
        return [Candidates(*pair) for pair in zip(boxes, logits, strict=True)]


def adapter():
    return Toy()


def swapped():
    return Toy(classes=CLASSES[::-1])


def slow():
    """Leaves time to kill a run in the middle."""
    return Toy(lambda images: time.sleep(float(os.environ.get("TOY_DELAY", 0))) or images)


def scene(seed, height=48, width=64, count=2):
    """An (H, W, 3) uint8 image and its target."""
    random = np.random.default_rng(seed)
    pixels = random.integers(126, 131, (height, width, 3))
    lefts = random.permutation(width // 32)[:count] * 32 + random.integers(3, size=count) * STRIDE
    tops, labels = random.integers((height - SIDE) // STRIDE + 1, size=count) * STRIDE, random.integers(2, size=count)
    for left, top, label in zip(lefts, tops, labels, strict=True):
        pixels[top : top + SIDE, left : left + SIDE, label] += STRENGTH
    boxes = np.stack([lefts, tops, lefts + SIDE, tops + SIDE], 1).astype(np.float32)
    return pixels.astype(np.uint8), {"boxes": boxes, "labels": labels}


def batch(count=3, **shape):
    """NCHW float32 in [0, 1], and the targets."""
    images, targets = zip(*(scene(seed, **shape) for seed in range(count)), strict=True)
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255, list(targets)


def write_coco(folder, count):
    """Two image sizes, and category ids that are not the model's labels."""
    images, annotations = [], []
    for index in range(count):
        pixels, target = scene(index, height=48 + 8 * (index % 2))
        Image.fromarray(pixels).save(folder / f"{index}.png")
        images.append({"id": 100 + index, "file_name": f"{index}.png", "width": 64, "height": len(pixels)})
        for box, label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True):
            ids = {"id": len(annotations) + 1, "image_id": 100 + index, "category_id": 7 - label}
            annotations.append(ids | {"bbox": [*box[:2], SIDE, SIDE], "area": SIDE**2, "iscrowd": 0})
    categories = [{"id": 7, "name": "red"}, {"id": 6, "name": "green"}]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))
    return folder / "labels.json"
