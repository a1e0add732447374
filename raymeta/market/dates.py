"""Dates and times as people's files write them. What could mean two things is refused."""

import datetime
import re
from zoneinfo import ZoneInfo

import pandas as pd

from raymeta.data.cells import cell_text
from raymeta.errors import RaymetaError, listing
from raymeta.settings.source import Reading

_DAY_AND_MONTH = r"^(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})(?!\d)"
_CLOCK = r"\d:\d\d|T\d{4}"
_ZONED = r"(?i)\d(?:\s?[ap]m)?\s?(?:Z|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?|UTC|GMT)(?: \d{4})?$"
_UNIX_TIME = r"\d{9,10}(?:\.\d+)?|\d{12,13}"
TWITTER_TIME = "%a %b %d %H:%M:%S %z %Y"
_NO_VALUE = ["", "null", "nan", "nat", "na", "n/a", "none", "-"]
# Abbreviations that markets agree on. "ET" needs daylight saving, so it takes --time-zone.
_NEW_YORK_OFFSETS = {r"\bEST\b": "-0500", r"\bEDT\b": "-0400"}


def read_dates(cells: pd.Series, reading: Reading, origin: str) -> pd.Series:
    """The calendar day as it is written; a time after it is ignored."""
    texts = _texts(cells, reading, origin)
    days = texts.str.replace(r"[ T]\d{1,2}:\d\d.*$", "", regex=True)
    return _parsed(days, origin).dt.tz_localize(None).dt.normalize()


def read_times(cells: pd.Series, reading: Reading, origin: str) -> pd.Series:
    """Instants in UTC. In doubt a post counts as later, which can never show the future."""
    texts = _texts(cells, reading, origin).replace(_NEW_YORK_OFFSETS, regex=True)
    unix = texts.str.fullmatch(_UNIX_TIME)
    numbers = texts[unix].astype(float)
    seconds = numbers.where(numbers < 1e11, numbers / 1000)
    written = texts[~unix & (texts != "")]
    # People read "GMT+02" as ahead of Greenwich; dateutil reads it as behind.
    parsed = _parsed(written.str.replace(r"(?:UTC|GMT)(?=[+-]\d)", "", regex=True), origin)
    timed = written.str.contains(_CLOCK)
    naive = ~(timed & written.str.contains(_ZONED))
    if naive.any():
        if not reading.time_zone:
            raise RaymetaError(
                f"{origin} has times with no zone, such as {listing(written[naive], 1)}. Name "
                "it with --time-zone (`time_zone` in a recipe), such as UTC or America/New_York."
            )
        local = parsed[naive].dt.tz_localize(None)
        # A bare day, which spreadsheets also write as midnight, may be from after its close.
        if (local == local.dt.normalize()).all():
            timed[naive] = False
        local = local.where(timed[naive], local + pd.Timedelta("23:59:59"))
        zoned = local.dt.tz_localize(
            ZoneInfo(reading.time_zone), ambiguous=False, nonexistent="shift_forward"
        )
        parsed[naive] = zoned.dt.tz_convert("UTC")
    from_unix = pd.to_datetime(seconds.round(), unit="s", utc=True).dt.as_unit("us")
    return pd.concat([parsed, from_unix]).reindex(cells.index)


def _texts(cells: pd.Series, reading: Reading, origin: str) -> pd.Series:
    """With days and months in figures put in ISO's order."""
    texts = pd.Series(
        [
            cell.isoformat() if isinstance(cell, datetime.date) else cell_text(cell)
            for cell in cells.tolist()
        ],
        cells.index,
        dtype=str,
    )
    texts = texts.mask(texts.str.lower().isin(_NO_VALUE), "")
    parts = texts.str.extract(_DAY_AND_MONTH).dropna().astype(int)
    if parts.empty:
        return texts
    day_first, month_first = (parts[0] > 12).any(), (parts[1] > 12).any()
    if day_first == month_first and not reading.date_order and (parts[0] != parts[1]).any():
        example = texts[parts.index[parts[0] != parts[1]]]
        raise RaymetaError(
            f"In {origin}, {listing(example, 1)} could have the day or the month first. Say which "
            "with --date-order dmy or --date-order mdy (`date_order` in a recipe)."
        )
    # A column that settles it wins: one flag serves two files, which may differ.
    day_first = day_first if day_first != month_first else reading.date_order == "dmy"

    def iso(found: re.Match[str]) -> str:
        day, month = (found[1], found[2]) if day_first else (found[2], found[1])
        year = found[3] if len(found[3]) == 4 else f"{19 if found[3] > '68' else 20}{found[3]}"
        return f"{year}-{month:0>2}-{day:0>2}"

    return texts.str.replace(_DAY_AND_MONTH, iso, regex=True)


def _parsed(texts: pd.Series, origin: str) -> pd.Series:
    parsed = pd.Series(pd.NaT, texts.index, "datetime64[us, UTC]")
    # Without a year, the lenient parser would make one up.
    whole = texts.str.contains(r"\d{4}|\d-[A-Za-z]{3}-\d\d") & ~texts.str.contains(
        r"\d(?:\s?[AaPp][Mm])?\s(?!UTC|GMT|[AP]M)[A-Z]{2,5}$"
    )
    for form in ("ISO8601", TWITTER_TIME, "mixed"):
        left = texts[parsed.isna() & whole]
        found = pd.to_datetime(left, format=form, utc=True, errors="coerce")
        parsed[left.index] = found.dt.floor("us").dt.as_unit("us")
    if len(wrong := texts[(texts != "") & ~parsed.dt.year.between(1800, 2200)]):
        raise RaymetaError(
            f"{origin} has {listing(wrong, 2)} where a date or a time should be. Write them as "
            "2015-03-04 or 2015-03-04T14:30:00-05:00."
        )
    return parsed
