#!/usr/bin/env python3
"""The comparisons in docs/strength.md: `compare_attacks.py STUDY --out DIR [flags of robust-det evaluate]`.

Like that command it resumes, and it can run under torchrun.
"""

import argparse
import os
import sys

from robust_det import Results, cli

STUDIES = {
    "strength": ["pgd", "apgd"],
    "objectives": [
        f"apgd:objective={name}" for name in ("vanish", "fabricate", "mislabel", "mislocalise")
    ],
    # A gradient costs about two forward passes, so the default 8 corners and 2 runs of 3 steps cost 22 draws.
    "transforms": [
        name + options
        for name in ("spatial", "color")
        for options in (
            "",
            *(f":steps=0,corners={n},restarts={draws}" for n, draws in ((21, 1), (0, 22), (0, 1))),
        )
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", required=True)
    args, flags = parser.parse_known_args()
    attacks = STUDIES[args.study]
    status = cli.main(
        ["evaluate", *flags, "--out", args.out, *(f"--attack={attack}" for attack in attacks)]
    )
    if status == 0 and attacks[0] == "pgd" and os.environ.get("RANK", "0") == "0":
        entries = [entry for entry in Results(args.out)["attacks"] if entry["spec"] in attacks]
        pgd = {entry["eps"]: entry["metrics"]["AP"] for entry in entries if entry["spec"] == "pgd"}
        for entry in (
            entry for entry in entries if entry["spec"] != "pgd" and pgd.get(entry["eps"])
        ):
            ap, baseline = entry["metrics"]["AP"], pgd[entry["eps"]]
            enough = next(
                (step for step, left in enumerate(entry["ap_by_step"]) if left <= baseline),
                "no number of",
            )
            print(
                f"apgd leaves {100 * ap:.2f} AP, {ap / baseline:.2f} of pgd's, and matches it at {enough} gradients"
            )
    return status


if __name__ == "__main__":
    sys.exit(main())
