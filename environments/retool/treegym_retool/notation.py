"""Brings the many ways to write an answer into one LaTeX spelling, without changing what it says."""

import re
import unicodedata

MAX_LENGTH = 1000
"""Longer answers are not read, which bounds the time of every pattern here."""

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho sigma sigma tau"
_GREEK += " upsilon phi chi psi omega"
_SYMBOLS = str.maketrans(
    dict.fromkeys("−‐–—", "-")
    | dict.fromkeys("⁄∕", "/")
    | dict.fromkeys("‘’′", "'")
    | dict.fromkeys("“”", '"')
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "∪": r"\cup "}
    | {"∅": r"\emptyset ", "~": " ", "。": "."}
)
_GREEK_LETTERS = {ord("α") + index: f"\\{name} " for index, name in enumerate(_GREEK.split())}
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_STYLE = re.compile(
    r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|underline|(?:text)?color\s*\{\w+\}(?=\{))\s*" + _GROUP
)
_TEXT = re.compile(r"\\text" + _GROUP)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<!\\)\\(?:[()\[\]]|!)|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
        (r"\\(?:displaystyle|textstyle|[lL]arge|rm|bf)(?![a-zA-Z])|\\color\s*\{\w+\}", ""),
        (r"\\q?quad(?![a-zA-Z])", "  "),
        (r"(?<!\\)\\[,;: ]", " "),
        (r"\\(?:text(?:rm|bf|it|sf|tt|normal)?|math(?:rm|it|sf|tt)|mbox|emph)\s*\{", r"\\text{"),
        (r"\\text\{\s*\}", " "),
        (r"\\text\{([ei])\}", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac\s*(\d)", r"\\frac{\1}"),
        (r"(\\frac\{\w+\})\s*(\d)", r"\1{\2}"),
        (r"√\s*(?:([\d.]+|[a-zA-Z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
        (r"∛ ?(\d+|[a-zA-Z])", r"\\sqrt[3]{\1}"),
        (r"√", r"\\sqrt"),
        (r"(?:\{\})?\^\s*(?:\\circ|\{\s*(?:\\circ|°)\s*\}|°)|\\(?:text)?degree", "°"),
        (r"\\([%&#])", r"\1"),
        (r"\\pounds|\\textsterling", "£"),
        (r"\\AA\b", "Å"),
        (r"^\{([\d.]+)\}(?=[°^ ])", r"\1"),
        (r"\\euro", "€"),
        (r"\\textdollar", r"\\$"),
        (r"(?<=\d)(?:\{,\}| )(?=\d{3}(?!\d))", ","),
        (r"(?<=\d)\{[,.]\}(?=\d)", "."),
        (r"\{([,:])\}", r"\1"),
        (r"\*\*", "^"),
        (r"\s+", " "),
    ]
]
_SHORT_WORDS = {"am", "an", "at", "go", "he", "if", "in", "is", "it", "no", "of", "on", "to", "up", "us"}


def tidy(text: str) -> str:
    """Unicode becomes LaTeX. Spacing, fonts, maths delimiters and a closing full stop are dropped."""
    text = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    # NFKC alone would make 22 of 2², and 11/2 of 1½.
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", _SUBSCRIPTS.sub(r"_{\g<0>}", text))
    text = _VULGAR_FRACTION.sub(lambda match: r"\frac{%s}{%s}" % tuple(_nfkc(match[0]).split("⁄")), text)  # noqa: UP031
    text = _nfkc(re.sub("[º˚]", "°", text)).translate(_SYMBOLS)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = re.sub(r"(?<![α-ωά-ώ])[α-ω](?![α-ωά-ώ])", lambda letter: letter[0].translate(_GREEK_LETTERS), text)
    text = re.sub(r"^(\*{1,2}|`)([^*`]+)\1", r"\2", text.strip())
    if len(re.findall(r"(?<!\\)\$", text)) > 1:  # one alone is a currency
        text = re.sub(r"(?<!\\)\$", "", text)
    for _ in range(4):
        text = _STYLE.sub(lambda match: f"  {match[1]}  " if "box" in match[0][:5] else match[1], text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub(r"(?<!\.)\.$", "", text.strip()).strip()
    braced = re.fullmatch(_GROUP, text)
    return braced[1].strip() if braced and "," not in text else text


def untext(text: str, mark: str = " ") -> str:
    """Tidy LaTeX with `mark` and the content in place of each `\\text{}`."""
    for _ in range(3):
        text = _TEXT.sub(lambda match: mark + match[1], text)
    return text.strip(mark + " ")


def squeeze(text: str) -> str:
    """Tidy LaTeX with no spaces, but for those that keep two numbers apart."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(untext(text).split()))


def is_word(letters: str) -> bool:
    """Whether letters side by side are a word such as `lemon`, and not a product such as `abc` or `mgh`."""
    letters = letters.lower()
    if len(letters) < 3 and letters.isascii():
        return letters in _SHORT_WORDS
    in_order = "".join(sorted(letters)) in ("abc", "abcd", "xyz", "uvw", "pqr", "ijk")
    return bool(re.search("[^b-df-hj-np-tv-xz]", letters)) and not in_order and "xy" not in letters[-3:]


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
