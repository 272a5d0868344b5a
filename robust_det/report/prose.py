"""A run's threat model and verdicts, in words."""

from collections.abc import Mapping
from typing import Any

from robust_det.core.specs import format_eps

LEGEND = (
    "AP is COCO's, in percent, with a bootstrap interval over images. Vanished, mislocalised and mislabelled are "
    "shares of the objects that the clean model finds with a score of 0.5; fabricated is false detections per image."
)
VERDICTS = {True: "ok", False: "WARNING", None: "not run"}
_BOUNDED_OTHERWISE = {
    "spatial": "rotate, shift and scale each image within bounds",
    "color": "change each image's colours within bounds",
    "patch": "paste a patch on each image",
}


def threat_model(results: Mapping[str, Any]) -> str:
    settings, attacks = results["settings"], results["attacks"]
    sentence = f"{settings['model']} on {results['images']} images of {results['data']['source']}"
    if not results["data"]["labelled"]:
        sentence += " (UNLABELLED: scored against its own confident detections)"
    if settings["defenses"]:
        sentence += (
            f", behind {' and '.join(each.partition('(')[0] for each in settings['defenses'])}"
        )
    if not attacks:
        return f"{sentence}, not attacked."
    powers = list(
        {_BOUNDED_OTHERWISE.get(a["name"], f"run {a['name']}") for a in attacks if not a["eps"]}
        - {"run random-patch"}
    )
    if budgets := sorted({attack["eps"] for attack in attacks if attack["eps"]}):
        image = (
            "stored 8-bit image"
            if settings["threat"] == "stored"
            else "resized floating-point image"
        )
        amounts = " or ".join(format_eps(eps, settings["norm"]) for eps in budgets)
        inside = " inside the objects' boxes" * bool(settings["mask"])
        powers.append(
            f"change each {image}{inside} by up to {amounts} in the L-{settings['norm']} norm"
        )
    knows = f"knows only {settings['source']['model']}" if settings["source"] else "knows the model"
    return f"{sentence}: the attacker {knows} and may {', or '.join(sorted(powers))}."
