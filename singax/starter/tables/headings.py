"""What a column's heading suggests. Headings survive every format, and leading zeros do not."""

import re
import unicodedata
from typing import Literal

Meaning = Literal["id", "counter", "code", "group", "rating", "quantity"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+|#")
_UNIT = re.compile(r"\(.*?\)|\[.*?\]")
_UNNAMED = re.compile(
    r"unnamed: \d+|column 1|_*index(_level)?(_\d+)?_*|level_\d+|_c0|\.\.\.1|rownames", re.I
)
_ENDS_IN_ID = re.compile(r"(ac|[aiou]|val|hum|[lr]ap|lip|g?r|sol|v|rig|^[bdklm]|^sk)id$")
"""Words such as "acid", "paid" and "grid", as against "userid" and "pid"."""

_PLACES = (
    "region district zone ward precinct tract state county country city store shop branch department "
    "dept station site brand vendor supplier occupation channel subject user customer"
)
"""Groups that must be the whole heading, since "MPG city" is a measurement."""
_LAST_WORDS: dict[Meaning, str] = {
    "id": "id ids uuid guid key parcel ssn isbn ean upc mrn phone telephone serial",
    "counter": "# no nr num number order instant row rownum record idx seq sequence obs observation "
    "case sample ticket invoice account reference ref",
    "code": "code codes zip zipcode postcode postalcode postal plz cep pincode fips sku naics sic "
    "icd mcc geoid version ver firmware",
    "group": "class classes subclass pclass category cat type kind group cluster segment digit species "
    "variety cultivar genre topic intent status " + _PLACES,
    "rating": "quality rating ratings stars star grade score level rank stage severity satisfaction",
}
_MEANINGS = {word: meaning for meaning, words in _LAST_WORDS.items() for word in words.split()}
_MEASURES = (
    "count counts cnt n num total sum amount quantity qty units sales sold orders visits visitors "
    "clicks views calls claims goals cases items rentals trips demand children rooms rings age "
    "price cost revenue income salary wage size length width height weight mass depth distance area "
    "volume speed dose temp temperature pressure value rate duration time year yr years month "
    "months week weeks day days hour hours minute minutes second seconds population capacity"
)
_QUANTITIES = frozenset(_MEASURES.split())
_RELATIONS = frozenset({"of", "per", "in", "by", "to", "from", "at", "since", "with"})
"""With these the last word is not what is measured, as in "lines of code" or "miles to store"."""
_COUNTING = frozenset({"n", "num", "no", "nr", "number", "#", "count", "total"})


def words(heading: str) -> list[str]:
    """A heading's words in lower case, without numbers or a unit in brackets.

    >>> words("customerID"), words("Body Mass (g)"), words("ZIP5")
    (['customer', 'id'], ['body', 'mass'], ['zip'])
    """
    plain = _UNIT.sub(" ", unicodedata.normalize("NFKC", heading))
    return [word.lower() for word in _WORD.findall(plain)]


def is_unnamed(heading: str) -> bool:
    """Whether a heading is one that pandas, R or Spark gives to its row numbers."""
    return bool(_UNNAMED.fullmatch(heading))


def meaning(heading: str) -> Meaning | None:
    """What a column of whole numbers is likely to hold, going by its heading."""
    found = words(heading)
    if is_unnamed(heading) or found in (["row", "index"], ["row", "num"]):
        return "counter"
    if not found:
        return None
    *before, last = found
    if last == "id" or (last.endswith("id") and not _ENDS_IN_ID.search(last)):
        return "id"
    if _RELATIONS.intersection(before) or _COUNTING.intersection(before[:1]):
        return "quantity"
    named = None if before and last in _PLACES.split() else _MEANINGS.get(last)
    if named == "counter" and before and _MEANINGS.get(before[-1]) in ("id", "code", "group"):
        return "id"  # "phone number", "store no"
    if named in ("id", "code", "group", "rating") or (named and not _QUANTITIES & {*before}):
        return named
    return "quantity" if _QUANTITIES.intersection(found) else None
