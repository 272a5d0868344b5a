"""The loss that one update of a model lowers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from robust_det.core.candidates import Candidates
from robust_det.core.randomness import derive_seed
from robust_det.core.settings import Recipe
from robust_det.detectors.detector import PRECISIONS, Detector
from robust_det.detectors.fit import TrainingLoss, batch_norms, kept_modes
from robust_det.detectors.torchvision.base import TorchvisionAdapter
from robust_det.detectors.wrappers.user_code import intercepted, patched, set_eval
from robust_det.training.ap_loss import APLoss
from robust_det.training.batches import TrainingBatch
from robust_det.training.distillation import Distillation

_ROUNDING = 1e-4  # two ways to resize and normalise an image differ by less


class BatchLoss(nn.Module):
    """All terms of a batch's loss. They are in one module to suit DistributedDataParallel."""

    def __init__(self, live: Detector, recipe: Recipe) -> None:
        super().__init__()
        self.live = live
        every_term = replace(live, attack_losses=None)
        if recipe.distillation:
            # A random defense must treat the clean and the attacked image alike.
            every_term = every_term.with_setup(same_draws=True)
        self.training_loss = TrainingLoss(every_term, PRECISIONS[recipe.precision])
        self.distillation = None
        if recipe.distillation:
            self.distillation = Distillation(self.training_loss, recipe.distillation)

    def forward(
        self,
        images: list[Tensor],
        batch: TrainingBatch,
        draw: tuple[int, ...],
        ap_loss: APLoss | None,
    ) -> Tensor:
        """Return the loss. `draw` seeds everything random."""
        if ap_loss is None:
            return self._own_loss(images, batch, draw)
        last_pass = _LastBackbonePass()
        with self._around_backbone(last_pass.record):
            loss = self._own_loss(images, batch, draw)
        with self._around_backbone(last_pass.reuse):
            candidates = self._candidates(images, draw)
        return loss + ap_loss(candidates, batch.targets)

    def _around_backbone(self, around: Callable[..., object]) -> AbstractContextManager[None]:
        """Send the backbone's calls to `around`, if the model is torchvision's and runs no user code."""
        adapter = self.live.adapter
        if isinstance(adapter, TorchvisionAdapter) and not self.live.gradient_path().has_user_code:
            return intercepted(adapter.model.backbone, "_call_impl", around)
        return nullcontext()

    def _own_loss(
        self, images: list[Tensor], batch: TrainingBatch, draw: tuple[int, ...]
    ) -> Tensor:
        if self.distillation is None:
            return self.training_loss(images, batch.targets, *draw)
        return self.distillation(images, batch.images, batch.targets, *draw)

    def _candidates(self, images: list[Tensor], draw: tuple[int, ...]) -> list[Candidates]:
        """Run the model in eval mode, but with batch statistics where the images form one batch.

        Under its running statistics, batch norm would pass on gradients that only shift or scale
        a channel, which the next training pass normalises away.
        """
        live = replace(self.live, seed=derive_seed(self.live.seed, *draw))
        model = live.adapter.model
        live_norms = [norm for norm in batch_norms(model) if norm.training]
        with kept_modes(model), ExitStack() as patches:
            set_eval(model)
            batch_keys = {live.batch_key(*image.shape[1:]) for image in images}
            if len(batch_keys) == 1 and not live.is_random:
                for norm in live_norms:
                    patches.enter_context(patched(norm, training=True, track_running_stats=False))
            return live.candidates(images)


class _LastBackbonePass:
    """Saves the AP loss a pass through the backbone, where the training loss has made the same one."""

    def record(self, backbone: Callable[[Tensor], object], pixels: Tensor) -> object:
        self._pixels = pixels
        self._features = backbone(pixels)
        return self._features

    def reuse(self, backbone: Callable[[Tensor], object], pixels: Tensor) -> object:
        if pixels.shape == self._pixels.shape and pixels.allclose(self._pixels, atol=_ROUNDING):
            # The training loss may have run in half precision, but the AP loss never does.
            return tree_map_only(Tensor, lambda level: level.to(pixels.dtype), self._features)
        return backbone(pixels)
