"""Tells what people write around an address (a country, a speed, a verdict) from a login."""

import re
from functools import lru_cache

from gateway.config.lists.countries import country_code
from gateway.config.lists.fields import PROTOCOLS

# What a "type" may say instead of a protocol.
KINDS = frozenset(
    re.findall(
        r"\S+",
        """anonymous anonymity anon elite transparent high hia anm noa residential datacenter dc isp mobile
        static rotating sticky shared dedicated private public premium free ipv4 ipv6 auto""",
    )
)
# Labels that may be followed by a colon and a number, as a host is.
LABELS = frozenset(
    re.findall(
        r"\S+",
        """total count updated checked date time page port ports version latency speed ping uptime timeout
        country city status type protocol expires added last source note error code""",
    )
)
_VERDICTS = frozenset(
    re.findall(r"\S+", "ok yes no true false success good alive live working works fast slow unknown n/a")
)
_WORDS = KINDS | LABELS | _VERDICTS | PROTOCOLS.keys()

_SHAPES = re.compile(
    r"""
      [^\w]++ | [(\[<\#].*                    # => or a flag; (an aside)
    | [0-9.,]++ \s? (?i: ms | s | sec | % )   # 641ms
    | [0-9]{1,4} [./:-] [0-9][0-9./:TZ +-]*+  # a date, a time, an exit address
    | [0-9]{1,3} | [0-9]++[.):]               # a score, a row number
    | AS[0-9]++                               # a network
    | [A-Z]{2} -[A-Z] (?:-[A-Z])? !?          # country, anonymity and SSL, as in DE-H-S!
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def is_remark(field: str) -> bool:
    if not field or _SHAPES.fullmatch(field):
        return True
    if field[0].isupper() and country_code(field):
        return True
    label, colon, _ = field.lower().partition(":")
    return label in LABELS if colon else all(word in _WORDS for word in re.split(r"[ ,/]+", label))


def is_place(field: str) -> bool:
    """Whether it is spelled as the name of a town is."""
    return field.istitle() and re.sub(r"[ .,'-]", "", field).isalpha()
