"""CSV and TSV. The separator and the header row are found, and every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from treegym.errors import UserError
from treegym.taskfiles.columns import Columns, fold
from treegym.taskfiles.limits import MAX_ROW_CHARACTERS
from treegym.taskfiles.rows import Row

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n|$)', re.IGNORECASE)
_ROWS_SEARCHED = 50
_CHARACTERS_SEARCHED = 1 << 20

_Line = tuple[int, list[str]]


def read_table(text: str, name: str, columns: Columns, prefer_tabs: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separators = "\t" + _SEPARATORS if prefer_tabs else _SEPARATORS
    if declared := _SEPARATOR_LINE.match(text):
        separators, text = declared[1], text[declared.end() :]
    separator, header_line = _find_header(text[:_CHARACTERS_SEARCHED], separators, columns)
    # Titles are cut off unread: they are prose, and need not be valid CSV.
    lines = _split(text.split("\n", header_line - 1)[-1], separator, name, header_line)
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
            raise UserError(
                f"{name}, line {number}, column {len(header) + 1}: the row has {len(cells)} cells and the "
                f"header {len(header)}. Put a value that holds {separator!r} in double quotes, "
                "or name the column."
            )
        cells += [""] * (len(header) - len(cells))
        data = {column: cell for column, cell in zip(header, cells, strict=True) if column}
        if any(data.values()):
            yield Row(data, f"{name}, line {number}")


def _find_header(text: str, separators: str, columns: Columns) -> tuple[str, int]:
    """The separator and line under which most fields are named, else those of the table's first full row."""
    best, best_rank = (separators[0], 1), (0, 0.0, 0)
    for separator in separators:
        lines: list[_Line] = []
        with suppress(UserError):
            lines.extend(islice(_parse(text, separator, "", 1, strict=False), _ROWS_SEARCHED))
        widths = Counter(len(cells) for _, cells in lines if len(cells) > 1)
        usual, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        if count < 2 or not _is_table(lines, usual):
            usual, count = 1, 0
        for number, cells in lines:
            named = [cell for cell in cells if cell]
            # A header may leave its first cell empty, as pandas does above the row numbers.
            full = len(cells) >= usual and all(cells[_margin(cells) :]) and len(named) >= min(usual, 2)
            rank = (columns.recognised(named), count / len(lines) if full else -1.0, 1)
            if not best_rank[2] or rank > best_rank:
                best, best_rank = (separator, number), rank
    return best


def _is_table(lines: list[_Line], width: int) -> bool:
    """Whether most rows from the first of this width have it, unlike one column of prose with some commas."""
    widths = [len(cells) for _, cells in lines]
    rest = widths[widths.index(width) :]
    return rest.count(width) * 2 > len(rest)


def _margin(cells: list[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell)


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
