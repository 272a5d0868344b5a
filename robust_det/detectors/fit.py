"""Trains the caller's model in place, for `RobustDetector.fit`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.core.randomness import derive_seed, seeded
from robust_det.detectors.detector import Detector


def default_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("the model has no weights to train; call model.requires_grad_(True) first")
    return torch.optim.AdamW(weights, lr=1e-4)


def train_epoch(
    detector: Detector,
    optimizer: torch.optim.Optimizer,
    images: list[Tensor],
    targets: list[Instances],
    batch_size: int,
    drop_last: bool,
    epoch: int,
) -> float:
    """One shuffled pass, returning the mean loss. A batch's gradient is summed up image by image."""
    if any(weight.element_size() < 4 for weight in detector.adapter.model.parameters()):
        raise ValueError("fit needs weights in float32; call model.float() first")
    generator = torch.Generator().manual_seed(derive_seed(detector.seed, epoch))
    order = torch.randperm(len(images), generator=generator, device="cpu")
    losses = []
    with _trainable(detector.adapter.model, optimizer, detector.device):
        for batch in order.split(batch_size):
            if drop_last and len(batch) < batch_size:
                break
            optimizer.zero_grad()
            for index in batch.tolist():
                with seeded(derive_seed(detector.seed, epoch, index), detector.device):
                    image = detector.defend(images[index].to(detector.device), epoch)
                    (terms,) = detector.adapter.losses([image], [targets[index]])
                loss = detector.total(terms)
                if not loss.isfinite():
                    raise ValueError(
                        f"image {index}: the training loss is {loss.item()}; lower the learning rate"
                    )
                (loss / len(batch)).backward()
                losses.append(loss.item())
            optimizer.step()
    return sum(losses) / max(len(losses), 1)


@contextmanager
def _trainable(
    model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device
) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    home = next(model.parameters()).device
    model.to(device).train()
    for module in modes:
        # One image gives no batch statistics worth having.
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        optimizer.zero_grad()
        model.zero_grad()
        model.to(home)
        for module, mode in modes.items():
            module.training = mode
