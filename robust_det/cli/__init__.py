"""The `robust-det` command. Nothing heavy is imported until the arguments have been accepted."""

import errno
import io
import os
import shlex
import sys
from collections.abc import Sequence

from robust_det.cli import commands
from robust_det.cli.arguments import parser

_BAD_INPUT, _INTERRUPTED = 2, 130
_RESUME = "What has finished is kept, and the same command with the same --out goes on from there."


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = parser().parse_args(argv)
    args.command_line = shlex.join(["robust-det", *argv])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # a name that the terminal lacks must not cost the table
    resumes = args.command in ("evaluate", "patch")
    try:
        return getattr(commands, args.command)(args)
    except KeyboardInterrupt:
        print("\nInterrupted.", _RESUME * resumes, file=sys.stderr)
        return _INTERRUPTED
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("ROBUST_DET_TRACEBACK"):
            raise
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = f". Make room on the disk. {_RESUME * resumes}" if full else ""
        print(f"robust-det: error: {error}{advice}", file=sys.stderr)
        return _BAD_INPUT
