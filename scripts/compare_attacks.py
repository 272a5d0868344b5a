#!/usr/bin/env python3
"""The comparisons in docs/measurements.md: `compare_attacks.py STUDY [flags of robust-det evaluate]`.

Like that command it resumes, and it can run under torchrun.
"""

import argparse
import sys

from robust_det import cli

_HARMS = "vanish", "fabricate", "mislabel", "mislocalise"
STUDIES = {
    "baselines": [
        *("pgd", "pgd:objective=class-loss", "pgd:objective=box-loss", "cwa", "dag"),
        *(
            f"tog:mode={mode}"
            for mode in ("untargeted", "vanishing", "fabricating", "mislabelling")
        ),
        *("afog", "afog:mode=vanishing", "apgd", "ap-descent"),
    ],
    "floor": ["auto", "ap-descent:steps=1000,restarts=5"],
    "objectives": [f"apgd:objective={name}" for name in _HARMS],
    # A gradient costs about two forward passes, so 8 corners and 2 runs of 3 steps cost 22 draws.
    "transforms": [
        name + options
        for name in ("spatial", "color")
        for options in ("", ":steps=0,corners=21,restarts=1", ":steps=0,corners=0,restarts=22")
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study", choices=STUDIES)
    args, flags = parser.parse_known_args()
    return cli.main(["evaluate", *flags, *(f"--attack={each}" for each in STUDIES[args.study])])


if __name__ == "__main__":
    sys.exit(main())
