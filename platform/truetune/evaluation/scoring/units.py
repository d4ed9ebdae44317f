"""The words around a number that change what it means: common units, and scales such as "million"."""

# Each group is one unit's spellings. A plural's s is left out.
_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre kph | nm | um
    inch inche | ft foot feet | yd yard | mi mile mph | acre | ha hectare
    mg milligram | g gram | kg kilogram kilo | oz ounce | lb pound £ gbp | ton tonne
    ml milliliter millilitre cc | l liter litre | gal gallon | qt quart | pt pint | cup
    ms millisecond | s sec second | min minute | h hr hour | day | wk week | month | yr year | am | pm
    $ dollar usd | ¢ cent | € euro eur | ¥ yen yuan jpy cny | ₹ rupee rs inr
    ° deg degree °c °f | rad radian | kb | mb | gb | tb | hz | khz | mhz | ghz | kw | kwh | kj | pa | kpa | mol
"""
_UNITS = {word: group.split()[0] for group in _SPELLINGS.replace("\n", "|").split("|") for word in group.split()}
_CAPITALS = frozenset("ACFJKNVW")  # amperes, degrees, joules and so on; in lower case they are variables

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
SHORT_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}  # only after a currency, as in $5k
EAST_ASIAN_SCALES = {
    character: scale
    for characters, scale in [("百백", 100), ("千천", 10**3), ("万萬만", 10**4), ("亿億억", 10**8), ("兆", 10**12)]
    for character in characters
}


def unit_named(word: str) -> str | None:
    """Returns one spelling for all of a unit's, or None if the word is no known unit."""
    if word in _CAPITALS:
        return "°" if word in "CF" else word
    word = word.lower()
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)
