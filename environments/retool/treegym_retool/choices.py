"""Option letters, alone or with the option's text: `C`, `(c)`, `Option C`, `C. Copper`."""

import re

from treegym_retool.notation import squeeze, tidy, untext
from treegym_retool.units import changes_the_value

_CHOICE = re.compile(
    r"(?:the )?(?:(?:correct )?(?:option|choice|answer|letter)(?: is)? ?:? ?){0,2}"
    r"(?:[(\[] ?(?P<inside>[A-J]) ?[)\]]|(?P<bare>[A-J])(?![\w']))(?P<mark> ?[.:)]| -(?= ))? ?(?P<text>.*)",
    re.IGNORECASE,
)
_SEVERAL = re.compile(r"\(?[A-J]\)?(?:,? ?(?:and )?\(?[A-J]\)?)+")
_LABEL = re.compile(r"(?<![\w°\\^_}])(?:\([A-Ja-j]\)|(?<!\()[A-J][.:)] ?\S|[Oo]ption [A-J]\b)")
_ANOTHER_LETTER = re.compile(
    r"(?:^\(?|[,;/&] ?|\b(?:or|and|maybe|perhaps|possibly|else) )[A-Ja-j] ?(?:$|[,;/&.)]|(?:or|and|[A-J])\b)"
)


def reference_choice(reference: str, problem: str) -> tuple[str, str] | None:
    """The letter and any text, if a tidy reference is an option. `e` is a number, and `E. coli` a name."""
    if (letters := _several(reference)) and _lists_options(problem):
        return letters, ""
    if not (found := _match(reference)):
        return None
    letter = found["inside"] or found["bare"]
    if found["text"]:
        return (letter.upper(), found["text"]) if _lists_options(problem) and _is_labelled(found) else None
    is_option = letter.isupper() or found[0] != letter or _lists_options(problem)
    return (letter.upper(), "") if is_option else None


def chosen_letter(answer: str, problem: str) -> str | None:
    """The option that a tidy answer names. Several with no text, such as `C and A`, give `AC`."""
    if letters := _several(answer):
        return letters
    if not (found := _match(answer)):
        return None
    letter, text = (found["inside"] or found["bare"]).upper(), found["text"]
    if not text:
        return letter
    if _LABEL.search(text):
        return None
    if re.search(rf"{letter}[.:)\]]{re.escape(squeeze(text))}", squeeze(tidy(problem)), re.IGNORECASE):
        return letter  # the problem's own words, which may well be `A and B`
    if not _is_labelled(found):  # as `B is wrong` and `A red ball` are not
        sentence = letter in "AI" and text[0] != "("
        if sentence or not re.match(r"\(?\w", text) or any(map(changes_the_value, re.findall(r"\w+", text))):
            return None
    hedges = re.match(r"[,;/&]|(?:or|and|maybe)\b", text) or _ANOTHER_LETTER.search(text)
    return letter if not hedges or re.match("both|neither|only", text, re.IGNORECASE) else None


def _several(text: str) -> str:
    text = " ".join(untext(text).split())
    return "".join(sorted(re.findall("[A-J]", text))) if _SEVERAL.fullmatch(text) else ""


def _match(text: str) -> re.Match[str] | None:
    return _CHOICE.fullmatch(" ".join(untext(text).split()))


def _is_labelled(found: re.Match[str]) -> bool:
    return bool(found["inside"] or found["mark"])


def _lists_options(problem: str) -> bool:
    return all(re.search(rf"(?:^|[\s({{\[]){letter}[.:)\]]", problem, re.IGNORECASE) for letter in "AB")
