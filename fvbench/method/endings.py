"""Whether a reply that begins with an answer's text ends that answer there."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

_JOINED = re.compile(r".['’-]\w|\d[.,:/]\d")
_MAY_JOIN = re.compile(r".['’-]|\d[.,:/]")


def is_whole(reply: str, answer: str, longer: Collection[str]) -> bool | None:
    """None if it takes more of the reply to tell. `longer` are texts that must not follow."""
    if not reply.startswith(answer):
        return False
    rest = reply[len(answer) :].rstrip("\ufffd")  # which stands for part of a character
    if not rest:
        return None
    seam = answer[-1:] + rest
    if _is_in_word(rest[0]) or _JOINED.match(seam) or rest.startswith((*longer,)):
        return False
    if _MAY_JOIN.fullmatch(seam) or any(text.startswith(rest) for text in longer):
        return None
    return True


def continuations(answers: Collection[str], texts: Iterable[str]) -> dict[str, list[str]]:
    """By answer, what follows it in those texts that begin with it and a break between words."""
    found = defaultdict(list)
    for text in texts:
        for cut in range(1, len(text)):
            if not _is_in_word(text[cut]) and text[:cut] in answers:
                found[text[:cut]].append(text[cut:])
    return dict(found)


def _is_in_word(character: str) -> bool:
    """A letter, a digit, or a mark such as a vowel sign."""
    return unicodedata.category(character)[0] in "LMN"
