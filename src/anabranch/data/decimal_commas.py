"""Golds such as `12,5`, which the grader reads as a list and which a spreadsheet may have meant as a number."""

import re

from anabranch.core.progress import log
from anabranch.core.wording import first_few
from anabranch.data.row import Row
from anabranch.errors import AnabranchError

# A number may have a sign and a currency before it, and a unit after it.
_NUMBER = re.compile(r"[-−+€$£ ]{0,3}(\.?\d(?:[\d.,]|\s(?=\d{3}\b))*+)[^\d,]{0,12}")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+|\.\d{3})")
_DECIMAL_POINT = re.compile(r"\d*\.\d+")
_DECIMAL_COMMA = re.compile(r"\d+(?:[.\s]\d{3})*,\d+|\d{1,3}(?:\.\d{3}){2,}")


class DecimalCommas:
    """Spreadsheets separate by semicolons where the comma is the decimal sign, so there such golds are refused."""

    def __init__(self) -> None:
        self.doubtful: list[str] = []
        self.has_point = self.is_ambiguous = self.is_typed = False

    def look_at(self, row: Row, gold: str | None) -> None:
        if number := _NUMBER.fullmatch(gold or ""):
            is_grouped = bool(_GROUPED.fullmatch(number[1]))
            self.has_point |= bool(_DECIMAL_POINT.fullmatch(number[1])) and not is_grouped
            if row.delimiter == ";" if is_grouped else _DECIMAL_COMMA.fullmatch(number[1]):
                self.doubtful.append(f"{row.where} has {gold}")
                self.is_ambiguous |= row.delimiter == ";" and not is_grouped
                self.is_typed |= bool(row.delimiter)

    def finish(self, *, strict: bool) -> None:
        """Another gold with a decimal point settles the matter, though a table may still hold a slip of the hand."""
        advice = f"{first_few(self.doubtful)}. Write a number as 1234.5, and a list with a space after each comma."
        if strict and self.is_ambiguous and not self.has_point:
            raise AnabranchError(f"Among semicolons, a comma may be a decimal comma or divide a list: {advice}")
        if self.doubtful and (self.is_typed or not self.has_point):
            log.warning(f"Taking the point, and not the comma, as the decimal sign: {advice}")
