import sys

from robust_det.cli import main

if __name__ == "__main__":
    sys.exit(main())
