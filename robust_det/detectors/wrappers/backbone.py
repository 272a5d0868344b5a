"""An image classifier's backbone, which can be a source model although it detects nothing."""

import os
from collections.abc import Hashable

import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.core import defaults
from robust_det.core.files import cache_folder, download, sha256
from robust_det.core.instances import Instances
from robust_det.core.settings import ModelOptions
from robust_det.detectors.family import Family, Weights

_REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_LONGER_SIDE = 320
_STAGES = 4


class BackboneAdapter(Family):
    """A convolutional classifier from torchvision or timm, of which only the feature maps are used."""

    withheld = frozenset(["detect"])

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        return name.startswith("timm/")

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --source-weights")
        if name == defaults.SOURCE:
            return _default_backbone(), None
        try:
            import timm
        except ImportError:
            raise ValueError(f"{name} needs timm; install the hf extra") from None
        return timm.create_model(f"hf-hub:{name}", pretrained=True), None

    @classmethod
    def adapts(cls, model: object) -> bool:
        module = type(model).__module__
        return module.startswith(("timm.", "torchvision.models.")) and ".detection" not in module

    def __init__(self, model: nn.Module, options: ModelOptions) -> None:
        if not any(isinstance(module, nn.Conv2d) for module in model.modules()) or any(
            "pos_embed" in name for name in model.state_dict()
        ):
            raise ValueError("this classifier takes only one image size; give a convolutional one")
        super().__init__(model, classes=1)
        self.normalisation = _IMAGENET | getattr(model, "pretrained_cfg", {})
        self.min_size = options.min_size
        self.max_size = options.max_size or (None if options.min_size else _LONGER_SIDE)

    def batch_key(self, height: int, width: int) -> Hashable:
        return object()

    def detect(self, images: list[Tensor]) -> list[Instances]:
        """Find nothing, so that a source needs no special case where labels are missing."""
        return [
            Instances(image.new_zeros(0, 4), image.new_zeros(0).long(), image.new_zeros(0))
            for image in images
        ]

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return [self._stages(self._normalised(self.resize(image))[None]) for image in images]

    def resize(self, image: Tensor) -> Tensor:
        sides = image.shape[1:]
        scale = self.min_size / min(sides) if self.min_size else 1
        if self.max_size:
            scale = min(scale, self.max_size / max(sides))
        size = [max(round(side * scale), 1) for side in sides]
        return F.interpolate(image[None], size, mode="bilinear", antialias=scale < 0.5)[0]

    def _normalised(self, image: Tensor) -> Tensor:
        mean, std = (image.new_tensor(self.normalisation[key])[:, None, None] for key in _IMAGENET)
        return (image - mean) / std

    def _stages(self, pixels: Tensor) -> list[Tensor]:
        """Return the last feature map of each of the lowest resolutions."""
        last_of_each_size: dict[tuple[int, ...], Tensor] = {}

        def keep(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:] != (1, 1):
                last_of_each_size[output.shape[2:]] = output[0]

        hooks = [module.register_forward_hook(keep) for module in self.model.modules()]
        try:
            self.model(pixels)
        finally:
            for hook in hooks:
                hook.remove()
        return list(last_of_each_size.values())[-_STAGES:]


def _default_backbone() -> nn.Module:
    """Load the default source model. Its weights fit torchvision's ResNet-18, so it needs no timm."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    path = cache_folder() / "resnet18.a1_in1k.safetensors"
    fix = (
        f"This is the attacker's default source model. Save that file as {path}, give another "
        "--source-model, or give --source-model none for a far weaker attack by queries alone."
    )
    url = f"{hub}/{defaults.SOURCE}/resolve/{_REVISION}/model.safetensors"
    download(url, path, fix=fix, hash_prefix=_SHA256)
    if sha256(path) != _SHA256:
        raise OSError(f"{path} does not have the published hash; delete it, to download it again")
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(path))
    return model
