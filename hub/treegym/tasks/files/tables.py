"""CSV and TSV. The separator and the header row are found, and every cell stays text."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from treegym.errors import UserError
from treegym.tasks.files.columns import Columns, fold
from treegym.tasks.files.rows import MAX_ROW_CHARACTERS, Row

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n|$)', re.IGNORECASE)
_ROWS_SEARCHED = 50
_FULL_ROWS_ABOVE_HEADER = 5
_CHARACTERS_SEARCHED = 1 << 20

_Line = tuple[int, list[str]]


def read_table(text: str, name: str, columns: Columns, prefer_tabs: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separators = "\t" + _SEPARATORS if prefer_tabs else _SEPARATORS
    if declared := _SEPARATOR_LINE.match(text):
        separators, text = declared[1], text[declared.end() :]
    separator, header_line = _find_header(text[:_CHARACTERS_SEARCHED], separators, columns)
    # Titles are cut off unread: they are prose, and need not be valid CSV.
    *titles, table = text.split("\n", header_line - 1)
    if any(title.strip(_SEPARATORS + " ") for title in titles):
        logger.info(f"{name}: line {header_line} is the header, so the text above it is left out.")
    lines = _split(table, separator, name, header_line)
    _, header = next(lines, (0, []))
    for column, count in Counter(filter(None, header)).items():
        if count > 1:
            raise UserError(f"{name}, line {header_line}: two columns are named {column!r}. Rename one.")
    folded = list(map(fold, header))
    for number, cells in lines:
        if len(header) > 1 and fold(cells[0]) == folded[0] and list(map(fold, cells)) == folded:
            continue  # files joined end to end
        # Unnamed columns before the last name are row numbers or margins. After it, a cell has spilt over.
        if len(cells) > len(header):
            error = (
                f"{name}, line {number}, column {len(header) + 1}: the row has {len(cells)} cells and the "
                f"header {len(header)}. Put a value that holds {separator!r} in double quotes, "
                "or name the column."
            )
            yield Row({}, f"{name}, line {number}", error=error)
            continue
        cells += [""] * (len(header) - len(cells))
        data = {column: cell for column, cell in zip(header, cells, strict=True) if column}
        if any(data.values()):
            yield Row(data, f"{name}, line {number}")


def _find_header(text: str, separators: str, columns: Columns) -> tuple[str, int]:
    """The separator and line under which most fields are named, else those of the table's first full row."""
    best, best_rank = (separators[0], 1), (-1, 0.0)
    for separator in separators:
        lines: list[_Line] = []
        with suppress(UserError):
            lines.extend(islice(_parse(text, separator, "", 1, strict=False), _ROWS_SEARCHED))
        width, share = _usual_width(lines)
        full_rows = 0
        for number, cells in lines:
            named = [cell for cell in cells if cell]
            # A header may start with empty cells, as pandas writes above the row numbers.
            full = len(cells) >= width and all(cells[-len(named) :]) and len(named) >= min(width, 2)
            rank = (columns.recognised(named), share if full else -1.0)
            if rank > best_rank:
                best, best_rank = (separator, number), rank
            full_rows += full
            if full_rows > _FULL_ROWS_ABOVE_HEADER:
                break  # these are tasks already, and one of them may well say `answer`
    return best


def _usual_width(lines: list[_Line]) -> tuple[int, float]:
    """The table's width and the share of rows that have it. Prose with some commas is one column."""
    widths = [len(cells) for _, cells in lines]
    counts = Counter(width for width in widths if width > 1)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    if counts[width] < 2 or counts[width] * 2 <= len(widths) - widths.index(width):
        return 1, 0.0
    return width, counts[width] / len(widths)


def _split(text: str, separator: str, name: str, first: int) -> Iterator[_Line]:
    if separator != "\t":
        return _parse(text, separator, name, first)
    try:
        return iter(list(_parse(text, separator, name, first)))
    except UserError:  # many programs write TSV with no quoting, so that a quote is just a character
        return _parse(text, separator, name, first, quotes=False)


def _parse(
    text: str, separator: str, name: str, first: int, strict: bool = True, quotes: bool = True
) -> Iterator[_Line]:
    """Each row that is not blank, without its trailing empty cells, and the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=separator != " ",
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    number = first
    try:
        for row in reader:
            cells = [cell if "\n" in cell else cell.rstrip().lstrip("\xa0") for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            problem = f"a value is unclosed, or longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
        else:
            problem = "a quoted value is not closed, or has text after its closing quote"
        raise UserError(
            f'{name}, line {number}: {problem}. Quote the whole value, and write a quote inside it as "".'
        ) from None
