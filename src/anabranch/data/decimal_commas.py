"""Golds such as `12,5`, which the grader reads as a list and which a spreadsheet may have meant as a number."""

import re
from collections.abc import Iterator

from anabranch.core.progress import log
from anabranch.core.wording import first_few
from anabranch.data.cells import fold
from anabranch.data.columns import USUAL
from anabranch.data.row import ReadOptions, Row
from anabranch.errors import AnabranchError

# A number may have a sign and a currency before it, and a unit after it.
_NUMBER = re.compile(r"[-−+€$£ ]{0,3}(\.?\d(?:[\d.,]|\s(?=\d{3}\b))*+)[^\d,]{0,12}")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+|\.\d{3})")
_DECIMAL_POINT = re.compile(r"\d*\.\d+")
_DECIMAL_COMMA = re.compile(r"\d+(?:[.\s]\d{3})*,\d+|\d{1,3}(?:\.\d{3}){2,}")
_ADVICE = "Write a number as 1234.5, and a list with a space after each comma."


def watch_golds(rows: Iterator[Row], options: ReadOptions, delimiter: str | None = None) -> Iterator[Row]:
    """Pass the rows on, and warn of such golds. `delimiter` is given for a table.

    Spreadsheets separate by semicolons where the comma is the decimal sign, so there they are refused, unless
    another gold has a decimal point. In JSON and Parquet, which programs write, such a gold settles the matter.
    """
    columns = {fold(options.gold_column)} if options.gold_column else set(USUAL["answer"])
    commas: list[str] = []
    grouped: list[str] = []
    has_point = False
    try:
        for row in rows:
            for column, value in row.values.items():
                number = (
                    _NUMBER.fullmatch(value.strip()) if isinstance(value, str) and fold(column) in columns else None
                )
                if number is None:
                    continue
                if _GROUPED.fullmatch(number[1]):
                    if delimiter == ";":
                        grouped.append(f"{row.where} has {number[0]}")
                elif _DECIMAL_COMMA.fullmatch(number[1]):
                    commas.append(f"{row.where} has {number[0]}")
                elif _DECIMAL_POINT.fullmatch(number[1]):
                    has_point = True
            yield row
    except GeneratorExit:
        pass  # The rows up to a limit deserve the warning too.
    else:
        if commas and delimiter == ";" and options.strict_golds and not has_point:
            raise AnabranchError(
                f"{first_few(commas)}. In a file separated by semicolons, that may be a decimal comma or a list. "
                + _ADVICE
            )
    doubtful = commas if has_point else commas + grouped
    if doubtful and (delimiter or not has_point):
        log.warning(f"Taking the point, and not the comma, as the decimal sign: {first_few(doubtful)}. {_ADVICE}")
