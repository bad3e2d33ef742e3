"""Ready patterns for secrets that look the same in any text, English or Chinese."""

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t(?:ember)?)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\.?"
)
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_ORDINAL_DAY = rf"{_DAY}(?:st|nd|rd|th)?"
_MONTH_NUMBER = r"(?:1[0-2]|0?[1-9])"
_YEAR = r"(?:19|20)\d\d"
_HANZI_DIGIT = "[〇○零一二三四五六七八九十]"


def _standalone(*alternatives: str) -> str:
    """`\\b` will not do here: it sees no boundary between a Chinese character and a digit."""
    return rf"(?<![A-Za-z\d])(?:{'|'.join(alternatives)})(?![A-Za-z\d])"


READY_PATTERNS = {
    "email": r"(?<![A-Za-z\d._%+-])[A-Za-z\d._%+-]{1,64}@(?:[A-Za-z\d-]{1,63}\.){1,8}[A-Za-z]{2,24}",
    "phone": _standalone(
        r"\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){6,12}",
        r"(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}",  # North America
        r"1[3-9]\d[ -]?\d{4}[ -]?\d{4}",  # Chinese mobiles
        r"(?:\(0\d{2,4}\) ?|0\d{2,4}[ -]?)\d{3,4}[ -]?\d{3,4}",  # with a trunk prefix, as in China or the UK
        r"\d{3}-\d{4}(?!-)",
    ),
    "id": _standalone(
        r"\d{17}[\dXx]",  # Chinese resident identity card
        r"\d{3}-\d{2}-\d{4}",  # US social security
        r"\d{4}(?:[ -]\d{4}){2,3}",  # payment cards, Aadhaar
        r"[A-Z]{2} ?\d{2} ?\d{2} ?\d{2} ?[A-D]",  # UK national insurance
        r"[A-Z]{1,4}-?\d{5,18}",  # passports, record and case numbers
        r"\d{8,19}",
    ),
    "date": "|".join(
        (
            rf"(?<!\d){_YEAR}年{_MONTH_NUMBER}月(?:{_DAY}[日号])?",
            rf"(?<!\d){_MONTH_NUMBER}月{_DAY}[日号]",
            rf"{_HANZI_DIGIT}{{4}}年{_HANZI_DIGIT}{{1,2}}月(?:{_HANZI_DIGIT}{{1,3}}日)?",
            _standalone(
                rf"{_YEAR}[-/.]{_MONTH_NUMBER}[-/.]{_DAY}",
                rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}",
                rf"{_DAY}/{_DAY}/\d\d",
                rf"{_ORDINAL_DAY}(?: of |[ -]){_MONTH}(?:,?[ -]{_YEAR})?",
                rf"{_MONTH} (?:{_ORDINAL_DAY}(?:,? {_YEAR})?|{_YEAR})",
            ),
        )
    ),
}
