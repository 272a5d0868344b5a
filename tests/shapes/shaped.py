"""The toy detector with masks and keypoints, and labels that have both."""

import json

import numpy as np
import torch
from pycocotools import mask as coco_mask
from robust_det import Candidates

import toy

OFFSETS = torch.tensor([[2.0, 2], [14, 2], [8, 14]])  # of the keypoints, in a square
SIGMAS = [0.05, 0.08, 0.1]


def shapes_of(boxes, height, width):
    """Return a soft diamond in each box, and three of its points."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    across = (torch.arange(width).to(boxes) + 0.5 - centres[:, :1]).square().add(0.01).sqrt()
    down = (torch.arange(height).to(boxes) + 0.5 - centres[:, 1:]).square().add(0.01).sqrt()
    return (2 * (8.5 - across[:, None] - down[:, :, None])).sigmoid(), boxes[:, None, :2] + OFFSETS.to(boxes)


class Shaped(toy.Toy):
    def candidates(self, images):
        results = []
        for plain, image in zip(super().candidates(images), images, strict=True):
            masks, keypoints = shapes_of(plain.boxes, *image.shape[1:])
            results.append(Candidates(plain.boxes, plain.logits, masks=masks, keypoints=keypoints))
        return results


def function(image, network=toy.Network()):  # noqa: B008
    """The same model, in torchvision's convention."""
    (boxes,), (logits,) = network(image[None])
    scores, labels = logits.sigmoid().max(1)
    kept = scores > 0.05
    masks, keypoints = shapes_of(boxes[kept], *image.shape[1:])
    found = {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}
    return found | {"masks": masks[:, None], "keypoints": keypoints}


def target_of(plain, height=48, width=64):
    masks, keypoints = shapes_of(torch.tensor(plain["boxes"]), height, width)
    return plain | {"masks": (masks > 0.5).numpy(), "keypoints": keypoints.numpy(), "sigmas": SIGMAS}


def write_coco(folder, count, sigmas=SIGMAS):
    """Polygons and both kinds of RLE, with a crowd and an object without keypoints."""
    path = toy.write_coco(folder, count)
    document = json.loads(path.read_text())
    heights = {image["id"]: image["height"] for image in document["images"]}
    random = np.random.default_rng(0)
    for number, annotation in enumerate(document["annotations"]):
        x, y, *_ = annotation["bbox"]
        height = heights[annotation["image_id"]]
        diamond = [[x + 8, y - 0.5, x + 16.5, y + 8, x + 8 + number % 4, y + 16.5, x - 0.5, y + 8]]
        rle = coco_mask.merge(coco_mask.frPyObjects(diamond, height, 64))
        annotation["segmentation"] = diamond if number % 2 else {"size": [height, 64], "counts": rle["counts"].decode()}
        points = OFFSETS.numpy() + np.array([x, y]) + random.normal(0, 0.7, (3, 2))
        visibility = [0, 0, 0] if number in (1, 2) else [2, number % 3, 1]
        annotation["keypoints"] = np.column_stack([points, visibility]).ravel().tolist()
        annotation["num_keypoints"] = int(np.count_nonzero(visibility))
        if number == 2:
            runs = [int(x) * height, 16 * height, (48 - int(x)) * height]
            annotation |= {"iscrowd": 1, "segmentation": {"size": [height, 64], "counts": runs}}
    for category in document["categories"]:
        category["sigmas"] = sigmas
    path.write_text(json.dumps(document))
    return path
