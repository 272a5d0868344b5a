"""The `robust-det` command. Nothing heavy is imported until the arguments have been accepted."""

import errno
import io
import logging
import os
import shlex
import sys
from collections.abc import Sequence

from robust_det.cli import commands, training
from robust_det.cli.arguments import parser
from robust_det.core.messages import MENDABLE, shown

logger = logging.getLogger(__name__)
_BAD_INPUT, _INTERRUPTED = 2, 130
_RESUME = "What has finished is kept, and the same command with the same --out goes on from there."


@shown(always=True)
def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    flags = vars(parser().parse_args(argv))
    command = flags.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal lacks must not cost the table.
        sys.stdout.reconfigure(errors="backslashreplace")
    resume = _RESUME if command in ("evaluate", "patch", "run", "train") else ""
    try:
        run = training.train if command == "train" else getattr(commands, command)
        return run(flags, shlex.join(["robust-det", *argv]))
    except KeyboardInterrupt:
        logger.error("\nInterrupted. %s", resume)
        return _INTERRUPTED
    except MENDABLE as error:
        if os.environ.get("ROBUST_DET_TRACEBACK"):
            raise
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = f". Make room on the disk. {resume}" if is_full else ""
        logger.error("robust-det: error: %s%s", error, advice)
        return _BAD_INPUT
