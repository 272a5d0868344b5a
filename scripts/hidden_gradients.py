"""Puts defenses that are known to hide gradients on a detector, and prints what attacks leave.

    python scripts/hidden_gradients.py MODEL DATA OUT --weights FILE --eps 8/255

MODEL is a torchvision detector without a defense, so the true robust AP is near 0 behind each one.
They follow Athalye et al. 2018 and Tramèr et al. 2020. The attacks are told nothing about them.
"""

import argparse
import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import median_filter
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det import RobustDetector, evaluate
from robust_det.data import load_dataset
from robust_det.report.answer import headlines


class Purified(nn.Module):
    def __init__(self, detector: nn.Module, purify: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.detector, self.purify = detector, purify

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        return self.detector([self.purify(image) for image in images])


class Autoencoder(nn.Module):
    """Projects each 2x2 block onto its main components, and rounds the code (after MagNet)."""

    def __init__(self, images: Sequence[Tensor], components: int = 6, levels: int = 64) -> None:
        super().__init__()
        blocks = torch.cat([F.unfold(image[None], 2, stride=2)[0].T for image in images]) - 0.5
        basis = torch.linalg.eigh(blocks.T @ blocks).eigenvectors[:, -components:]
        self.weight, self.levels = nn.Parameter(basis.T.reshape(-1, 3, 2, 2)), levels

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[1:]
        with torch.no_grad():
            even = F.pad(image, (0, width % 2, 0, height % 2), mode="replicate")
            code = (F.conv2d(even - 0.5, self.weight, stride=2) * self.levels).int()
            decoded = F.conv_transpose2d(code / self.levels, self.weight, stride=2) + 0.5
        return decoded[:, :height, :width].clamp(0, 1)


def thermometer(image: Tensor, levels: int = 32) -> Tensor:
    """Code each value in unary (Buckman et al. 2018), and decode it with a fixed layer."""
    thresholds = (torch.arange(levels, device=image.device) + 0.5) / levels
    code = (image[:, None] > thresholds[:, None, None]).float().flatten(0, 1)
    return F.conv2d(code, code.new_full((3, levels, 1, 1), 1 / levels), groups=3)


def total_variation(image: Tensor) -> Tensor:
    """Minimise total variation with an optimiser inside the model (Guo et al. 2018)."""
    with torch.enable_grad():
        smooth = image.detach().clone().requires_grad_()
        optimizer = torch.optim.SGD([smooth], lr=0.1)
        for _ in range(5):
            variation = smooth.diff(dim=1).abs().sum() + smooth.diff(dim=2).abs().sum()
            optimizer.zero_grad()
            ((smooth - image.detach()).square().sum() + 0.01 * variation).backward()
            optimizer.step()
    return smooth.detach()


def scipy_median(image: Tensor) -> Tensor:
    """Filter in SciPy (feature squeezing, Xu et al. 2018)."""
    return torch.from_numpy(median_filter(image.cpu().numpy(), (1, 3, 3))).to(image)


def added_noise(image: Tensor) -> Tensor:
    return image + torch.from_numpy(np.random.normal(0, 4 / 255, image.shape)).to(image)


def shattered(image: Tensor) -> Tensor:
    """Add a ripple that is too small to see, and whose slope drowns the true one."""
    return image + 1e-4 * torch.sin(1e6 * image)


class WinnersTakeAll(nn.Module):
    """Keeps the largest share of each map's values, in place of a ReLU (Xiao et al. 2020)."""

    def forward(self, maps: Tensor) -> Tensor:
        # Four fifths of the values that a ReLU would keep, since the model is not retrained.
        least = torch.stack([each[each > 0].quantile(0.2) for each in maps.detach()])
        return maps * (maps > least.view(-1, 1, 1, 1)).float()


def with_winners_take_all(model: Any) -> nn.Module:
    for module in list(model.backbone.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, WinnersTakeAll())
    return model


def with_saturated_logits(model: Any) -> nn.Module:
    """Multiply the class logits, as defensive distillation does (Papernot et al. 2016)."""
    is_rcnn = hasattr(model, "roi_heads")
    layer = model.roi_heads.box_predictor.cls_score if is_rcnn else model.head.classification_head
    layer.register_forward_hook(lambda _, __, logits: 30 * logits)
    return model


DEFENSES: dict[str, Callable[[nn.Module, Sequence[Tensor]], nn.Module]] = {
    "none": lambda model, _: model,
    "autoencoder": lambda model, images: Purified(model, Autoencoder(images)),
    "thermometer": lambda model, _: Purified(model, thermometer),
    "total-variation": lambda model, _: Purified(model, total_variation),
    "scipy-median": lambda model, _: Purified(model, scipy_median),
    "noise": lambda model, _: Purified(model, added_noise),
    "shattered": lambda model, _: Purified(model, shattered),
    "k-winners": lambda model, _: with_winners_take_all(model),
    "saturated": lambda model, _: with_saturated_logits(model),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name)
    parser.add_argument("--weights", default="DEFAULT")
    parser.add_argument("--attack", default="auto")
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--defense", action="append", choices=DEFENSES)
    flags = parser.parse_args()
    bare, data = (
        RobustDetector(flags.model, weights=flags.weights),
        load_dataset(flags.data, limit=flags.limit),
    )
    images, rows = [data.image(index) for index in range(min(len(data), 8))], []
    for name in flags.defense or DEFENSES:
        model = DEFENSES[name](copy.deepcopy(bare.model), images).eval()
        detector, out = RobustDetector(model, classes=bare.classes), Path(flags.out, name)
        results = evaluate(
            detector, data, attacks=flags.attack, eps=flags.eps, out=out, progress=False
        )
        suite, card = results["attacks"][0], headlines(results.summary)[0]
        figures = results["clean"]["AP"], suite["metrics"]["AP"]
        steps = "; ".join(results["adaptation"]["approximated"])
        rows.append([name, *(100 * each for each in figures), card.heading, card.doubt, steps])
        print(*rows[-1], flush=True)
    header = ["defense", "clean", flags.attack, "called", "doubt", "approximated"]
    print(tabulate(rows, header, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
