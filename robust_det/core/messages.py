"""Messages go to the `robust_det` logger. Unless the program has set logging up, that is stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

MENDABLE = (ValueError, OSError, ImportError)  # their messages are written for the user


@contextmanager
def shown(always: bool = False) -> Iterator[None]:
    logger = logging.getLogger("robust_det")
    if logger.hasHandlers() and not always:
        yield
        return
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
