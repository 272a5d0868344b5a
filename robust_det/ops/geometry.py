"""Affine maps of images, and of their boxes."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import clamp_bounding_boxes, convert_bounding_box_format

from robust_det.ops.arguments import Parameter, as_batch, as_tensor, pair_per_image, per_image


def rotate(
    img: Tensor,
    angle: Parameter,
    interpolation: InterpolationMode = InterpolationMode.BILINEAR,
    expand: bool = False,
    center: Parameter | None = None,
    fill: Parameter | None = None,
) -> Tensor:
    """Rotate an image or `BoundingBoxes` counter-clockwise by `angle` degrees."""
    if not torch.jit.is_scripting() and _are_boxes(img):
        if expand:
            raise ValueError("expand is for images only")
        return _move_tv_boxes(img, -as_tensor(angle, _as_floats(img)), 0.0, 1.0, 0.0, center)
    batch = as_batch(img)
    size = [batch.shape[2], batch.shape[3]]
    matrix, shift = _forward_map(batch, size, -as_tensor(angle, batch), 0.0, 1.0, 0.0, center)
    if expand:
        size = _expanded(matrix.detach(), size)
        shift = torch.zeros_like(shift)
    warped = _warp(batch, matrix, shift, size, interpolation, fill)
    return warped[0] if img.dim() == 3 else warped


def affine(
    img: Tensor,
    angle: Parameter,
    translate: Parameter,
    scale: Parameter,
    shear: Parameter,
    interpolation: InterpolationMode = InterpolationMode.BILINEAR,
    fill: Parameter | None = None,
    center: Parameter | None = None,
) -> Tensor:
    """Shear, rotate clockwise and scale an image or `BoundingBoxes` about `center`, then translate."""
    if not torch.jit.is_scripting() and _are_boxes(img):
        return _move_tv_boxes(img, angle, translate, scale, shear, center)
    batch = as_batch(img)
    size = [batch.shape[2], batch.shape[3]]
    matrix, shift = _forward_map(batch, size, angle, translate, scale, shear, center)
    return _warp(batch, matrix, shift, size, interpolation, fill).view_as(img)


def move_each(images: list[Tensor], degrees: Tensor, shifts: Tensor, zooms: Tensor) -> list[Tensor]:
    """Do as `affine` without shear, on (C, H, W) images of different sizes, in few operations."""
    cos = degrees.deg2rad().cos()
    sin = degrees.deg2rad().sin()
    inverses = torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2) / zooms[:, None, None]
    offsets = -inverses @ shifts[:, :, None]
    # `affine_grid` measures each axis in half-lengths of the image.
    half_sizes = shifts.new_tensor([[image.shape[2], image.shape[1]] for image in images]) / 2
    matrices = torch.cat([inverses * half_sizes[:, None], offsets], 2) / half_sizes[:, :, None]
    moved = []
    for image, matrix in zip(images, matrices.split(1), strict=True):
        grid = F.affine_grid(matrix, [1, *image.shape], align_corners=False)
        moved.append(F.grid_sample(image[None], grid, align_corners=False).squeeze(0))
    return moved


def turn_away(image: Tensor, degrees: Tensor, distance: float) -> Tensor:
    """Turn a flat (C, H, W) image about its vertical axis, as seen from `distance` half-widths away."""
    identity = torch.eye(2, 3, dtype=image.dtype, device=image.device)[None]
    across, down = F.affine_grid(identity, [1, *image.shape], align_corners=False).unbind(3)
    sin = degrees.deg2rad().sin()
    cos = degrees.deg2rad().cos()
    depth = (distance * cos - across * sin).clamp(min=1e-3)  # past the horizon lies nothing
    grid = torch.stack([across, down * cos], 3) * (distance / depth)[..., None]
    return F.grid_sample(image[None], grid, align_corners=False)[0]


def rotate_boxes(
    boxes: Tensor,
    size: list[int],
    angle: Parameter,
    center: Parameter | None = None,
    ellipse: bool = False,
) -> Tensor:
    """Move xyxy boxes as `rotate` moves an image of `size` (height, width). See `affine_boxes`."""
    return affine_boxes(boxes, size, -as_tensor(angle, boxes), 0.0, 1.0, 0.0, center, ellipse)


def affine_boxes(
    boxes: Tensor,
    size: list[int],
    angle: Parameter,
    translate: Parameter,
    scale: Parameter,
    shear: Parameter,
    center: Parameter | None = None,
    ellipse: bool = False,
) -> Tensor:
    """Move (B, 4) or (N, B, 4) xyxy boxes as `affine` moves their image. They are not clipped to the frame.

    A new box encloses the old one's corners, as in torchvision, or with `ellipse` its inscribed ellipse,
    which is nearer to how a real object's box grows under rotation.
    """
    if not boxes.is_floating_point():
        raise ValueError("integer boxes have no gradient; convert them with boxes.float()")
    batch = boxes[None] if boxes.dim() == 2 else boxes
    matrix, shift = _forward_map(batch, size, angle, translate, scale, shear, center)
    middle = as_tensor([size[1] / 2, size[0] / 2], batch)
    centres = ((batch[..., :2] + batch[..., 2:]) / 2 - middle) @ matrix.mT + shift[:, None] + middle
    axes = matrix[:, None] * ((batch[..., 2:] - batch[..., :2]) / 2)[:, :, None]
    reach = torch.linalg.vector_norm(axes, 2 if ellipse else 1, dim=[3])
    return torch.cat([centres - reach, centres + reach], 2).view_as(boxes)


def _forward_map(
    batch: Tensor,
    size: list[int],
    angle: Parameter,
    translate: Parameter,
    scale: Parameter,
    shear: Parameter,
    center: Parameter | None,
) -> tuple[Tensor, Tensor]:
    """Return the (N, 2, 2) matrix and (N, 2) shift that move a point, measured from the image's middle."""
    turn = per_image(angle, batch, "angle").flatten().deg2rad()
    zoom = per_image(scale, batch, "scale", 1e-6)[:, 0]
    slant_x, slant_y = pair_per_image(shear, batch, "shear", False).deg2rad().tan().unbind(1)
    rotation = torch.stack([turn.cos(), -turn.sin(), turn.sin(), turn.cos()], 1).view(-1, 2, 2)
    slant = torch.stack([torch.ones_like(turn), -slant_x, -slant_y, 1 + slant_x * slant_y], 1)
    matrix = zoom * rotation @ slant.view(-1, 2, 2)
    shift = pair_per_image(translate, batch, "translate", True)
    if center is not None:
        middle = as_tensor([size[1] / 2, size[0] / 2], batch)
        pivot = pair_per_image(center, batch, "center", True) - middle
        shift = shift + pivot - (matrix @ pivot[:, :, None])[:, :, 0]
    return matrix, shift


def _warp(
    batch: Tensor,
    matrix: Tensor,
    shift: Tensor,
    size: list[int],
    interpolation: InterpolationMode,
    fill: Parameter | None,
) -> Tensor:
    y = torch.arange(size[0], dtype=batch.dtype, device=batch.device) - (size[0] - 1) / 2
    x = torch.arange(size[1], dtype=batch.dtype, device=batch.device) - (size[1] - 1) / 2
    points = torch.stack(torch.meshgrid([x, y], indexing="xy"), 2).view(1, -1, 2)
    sources = (points - shift[:, None]) @ torch.linalg.inv(matrix).mT
    half_size = as_tensor([batch.shape[3] / 2, batch.shape[2] / 2], batch)
    grid = (sources / half_size).view(-1, size[0], size[1], 2)
    warped = F.grid_sample(batch, grid, mode=interpolation.value, align_corners=False)
    if fill is None:
        return warped
    ones = torch.ones_like(batch[:, :1])
    inside = F.grid_sample(ones, grid, mode=interpolation.value, align_corners=False)
    return warped * inside + (1 - inside) * as_tensor(fill, batch).reshape(-1, 1, 1)


def _expanded(matrix: Tensor, size: list[int]) -> list[int]:
    """Return the size that holds every rotated image, with the middle on the same point of the pixel grid."""
    matrix = matrix.cpu().double()  # Apple's GPUs have no float64
    reach = (matrix.abs() @ as_tensor([size[1] / 2, size[0] / 2], matrix)).amax(0)
    width = 2 * math.ceil(float(reach[0]) + size[1] / 2 - 1e-4) - size[1]
    height = 2 * math.ceil(float(reach[1]) + size[0] / 2 - 1e-4) - size[0]
    return [height, width]


@torch.jit.unused
def _are_boxes(value: Tensor) -> bool:
    return isinstance(value, tv_tensors.BoundingBoxes)


@torch.jit.unused
def _as_floats(boxes: Tensor) -> Tensor:
    return boxes.as_subclass(Tensor).to(torch.promote_types(boxes.dtype, torch.float32))


@torch.jit.unused
def _move_tv_boxes(
    boxes: Tensor,
    angle: Parameter,
    translate: Parameter,
    scale: Parameter,
    shear: Parameter,
    center: Parameter | None,
) -> Tensor:
    assert isinstance(boxes, tv_tensors.BoundingBoxes)  # TorchScript cannot read it as a type
    corners = tv_tensors.BoundingBoxFormat.XYXY
    plain = convert_bounding_box_format(_as_floats(boxes), boxes.format, corners)
    moved = affine_boxes(plain, list(boxes.canvas_size), angle, translate, scale, shear, center)
    moved = convert_bounding_box_format(moved, corners, boxes.format)
    return clamp_bounding_boxes(tv_tensors.wrap(moved, like=boxes))
