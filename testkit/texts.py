"""Texts that tokenize very differently, from what is installed anyway."""

import base64
import csv
import inspect
import io
import json
import random
from functools import cache
from pydoc_data.topics import topics

from babel import Locale, dates

KINDS = ("English", "de", "ru", "zh", "am", "code", "CSV", "JSON", "base64")


@cache
def _text_of(kind):
    """Python's manual, Babel's source, and the names of things in Unicode's CLDR."""
    if kind == "English":
        return " ".join(" ".join(topics.values()).split())
    if kind == "code":
        return inspect.getsource(dates)  # pinned, as the standard library is not
    if kind == "base64":
        return base64.b64encode(random.Random(0).randbytes(20_000)).decode()
    if kind in ("CSV", "JSON"):
        draw = random.Random(0)
        names = sorted(Locale("en").territories.items()) * 3
        rows = [{"code": code, "name": name, "share": round(draw.random(), 3)} for code, name in names]
        table = io.StringIO()
        csv.DictWriter(table, rows[0]).writerows(rows)
        return table.getvalue() if kind == "CSV" else json.dumps(rows, indent=1)
    locale = Locale(kind)
    names = sorted({*locale.currencies.values(), *locale.territories.values(), *locale.languages.values()})
    return " ".join(random.Random(0).sample(names, len(names)))


def excerpt(kind, half, length, draw):
    """A run from half 0 or half 1 of a text, so that one half can teach and the other be scored."""
    text = _text_of(kind)
    middle = len(text) // 2
    text = text[middle:] if half else text[:middle]
    length = min(len(text) - 1, length)
    start = draw.randrange(len(text) - length)
    return text[start : start + length]
