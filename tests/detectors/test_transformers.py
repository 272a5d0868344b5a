"""Every detector that the installed transformers lists, against its processor. test_families.py has the rest."""

import pytest
import torch
import transformers
from families import REFUSED_TYPES
from robust_det.core.instances import Instances
from robust_det.detectors.huggingface.processor import listed_processor
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.models.auto import modeling_auto

import zoo

TYPES = [kind for kind in modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES if kind not in REFUSED_TYPES]
WITH_TEXT = modeling_auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES
UNKNOWN_WITH_TEXT = WITH_TEXT.keys() - {"owlvit", "owlv2", "grounding-dino"}


@pytest.fixture
def two_workers(monkeypatch):
    """This process as one of two workers, in which waiting for the other is an error."""
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: pytest.fail("it waits for the other worker"))
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("model_type", TYPES)
def test_pixels_features_and_a_workers_loss(model_type, two_workers):
    model, processor = zoo.transformers_model(model_type)
    levels = torch.randint(256, (3, 200, 250), dtype=torch.uint8)
    theirs = processor(images=levels, return_tensors="pt")["pixel_values"]
    adapter = zoo.adapter_of((model, processor))
    seen = []
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    stem.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    image = (levels / 255).requires_grad_()
    (maps,) = adapter.features([image])
    torch.testing.assert_close(seen[0], theirs, atol=0.02, rtol=0)
    assert {stage.ndim for stage in maps} == {3}
    assert all(stage.requires_grad for stage in maps)

    target = Instances(torch.tensor([[10.0, 8, 52, 60]]), torch.tensor([1]))
    assert sum(adapter.losses([image], [target])[0].values()).isfinite()
    assert adapter.batch_losses([image], [target])[0]["loss"].isfinite()
    assert torch.distributed.is_initialized()


@pytest.mark.parametrize("model_type", [*REFUSED_TYPES, *sorted(UNKNOWN_WITH_TEXT)])
def test_any_other_detector_is_refused(model_type):
    has_text = model_type in UNKNOWN_WITH_TEXT
    names = modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES | WITH_TEXT
    # Without its layers, since some of these cannot be built from their default config.
    model = object.__new__(getattr(transformers, names[model_type]))
    transformers.PreTrainedModel.__init__(model, transformers.AutoConfig.for_model(model_type))
    with pytest.raises(ValueError, match=r"robust_det\.Adapter"):
        zoo.adapter_of((model, listed_processor("grounding-dino" if has_text else model_type)))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("lw_detr", "DeformableDetr"), ("deimv2", "RTDetr"), ("d_fine", "RTDetr"), ("table-transformer", "Detr")],
)
def test_a_bare_model_gets_its_usual_processor(model_type, name):
    if model_type not in TYPES:
        pytest.skip("this transformers is older than the model")
    model, _ = zoo.transformers_model(model_type)
    assert type(zoo.adapter_of(model).processor).__name__.startswith(f"{name}ImageProcessor")


def test_a_resize_without_a_gradient_is_refused():
    model, processor = zoo.transformers_model("detr")
    processor.resample = 0
    with pytest.raises(ValueError, match="resample=0"):
        zoo.adapter_of((model, processor))
