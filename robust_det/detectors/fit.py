"""The training step, for `RobustDetector.fit` and for `train`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.core.randomness import derive_seed, seeded
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family, grouped_losses
from robust_det.detectors.wrappers.modules import ModuleAdapter
from robust_det.detectors.wrappers.user_code import differentiable


class TrainingLoss(nn.Module):
    """The mean loss of a batch, through the live model. It is a module to suit DistributedDataParallel."""

    def __init__(self, detector: Detector, half: torch.dtype | None = None) -> None:
        super().__init__()
        self.model = detector.adapter.model
        self.detector = detector
        self.half_dtype = half
        self._adapter = detector.adapter.running(self.model)

    def forward(self, images: list[Tensor], targets: list[Instances], *draw: int) -> Tensor:
        """Return the loss. `draw` seeds everything random; a defense uses only its first number."""
        detector = self.detector
        half = self.half_dtype
        adapter = self._adapter
        device = detector.device
        with seeded(derive_seed(detector.seed, *draw), device):
            pairs = zip(images, targets, strict=True)
            samples = [sample for pair in pairs for sample in detector.samples(*pair, draw[0])]
            inputs = [image for image, _ in samples]
            objects = [target for _, target in samples]
            autocast = torch.autocast(device.type, half, enabled=half is not None)
            with autocast, differentiable(self.model, crosses_user_code=False):
                if isinstance(adapter, ModuleAdapter) or (
                    isinstance(adapter, Family) and images[1:]
                ):
                    losses = adapter.batch_losses(inputs, objects)
                else:
                    losses = grouped_losses(adapter, inputs, objects)
        return torch.stack(list(map(detector.total, losses))).mean()


def default_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("the model has no weights to train; call model.requires_grad_(True) first")
    return torch.optim.AdamW(weights, lr=1e-4)


def shuffled(count: int, seed: int, epoch: int) -> Tensor:
    """Return the order of the images in one epoch."""
    generator = torch.Generator().manual_seed(derive_seed(seed, epoch))
    return torch.randperm(count, generator=generator, device="cpu")


def train_epoch(
    detector: Detector,
    optimizer: torch.optim.Optimizer,
    images: list[Tensor],
    targets: list[Instances],
    batch_size: int,
    drop_last: bool,
    epoch: int,
) -> float:
    """Train for one shuffled epoch and return the mean loss. Gradients accumulate image by image."""
    model = detector.adapter.model
    device = detector.device
    if any(weight.element_size() < 4 for weight in model.parameters()):
        raise ValueError("fit needs weights in float32; call model.float() first")
    loss_of = TrainingLoss(detector)
    losses = []
    # Batch norm is frozen, since the statistics of a single image are too noisy.
    with trainable(model, device, freeze_batch_norm=True):
        for batch in shuffled(len(images), detector.seed, epoch).split(batch_size):
            if drop_last and len(batch) < batch_size:
                break
            optimizer.zero_grad()
            for index in batch.tolist():
                loss = loss_of([images[index].to(device)], [targets[index]], epoch, index)
                if not loss.isfinite():
                    raise ValueError(
                        f"image {index}: the training loss is {loss.item()}; lower the learning rate"
                    )
                (loss / len(batch)).backward()
                losses.append(loss.item())
            optimizer.step()
        optimizer.zero_grad()
    return sum(losses) / max(len(losses), 1)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [
        module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    ]


@contextmanager
def kept_modes(model: nn.Module) -> Iterator[nn.Module]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield model
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def trainable(model: nn.Module, device: torch.device, freeze_batch_norm: bool) -> Iterator[None]:
    home = next(model.parameters()).device
    with kept_modes(model), torch.inference_mode(False), torch.enable_grad():
        model.to(device).train()
        for module in batch_norms(model) if freeze_batch_norm else ():
            module.eval()
        try:
            yield
        finally:
            model.zero_grad()
            model.to(home)
