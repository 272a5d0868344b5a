"""The `robust-det` command. Nothing heavy is imported until the arguments have been accepted."""

import errno
import io
import logging
import os
import shlex
import sys
import traceback
from collections.abc import Sequence

from robust_det.cli import commands
from robust_det.cli.arguments import parser, read_options
from robust_det.cli.startup import keep_freed_memory
from robust_det.core.messages import USER_ERRORS, is_out_of_memory, shown
from robust_det.core.privacy import without_hidden_texts

logger = logging.getLogger(__name__)
_BAD_INPUT = 2
_INTERRUPTED = 130
_RESUME = "What has finished is kept, and the same command with the same --out goes on from there."


@shown(always=True)
def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    flags = vars(parser().parse_args(argv))
    command = flags.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal cannot show must not stop the table from printing.
        sys.stdout.reconfigure(errors="backslashreplace")
    resume = _RESUME if command in ("evaluate", "patch", "run", "train") else ""
    try:
        options = read_options(command, flags)
        keep_freed_memory()
        function = getattr(commands, "print_patch" if command == "print" else command)
        return function(shlex.join(["robust-det", *argv]), *options)
    except KeyboardInterrupt:
        logger.error("\nInterrupted. %s", resume)
        return _INTERRUPTED
    except USER_ERRORS as error:
        if os.environ.get("ROBUST_DET_TRACEBACK"):
            raise
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = f". Make room on the disk. {resume}" if is_full else ""
        logger.error("robust-det: error: %s%s", without_hidden_texts(str(error)), advice)
        return _BAD_INPUT
    except Exception as error:
        if is_out_of_memory(error):
            advice = "lower --batch-size or --min-size, or use --tile for large images"
            logger.error("robust-det: error: out of memory; %s. %s", advice, resume)
        else:  # Python's own status of 1 would read as a failed gate
            logger.error("%s", without_hidden_texts(traceback.format_exc()))
        return _BAD_INPUT
