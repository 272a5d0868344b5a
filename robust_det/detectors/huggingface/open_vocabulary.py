"""Open-vocabulary detectors, which take their classes as text: OWL-ViT, OWLv2 and Grounding DINO."""

import copy
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import gaussian_blur

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.options import warn_ignored
from robust_det.core.padded import at_least_float32
from robust_det.core.settings import ModelOptions
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.family import Names, Weights
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.huggingface.adapter import HuggingFaceAdapter, KeepAttached, load
from robust_det.detectors.huggingface.processor import Resampling, statistics_of
from robust_det.detectors.transform import normalize, scale_boxes
from robust_det.detectors.wrappers.user_code import patched, runs_user_code
from robust_det.ops.resizing import resize

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BEST = 100  # boxes per image, as COCO counts them


class OpenVocabulary(HuggingFaceAdapter):
    """An open-vocabulary detector. As in its processor, each box gets its best class and there is no NMS."""

    priority = 0
    takes = ("prompt",)
    model_type: str
    usual_prompt: str
    losses = Adapter.losses  # the library has none for OWL

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        if (config := Path(name, "config.json")).is_file():
            return f'"model_type": "{cls.model_type}"' in config.read_text("utf-8", "replace")
        return HuggingFaceAdapter.loads(name, weights) and cls.model_type in name.lower()

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --weights")
        return load(name, "AutoModelForZeroShotObjectDetection", "AutoProcessor"), None

    @classmethod
    def adapts(cls, model: object) -> bool:
        return getattr(getattr(model, "config", None), "model_type", None) == cls.model_type

    def __init__(self, model: "PreTrainedModel", options: ModelOptions) -> None:
        both = options.processor or _processor_of(model)
        if not hasattr(both, "tokenizer"):
            raise ValueError("this model needs a tokenizer too; pass it with its AutoProcessor")
        super().__init__(model, replace(options, processor=both.image_processor))  # type: ignore[union-attr]
        self.prompt = options.prompt or self.usual_prompt
        if self.prompt.count("{}") != 1:
            raise ValueError(
                f"the prompt {self.prompt!r} must hold {{}} once, where each class's name goes, "
                f"as in 'a photo of a {{}}'"
            )
        self._cached_tokenizer = both.tokenizer
        self.classes = None
        self._count = 0
        self.notes = ()
        if options.classes and not isinstance(options.classes, str):
            self._set_classes(options.classes)

    def _count_detections(self) -> int:
        return _BEST

    def asked_for(self, names: Names) -> Adapter:
        if self.classes is not None:
            return self
        adapter = copy.copy(self)
        adapter._set_classes(names)
        return adapter

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        if self.classes is None:
            raise ValueError("an open-vocabulary model needs classes=[...], to know what to find")
        named = [label for label, name in enumerate(self.classes) if name]
        candidates = []
        for image, asked, boxes in zip(images, *self._outputs(self._inputs(images)), strict=True):
            logits = asked.new_full((len(asked), self._count), NEVER)
            logits[:, named] = asked
            corners = box_convert(boxes, "cxcywh", "xyxy")
            corners = scale_boxes(corners, (1, 1), self._extent(*image.shape[1:]))
            candidates.append(Candidates(corners, logits, partial(_best, corners, logits)))
        return candidates

    def _scored(
        self, boxes: Tensor, logits: Tensor, postprocess: Callable | None = None
    ) -> Candidates:
        return Candidates(boxes, logits, postprocess)

    def _set_classes(self, names: Names) -> None:
        """Set the classes to find, and encode their prompts once."""
        words = [str(name).replace("_", " ") for name in names if name]
        if not words:
            raise ValueError(
                "an open-vocabulary model needs class names, but the data names no classes; "
                "give them as --classes name,name,..."
            )
        self.classes = list(names)
        self._count = len(names)
        model = FrozenCopies(self.network, self.network.device).stock()
        with torch.inference_mode(False), torch.no_grad():
            self._cached_text = self._encode(model, [self.prompt.replace("{}", w) for w in words])
        self.notes = (
            f"The model was asked for {len(words)} classes, each as {self.prompt!r}. Its best "
            f"{_BEST} boxes count, each with its best class. Other prompts give other figures.",
        )

    def _text(self, device: torch.device) -> dict[str, Tensor]:
        return {name: tensor.to(device) for name, tensor in self._cached_text.items()}

    def _encode(self, model: "PreTrainedModel", prompts: list[str]) -> dict[str, Tensor]:
        raise NotImplementedError

    def _outputs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, N, prompts) logits, and (B, N, 4) box centres and sizes as fractions."""
        raise NotImplementedError


class OwlAdapter(OpenVocabulary):
    model_type = "owlvit"
    usual_prompt = "a photo of a {}"
    names: tuple[str, ...] = ("google/owlvit-base-patch32",)

    def __init__(self, model: "PreTrainedModel", options: ModelOptions) -> None:
        if options.min_size or options.max_size:
            option = "min_size" if options.min_size else "max_size"
            warn_ignored(option, "OWL's input has one size (--source-min-size sizes a source)")
        super().__init__(model, replace(options, min_size=None, max_size=None))

    def _encode(self, model: "PreTrainedModel", prompts: list[str]) -> dict[str, Tensor]:
        most = model.config.text_config.max_position_embeddings
        tokenize = self._cached_tokenizer
        for prompt in prompts:
            if len(tokenize(prompt, verbose=False)["input_ids"]) > most:
                raise ValueError(
                    f"the prompt {prompt!r} is over the {most} tokens that the model reads; "
                    "shorten --prompt, or rename the class with --label-map"
                )
        tokens = tokenize(prompts, padding="max_length", max_length=most, return_tensors="pt")
        ids, mask = (tokens[name].to(model.device) for name in ("input_ids", "attention_mask"))
        pooled = model.base_model.text_model(input_ids=ids, attention_mask=mask).pooler_output
        queries = F.normalize(model.base_model.text_projection(pooled), dim=-1)
        return {"queries": queries, "input_ids": ids, "attention_mask": mask}

    def _outputs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        if runs_user_code(self.model) or self.route:  # which the shortcut below would skip
            pixels = inputs["pixel_values"]
            text = self._text(pixels.device)
            text = {
                key: text[key].repeat(len(pixels), 1) for key in ("input_ids", "attention_mask")
            }
            outputs = self.model(pixel_values=pixels, **text)
            return at_least_float32(outputs.logits), at_least_float32(outputs.pred_boxes)
        grid = at_least_float32(self.model.image_embedder(inputs["pixel_values"])[0])
        tokens = grid.flatten(1, 2)
        queries = self._text(grid.device)["queries"].to(grid.dtype)
        with torch.autocast(grid.device.type, enabled=False):  # bfloat16 would round the boxes
            logits, _ = self.model.class_predictor(tokens, queries.expand(len(grid), -1, -1))
            return logits, self.model.box_predictor(tokens, grid)


class Owlv2Adapter(OwlAdapter):
    """OWLv2, which pads the image to a square and blurs it before shrinking it."""

    model_type = "owlv2"
    names = ("google/owlv2-base-patch16-ensemble",)

    def _find_resampling(self) -> Resampling:
        return Resampling("bilinear", antialias=False)  # after the blur

    def resize(self, image: Tensor) -> Tensor:
        height, width = self._resized_size(*image.shape[1:])
        return self._square(image)[:, :height, :width]

    def batch_key(self, height: int, width: int) -> Hashable:
        return None

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        ratio = self.processor.size["height"] / max(height, width)
        return max(round(height * ratio), 1), max(round(width * ratio), 1)

    def _extent(self, height: int, width: int) -> list[float]:
        return [float(max(height, width))] * 2

    def _prepare(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = normalize(self._square(image), *statistics_of(self.processor))
        return pixels, torch.ones_like(pixels[0], dtype=torch.int64)

    def _square(self, image: Tensor) -> Tensor:
        height, width = image.shape[1:]
        size = self.processor.size["height"]
        side = max(height, width)
        square = F.pad(image, (0, side - width, 0, side - height))
        if (sigma := (side / size - 1) / 2) > 0:
            square = gaussian_blur(square, [2 * math.ceil(3 * sigma) + 1] * 2, [sigma] * 2)
        return resize(square, size, size, *self._resampling)


class GroundingDinoAdapter(OpenVocabulary):
    """Grounding DINO, which reads all prompts as one caption. A class's score is that of its best token."""

    model_type = "grounding-dino"
    usual_prompt = "{}"
    names = ("IDEA-Research/grounding-dino-tiny",)

    def _encode(self, model: "PreTrainedModel", prompts: list[str]) -> dict[str, Tensor]:
        from transformers.models.grounding_dino import modeling_grounding_dino as library

        tokenize = self._cached_tokenizer
        most = model.config.max_text_len
        ids = [tokenize.cls_token_id]
        owners = [-1]
        for index, prompt in enumerate(prompts):
            phrase = re.sub(r"[.?]", " ", prompt.lower())  # either would end it
            tokens = tokenize(f"{phrase} .", add_special_tokens=False)["input_ids"]
            ids += tokens
            owners += [index] * (len(tokens) - 1) + [-1]
        if len(ids) >= most:
            raise ValueError(
                f"the {len(prompts)} prompts take {len(ids) + 1} tokens, and the model reads "
                f"{most}; shorten --prompt, or ask for fewer --classes"
            )
        caption = torch.tensor([[*ids, tokenize.sep_token_id]], device=model.device)
        # Early releases of transformers 5 keep the special tokens in the function itself.
        special = [model.model.special_tokens] if hasattr(model.model, "special_tokens") else []
        masks, positions = library.generate_masks_with_special_tokens_and_transfer_map(
            caption, *special
        )
        encoded = model.model.text_backbone(
            caption, masks[:, None], torch.zeros_like(caption), positions
        )
        owns = torch.tensor(owners) == torch.arange(len(prompts))[:, None]
        return {"caption": caption, "states": encoded.last_hidden_state, "owns": owns}

    def _outputs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        count = len(inputs["pixel_values"])
        text = self._text(inputs["pixel_values"].device)
        encoder = _Encoded(text["states"].expand(count, -1, -1))
        inner = self.network.model
        with patched(inner, _modules=inner._modules | {"text_backbone": encoder}), KeepAttached():
            outputs = self.model(**inputs, input_ids=text["caption"].expand(count, -1))
        by_token = at_least_float32(outputs.logits[:, :, None, : text["owns"].shape[1]])
        logits = by_token.masked_fill(~text["owns"], NEVER).amax(-1)
        return logits, at_least_float32(outputs.pred_boxes)


class _Encoded(nn.Module):
    """Stands in for a text encoder that has run already."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.states = states

    def forward(self, *_: object, **__: object) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=self.states, hidden_states=None, attentions=None)


def _best(boxes: Tensor, logits: Tensor) -> Sequence[Tensor]:
    best, labels = logits.max(1)
    order = best.argsort(descending=True, stable=True)[:_BEST]
    return boxes[order], labels[order], best[order].sigmoid()


def _processor_of(model: "PreTrainedModel") -> object:
    from transformers import AutoProcessor

    if not model.name_or_path:
        raise ValueError("cannot tell this model's processor; pass the pair (model, processor)")
    return AutoProcessor.from_pretrained(model.name_or_path)
