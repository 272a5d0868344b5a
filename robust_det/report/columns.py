"""Divides a wide table into narrower ones, since paper cannot scroll."""

from robust_det.report.formats import Table

# In characters. style.css has the font sizes at which these fit on A4 and Letter.
_PAGE_WIDTH = 108
_PADDING = 2
_WRAPPED_WIDTH = 16
_LONGEST_UNWRAPPED = 20
_HEADER_LINES = 3


def column_groups(table: Table) -> list[list[int]]:
    """Return the columns of each part. Every part starts with the columns that name a row."""
    columns = range(len(table.header))
    widths = [_width(table, column) for column in columns]
    name_count = table.names + (table.header[table.names : table.names + 1] == ["eps"])
    room = _PAGE_WIDTH - sum(widths[:name_count])
    groups = _filled(widths, name_count, room)
    # The least room that needs no more parts makes them about equally wide.
    while room > max(widths) and len(_filled(widths, name_count, room - 1)) == len(groups) > 1:
        room -= 1
    return [[*range(name_count), *group] for group in _filled(widths, name_count, room)]


def is_wrapped(text: str, is_header: bool) -> bool:
    """Check whether a cell may break anywhere. Any header may break at its spaces."""
    return _unbroken_length(text, is_header) > _LONGEST_UNWRAPPED


def _filled(widths: list[int], first: int, room: int) -> list[list[int]]:
    groups: list[list[int]] = [[]]
    for column in range(first, len(widths)):
        if groups[-1] and sum(widths[n] for n in [*groups[-1], column]) > room:
            groups.append([])
        groups[-1].append(column)
    return groups


def _width(table: Table, column: int) -> int:
    lengths = [_unbroken_length(table.header[column], is_header=True)]
    lengths += [_unbroken_length(row[column], is_header=False) for row in table.rows]
    return _PADDING + max(
        _WRAPPED_WIDTH if length > _LONGEST_UNWRAPPED else length for length in lengths
    )


def _unbroken_length(text: str, is_header: bool) -> int:
    """Return the width that a cell needs. A header may take several lines."""
    if not is_header:
        return len(text)
    return max([len(text) // _HEADER_LINES, *map(len, text.split())])
