#!/usr/bin/env python3
"""`robust-det evaluate`, as a script."""

import sys

from robust_det.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
