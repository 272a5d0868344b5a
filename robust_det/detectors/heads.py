"""Changes the classes of a trained detection head."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_WIDTHS = ("out_features", "out_channels", "num_embeddings")
_TRANSFORMERS_HEADS = re.compile(
    r"(class_labels_classifier(\.layers\.2)?|class_embed(\.\d+)?|enc_score_head)$"
)


@dataclass(frozen=True)
class Relabelling:
    """Where each new label's outputs come from.

    Args:
        names: the name of each new label.
        sources: for each new label, the old one that it takes over, or None for a new class.
        old_count: the number of old labels.
        trained: the old labels that are classes. A new class starts as their mean, which already
            tells objects from background.

    Examples:
        >>> change = Relabelling([None, "dog", "fox"], [0, 18, None], 91, range(1, 91))
        >>> change.apply([nn.Linear(1024, 91)])
    """

    names: Sequence[str | None]
    sources: Sequence[int | None]
    old_count: int
    trained: Sequence[int]

    def apply(self, layers: Iterable[nn.Module], each: int = 1, last: bool = False) -> None:
        """Relabel the layers in place. Their rows run over anchors, then labels, then `each` values.

        With `last` there is one more row at the end, such as DETR's "no object", and it stays.
        """
        replaced: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
        for layer in layers:
            for name, old in list(layer.named_parameters(recurse=False)):
                if old not in replaced:
                    labelled, rest = old.detach().split([len(old) - last, int(last)])
                    rows = torch.cat([self._rows(labelled, each), rest])
                    replaced[old] = nn.Parameter(rows, old.requires_grad)
                setattr(layer, name, replaced[old])
                for width in filter(vars(layer).__contains__, _WIDTHS):
                    setattr(layer, width, len(replaced[old]))

    def _rows(self, old: Tensor, each: int) -> Tensor:
        table = old.unflatten(0, (-1, self.old_count, each))
        mean = table[:, list(self.trained)].mean(1)
        rows = [mean if source is None else table[:, source] for source in self.sources]
        return torch.stack(rows, 1).flatten(0, 2)


def relabel_transformer(model: nn.Module, change: Relabelling) -> None:
    """Relabel a Hugging Face detector's class layers and its config, in place."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if _TRANSFORMERS_HEADS.search(name) and isinstance(layer, nn.Linear | nn.Embedding)
    ]
    if not layers:
        raise NotImplementedError
    with_extra_row = [layer for layer in layers if len(layer.weight) > change.old_count]
    change.apply([layer for layer in layers if layer not in with_extra_row])
    change.apply(with_extra_row, last=True)
    for layer in with_extra_row:
        if isinstance(layer, nn.Embedding):  # of denoising queries, whose last row is the padding
            layer.padding_idx = len(change.names)
    names = [name or "N/A" for name in change.names]
    labels = {name: label for label, name in enumerate(names)}
    model.config.update({"id2label": dict(enumerate(names)), "label2id": labels})  # type: ignore[union-attr, operator]
