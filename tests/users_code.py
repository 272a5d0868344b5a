"""Attacks, defenses and objectives as a user would write them."""

import numpy as np
import torch
from art.attacks.attack import EvasionAttack
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.estimator import BaseEstimator
from robust_det import Adapter, Instances
from robust_det.attacks import PixelAttack, Traits
from robust_det.metrics.ap import average_precision

import toy


def one_step(detector, images, targets, eps, share=1.0):
    gradients = detector.gradients(images, targets)
    return [image + share * eps * gradient.sign() for image, gradient in zip(images, gradients, strict=True)]


def by_autograd(detector, images, targets, eps):
    images = [image.requires_grad_() for image in images]
    loss = sum(map(detector.total, detector.losses(images, targets)))
    return [x + eps * g.sign() for x, g in zip(images, torch.autograd.grad(loss, images), strict=True)]


def bluer(detector, images, targets, levels=2):
    """Takes `levels` off every logit of the toy detector."""
    return [image + image.new_tensor([0, 0, levels / 255])[:, None, None] for image in images]


class OneStep(PixelAttack):
    share: float = 1.0
    objective: object = None

    def run(self, detector, batch):
        return one_step(detector, batch.images, batch.targets, self.ball.eps, self.share)


class ArtStep(EvasionAttack):
    _estimator_requirements = (BaseEstimator,)

    def __init__(self, estimator, eps=0.3, share=1.0):
        super().__init__(estimator=estimator)
        self.eps, self.share = eps, share

    def generate(self, x, y=None, **kwargs):
        return x + self.share * self.eps * np.sign(self.estimator.loss_gradient(x, y))


class ArtBluer(ArtStep):
    def generate(self, x, y=None, **kwargs):
        return x + self.eps * np.array([0, 0, 1], np.float32)[:, None, None]


class QuietPGD(ProjectedGradientDescent):
    def __init__(self, estimator, **options):
        super().__init__(estimator, **options | {"verbose": False})


class Rounds(PixelAttack):
    """Adds a level of blue in its first round, and later as many as the set has had detections."""

    traits = Traits(gradients=False, rounds=3)

    def review(self, rounds):
        assert all(0 <= average_precision(matches) <= 1 for matches in rounds)
        return sum(len(image.scores) > 0 for matches in rounds for image in matches)

    def run(self, detector, batch):
        (lesson,) = batch.lessons
        assert (lesson is None) == (batch.round == 0)
        return bluer(detector, batch.images, batch.targets, lesson or 1)


class Oracle(Adapter):
    """The toy detector behind an interface that gives detections alone."""

    def __init__(self):
        super().__init__(torch.nn.Identity(), toy.CLASSES)
        self.hidden = toy.Toy()

    def detect(self, images):
        answers = self.hidden.detect([image.detach().cpu() for image in images])
        return [each.to(images[0].device, images[0].dtype) for each in answers]


def contrast(x, gain=1.0):
    return (x - 0.5) * gain + 0.5


class Contrast(torch.nn.Module):
    def __init__(self, gain: float = 1.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def forward(self, x):
        return contrast(x, self.gain)


def lower(candidates, target, label: int = 0):
    return -candidates.logits[:, label].sum()


class Lower:
    def __init__(self, label: int = 0):
        self.label = label

    def __call__(self, candidates, target):
        return lower(candidates, target, self.label)


class Uncapped(toy.Toy):
    def detect(self, images):
        (found,) = self.candidates(images)
        rows, labels = torch.nonzero(found.logits > 0, as_tuple=True)
        return [Instances(found.boxes[rows], labels, found.logits[rows, labels].sigmoid())]
