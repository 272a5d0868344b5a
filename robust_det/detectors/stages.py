"""The maps of a backbone's stages, which are what `transfer` distorts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_STAGES = 4  # as in a ResNet


def by_image(stages: Iterable[Tensor]) -> list[list[Tensor]]:
    """From each stage's (B, C, H, W) to each image's maps."""
    return [list(maps) for maps in zip(*stages, strict=True)]


def token_maps(states: Sequence[Tensor], pixels: Tensor, patch: int) -> list[Tensor]:
    """A ViT has no stages, so its patch tokens after each quarter of its depth stand in."""
    rows, columns = (side // patch for side in pixels.shape[2:])
    depths = sorted({-(-(len(states) - 1) * n // _STAGES) for n in range(1, _STAGES + 1)})
    patches = (states[depth][:, 1 : 1 + rows * columns] for depth in depths)
    return [each.mT.unflatten(2, (rows, columns)) for each in patches]


def transformers_stages(
    model: "PreTrainedModel", inputs: Mapping[str, Tensor]
) -> list[list[Tensor]]:
    pixels, base = inputs["pixel_values"], model.base_model
    if hasattr(base, "backbone"):
        encoder = getattr(base.backbone, "conv_encoder", base.backbone)
        return by_image(maps for maps, _ in encoder(pixels, inputs["pixel_mask"]))
    tower = getattr(base, "vision_model", base)
    states = tower(pixel_values=pixels, output_hidden_states=True).hidden_states
    return by_image(token_maps(states, pixels, tower.config.patch_size))
