"""Each kind of reference: a change of notation wins, and a change of value loses."""

import asyncio
import json
import random
from fractions import Fraction

import pytest

import treegym

# A reference, then the answers that win, then those that lose. ` | ` is between answers.
NUMBERS = r"""
6.1e23 :: 6.1 \times 10^{23} | 6.1×10²³ | 61 \cdot 10^{22} | 6.1E+23 | 6.1 x 10^23 :: 6.1e22 | 6.1 | 6.1e + 2
7e4 :: 70000 | 70{,}000 | 70\,000 | 70 thousand :: 8e4 | 7 | 28e
2.5e-3 :: 0.0025 | .0025 | \frac{1}{400} | 0.25\% :: 0.0026 | 2.5e3
70000 :: 7e4 :: 7e-4 | 7e999999999 | 7 \times 10^{99999999}
9.2e11 :: 9.2e+11 | 9.2 \times 10^{11} \, \mathrm{erg\,s^{-1}} :: 9.2
4e9 :: 4 \text{ billion} :: 6e6
1e-30 :: 10^{-30} :: 1e-31 | 0 | -1e-30
0.0000003 :: 3e-7 :: 0.0000004 | 0
0.3 :: 0.30000000000000004 | 0{,}3 | 0.300 :: 0.3000001 | 0.1 + 0.2
60 :: 60° | 60^\circ | 60^{\circ} | 60º | 60 \text{ degrees} | 60th | \angle A = 60° :: 60' | 60! | 6°
60^\circ :: 60 | 60 degrees :: 60 \text{ rad} | 60\%
0.5 :: ½ | 1/2 | \dfrac12 | 50\% | \tfrac{1}{2} :: \frac{617}{1234} | 0.5000001 | 1 - 0.5
1.5 :: 1½ | 1\frac{1}{2} | 1 1/2 | 3:2 :: 11/2 | 1\frac{2}{2}
-\frac{5}{6} :: \frac{-5}{6} | −5/6 | -\frac{10}{12} | -0.8\overline{3} | -0.833333 :: \frac56 | -0.83 | --5/6
\frac{5}{6} :: \frac{5}{6} \approx 0.83 | \frac12 + \frac13 = \frac56 ::
\frac{5}{6} :: :: \frac12 + \frac13 | \frac56 \approx 18
18 :: £18 | €18 | 18€ | \pounds 18 | \$18.00 | $18$ | \text{\$18} | \textbf{18} | \mathbf{18} | 18. :: \$-18
18 :: 18 m | 18\text{ km/h} | 18 \text{ square feet} | 18cm² ::
18 :: 18\% | 18 times | １８ | ١٨ | \color{red}{18} ::
18 :: 9 + 9 = 18 | x_1 = 18 | \approx 18 | \boxed{18} | \text{The answer is 18} :: 17, \boxed{18} | 18 = 17
18 :: :: 9 + 9 | \frac{36}{2} | 36/2 | 18/1 | \sqrt{324} | 2(9) | 18^1 | \binom{18}{1} | 1 8 | 1\text{8} | 1⁸
18 :: :: x \ne 18 | x >= 18 | x != 18 | x < 18 | x = 17, x = 18 | x = 17 \quad x = 18 | 17 or x = 18 | \pm 18
18 :: :: 18x | 18 x | 18\pi | 18 pi | 18i
18 :: :: 18\text{k} | 18 squared | 18 factorial | 18 nineteen | 18-19 | 18_9
18 :: :: \phantom{18} | \cancel{18} | \text{} | \,
18 :: :: not 18 | 18 \text{ is wrong} | 18 \text{ and a half} | 1/0
12 :: \text{Total: } 12 | \sim 12 | (12) | 12 \text{ days to go} | 12 M_\odot :: (11, 12)
22 :: :: 2² | 2₂
8 :: 8 \text{ apples} :: 8 \text{ million} | 8 millionths | 8 dozen | 8t
\$18 :: 18 | 18 dollars :: £18 | 18 cents
9\% :: 9 | 0.09 | 9 percent :: 0.09\% | 900\%
5 \text{ cm} :: 5 | 5cm | 5 centimetres :: 5 \text{ km} | 5 \text{ cm}^2 | 5 \text{ cm/s}
9.8 m/s^2 :: 9.8 \text{ m/s}^2 :: 9.8 \text{ m/s}
9.8 \text{ m/s}^2 :: 9.8\,\mathrm{m\,s^{-2}} | 9.8 meters per second squared :: 9.8 \text{ m/s}
5 apples :: 5 | 5 red apples :: 5 oranges
x = 5 :: 5 | x = 5.0 :: y = 5 | 2x = 5
"""
EXPRESSIONS = r"""
\frac{1}{3^{60}} :: 3^{-60} | 2.35898 \times 10^{-29} :: \frac{1}{3^{61}} | 0 | 0.000000
\frac{1}{40!} :: \frac{41}{41!} :: \frac{1}{41!}
e^{-200} :: \frac{1}{e^{200}} :: e^{-201} | 0
2^{300} :: 4^{150} :: 2^{300} + 1 | 2.03704e90
7t :: 7 t | t \cdot 7 :: 7 | 7s | 7T
\frac{3}{4}h :: 0.75h | \frac{3h}{4} :: \frac{3}{4}
2\sqrt{3} :: \sqrt{12} | 2√3 | 2*sqrt(3) | 3.464102 | 2\sqrt3 \text{ cm} | 2\sqrt{3} \approx 3.46 :: 3.46
2\sqrt{3} :: :: 2\sqrt{3} \approx 18 | 2\sqrt{3} \text{ or } 3 | \pm 2\sqrt{3} | 2\sqrt{3} ) 5 | x > 2\sqrt{3}
2\sqrt{3} :: :: \infty | \frac{0}{0} | \infty - \infty | x | \sin(10^{500}) | \mathbb{R} | (-\infty, \infty)
4\pi \text{ cm}^2 :: 4π | 4 pi | 4\pi \text{ square cm} :: 4\pi \text{ m}^2 | 4 | 4\pi \text{ million}
ad - bc :: da - cb :: bc - ad
\frac{dy}{dx} :: :: 0
\sin 20^\circ :: \cos(70°) | \sin(\pi/9) :: \sin 20
\frac{\pi}{4} :: :: \int_0^1 \frac{1}{1 + x^2} dx
f(x) = x^2 :: y = x^2 :: x^3
\mathbb{R} :: (-\infty, \infty) :: (0, \infty)
6x :: 2(3)x :: 5x
x(x+1) :: x^2 + x | x² + x | x**2 + x :: x^2 + 1 | y^2 + y
2ab - 1 :: -1 + 2ba :: 2ab
|x| :: \sqrt{x^2} :: x
2\ln x :: \ln(x^2) :: \ln x
3 + 4i :: 4i + 3 | (2 + i)^2 :: 3 - 4i
y = 2x + 1 :: 2x + 1 | 2x - y + 1 = 0 :: y = 2x | z = 2x + 1 | 0 = 0 | x = x
x^2 + y^2 = 4 :: 2y^2 = 8 - 2x^2 :: 4 | x^2 + y^2 = 5
x > 2 :: 2 < x | (2, \infty) | x \in (2, \infty) :: x \ge 2 | x < 2 | -x > -2 | 2
[1, 2) :: \left[1, 2\right) | 1 \le x < 2 :: (1, 2) | [1, 2] | 1, 2
(-\infty, 0) \cup (1, \infty) :: (1, ∞) ∪ (-∞, 0) | x < 0 \text{ or } x > 1 :: (-\infty, 0] \cup (1, \infty)
(1, 2) :: 1, 2 | (x, y) = (1, 2) | (1.0, \frac42) :: (2, 1) | (1, 2, 3)
(3, 1e-20) :: (3, 10^{-20}) :: (3, 1e-21) | (3, 0)
1, 2, 3 :: 3, 1, 2 | \{1, 2, 3\} | 1, 2, \text{ and } 3 :: 1, 2 | 1, 2, 3, 4 | 1, 2, 3, \ldots | 1, 1, 2, 3
1 \pm \sqrt{2} :: 1 - \sqrt2, 1 + \sqrt2 | x = 1 ± √2 :: 1 + \sqrt{2}
x = 1, y = 2 :: y = 2, x = 1 :: x = 2, y = 1
\begin{pmatrix} 1 \\ 1/2 \end{pmatrix} :: \begin{bmatrix}1\\0.5\end{bmatrix} | (1, 0.5) :: (0.5, 1)
\infty :: +\infty | infinity :: -\infty | 10^{100}
1:2:3 :: 1 : 2 : 3 :: 1:3:2
"""
CHOICES = r"""
C :: \text{(C)} | \text{C. Copper} | C: copper | C. 48 | c | C) | [C] | \textbf{(C) } 48 | \mathrm{C} | Ｃ ::
C :: Option C | \text{The answer is C} | C \text{ (copper)} | C - copper | C. Vitamin D | C. Both A and B ::
C :: :: \text{A. Iron} | Copper | CD | C, D | C/D
C :: :: C D | (C)(D) | C. or D | C. 48 D. 49 | \text{not C} | C + 1
B :: :: B \text{ and C and D} | B \text{ or } C | \text{B. iron or C} | \text{B. x, C. y} | \text{B is wrong}
I :: \text{I} | (i) :: \text{I don't know} | \sqrt{-1}
A :: A. A red ball :: \text{A red ball} | \text{A, B, C, D}
E :: \text{E} :: 2.718282
\text{(D)} :: D :: A
"""
TEXTS = r"""
lemon :: Lemon | \text{lemon} | \textbf{LEMON}. | "lemon" | a lemon :: melon | lemons | lemon, melon | lеmon
no :: \text{No} :: on | not
\text{New York} :: new york | \text{New}\ \text{York} :: York New
NaCl :: \mathrm{NaCl} :: ClNa
H2O :: H_2O | H₂O | \text{H}_{2}\text{O} :: HO2
E. coli :: \textit{E. coli} :: E
北京 :: \text{北京} :: 京北
341_7 :: 341_{7} | 341₇ | 341 \text{ (base 7)} :: 341_5 | 341 | 342_7
6:15 \text{ p.m.} :: 6:15 PM | \text{06:15pm} | 18:15 :: 6:15 \text{ a.m.} | 6:15 | 2:05 \text{ p.m.}
6 p.m. :: 6:00 PM :: 6 a.m.
6:30 :: 06:30 | 6{:}30 :: 3:15 | 0.2 | \frac{1}{5}
2020-03-04 :: \text{2020-03-04} :: 2020-04-03 | 2013
"""


@pytest.fixture(scope="module")
def env():
    with treegym.make("retool", runtime="inline") as env:
        yield env


@pytest.fixture(scope="module")
def wins(env):
    """The grader with no episode around it, for thousands of answers. `env` has made it importable."""
    from treegym_retool import answers, grading

    def wins(reference, answer, problem="?"):
        found = answers.final_answer(f"So it is $\\boxed{{{answer}}}$.")
        return found is not None and run(grading.grade({"problem": problem, "answer": reference}, found, 5))

    with asyncio.Runner() as runner:
        run = runner.run
        yield wins


def misgraded(wins, reference, right, wrong):
    return [(reference, answer, "lost") for answer in right if not wins(reference, answer)] + [
        (reference, answer, "won") for answer in wrong if wins(reference, answer)
    ]


@pytest.mark.parametrize(
    "table",
    [NUMBERS, pytest.param(EXPRESSIONS, marks=pytest.mark.slow), CHOICES, TEXTS],
    ids=["number", "expression", "choice", "text"],
)
def test_known_answers(wins, table):
    errors = []
    for line in table.strip().splitlines():
        reference, *sides = (part.strip() for part in line.split("::"))
        errors += misgraded(wins, reference, *(side.split(" | ") if side else [] for side in sides))
    assert not errors, "\n".join("   ".join(error) for error in errors)


@pytest.mark.parametrize(
    ("problem", "reference", "right", "wrong"),
    [
        ("How much, in millions?", "8", "8 million", "8 billion"),
        ("How many dozens of eggs?", "7", "7 dozen", "7 hundred"),
        ("Write it in base $7$.", "341_7", "341", "341_5"),
        ("Write it in base 7.", "341", "341_7", "341_5"),
        ("Which? A. Iron B. Tin C. Copper", "C. Copper", "copper", "A. Iron B. Tin C. Copper"),
        ("Which? A. Iron B. Tin C. Copper", "AC", "C and A", "A, B, C"),
        ("Which? (A) Iron (B) Tin (C) A or B", "c", "(C) A or B", "(C) A or D"),
    ],
)
def test_the_problem_settles_what_the_reference_leaves_out(wins, problem, reference, right, wrong):
    assert wins(reference, right, problem) and not wins(reference, wrong, problem)


def notations(value):
    """Ways to write a decimal number, which is given as text."""
    whole, _, places = value.lstrip("-").partition(".")
    sign, digits = "-" * value.startswith("-"), (whole + places).lstrip("0") or "0"
    mantissa, power = f"{sign}{digits[0]}.{digits[1:]}0", len(digits) - len(places) - 1
    grouped = f"{sign}{int(whole):,}.{places}0"
    forms = [
        value,
        grouped,
        grouped.replace(",", "{,}"),
        grouped.replace(",", r"\,"),
        value.replace("-", "−"),
    ]
    forms += [f"{mantissa}e{power}", f"{mantissa}E{power:+03}", rf"{mantissa} \times 10^{{{power}}}"]
    forms += [f"{mantissa}×10{str(power).translate(str.maketrans('-0123456789', '⁻⁰¹²³⁴⁵⁶⁷⁸⁹'))}"]
    if (ratio := Fraction(value)).denominator > 1:
        forms += [str(ratio), rf"\dfrac{{{ratio.numerator}}}{{{ratio.denominator}}}"]
    return forms


AROUND_A_NUMBER = [
    "{}",
    r"\${}",
    "£{}",
    "{}°",
    r"{} \text{{ cm}}^2",
    "{} eggs",
    "n = {}",
    r"\mathbf{{{}}}",
    "{}.",
]


def number_case(rng, value):
    whole, _, places = value.lstrip("-").partition(".")
    others = [f"{value}{'' if places else '.'}{'0' * rng.randrange(3)}1", "7" + whole + "." + places]
    if Fraction(value):
        others += [value[1:] if value[0] == "-" else f"-{value}"]
    right = [rng.choice(AROUND_A_NUMBER).format(form) for form in notations(value)]
    wrong = [rng.choice(AROUND_A_NUMBER).format(rng.choice(notations(other))) for other in others]
    wrong += [f"{value} + 0", rf"{value} \text{{ or }} {others[0]}", f"{others[0]}, {value}", f"{value}t"]
    return rng.choice(notations(value)), right, wrong


def generated_number(rng):
    digits, places = str(rng.randrange(1, 10 ** rng.randint(1, 10))), rng.choice([0, 0, 1, 3, 12, 40])
    digits = digits.zfill(places + 1) if places else digits + "0" * rng.choice([0, 2, 25])
    return number_case(
        rng, rng.choice(["", "-"]) + (f"{digits[:-places]}.{digits[-places:]}" if places else digits)
    )


def generated_expression(rng):
    a, b = rng.sample(range(2, 60), 2)
    forms = rng.choice(
        [
            lambda a, b: [f"(x + {a})(x - {b})", f"x^2 + ({a - b})x - {a * b}"],
            lambda a, b: [rf"{a}\sqrt{{{b}t}}", rf"\sqrt{{{a * a * b} t}}"],
            lambda a, b: [rf"\frac{{{b}}}{{7^{{{a + 40}}}}}", rf"{b} \cdot 7^{{-{a + 40}}}"],
            lambda a, b: [rf"\frac{{{a}\pi}}{{{b}}}", f"{a}π/{b}"],
            lambda a, b: [rf"\left({a}, \frac{{1}}{{{b + 30}!}}\right)", f"({a}.0, 1/{b + 30}!)"],
            lambda a, b: [f"y = {a}x + {b}", f"{a}x - y = -{b}"],
            lambda a, b: [f"-{a}, {b}", rf"\{{{b}, -{a}\}}"],
        ]
    )
    reference, other = rng.sample(forms(a, b), 2)
    return reference, [other], [rng.choice(forms(a + 1, b)), rng.choice(forms(a, b + 1))]


def generated_choice(rng):
    letter, other = rng.sample("ABCDEFGHIJ", 2)
    forms = ["{}", "({})", r"\text{{{}}}", r"\textbf{{({})}}", "{}.", "{})"]
    longer = [*forms, r"\text{{{}. Copper}}", "{}: 48", r"({})\ \frac{{1}}{{2}}", "Option {}"]
    wrong = [form.format(other) for form in longer]
    wrong += [
        rng.choice(longer).format(letter) + joiner + other for joiner in (", ", " or ", r" \text{ and } ")
    ]
    return rng.choice(forms).format(letter), [form.format(letter) for form in longer], wrong


def generated_text(rng):
    word = "".join(rng.choice("bdfgklmnprst") + rng.choice("aeiou") for _ in range(rng.randint(2, 4)))
    hour, minute, base = rng.randint(1, 11), rng.randint(10, 58), rng.randint(5, 9)
    forms, right, changes = rng.choice(
        [
            (
                ["{}", r"\text{{{}}}", r"\textbf{{{}}}."],
                [word],
                [[word[::-1]], [word[1:]], [f"{word} or not"]],
            ),
            (
                ["{0}:{1} {2}m", r"{0}:{1} \text{{ {2}.m.}}", "{0:02}:{1}{2}M"],
                [hour, minute, "p"],
                [[hour, minute, "a"], [hour + 1, minute, "p"], [hour, minute + 1, "p"]],
            ),
            (["{}_{}", "{}_{{{}}}", "({})_{}"], [hour * 100, base], [[hour * 100, base - 1], [hour, base]]),
        ]
    )
    wrong = [form.format(*change) for form in forms for change in changes]
    return rng.choice(forms).format(*right), [form.format(*right) for form in forms], wrong


@pytest.mark.parametrize(
    ("generate", "count"),
    [
        (generated_number, 100),
        (generated_choice, 100),
        (generated_text, 200),
        (generated_expression, 4),
        pytest.param(generated_expression, 60, marks=pytest.mark.slow),
    ],
)
def test_generated_references(wins, generate, count):
    rng = random.Random(count)
    assert [error for _ in range(count) for error in misgraded(wins, *generate(rng))] == []


@pytest.mark.parametrize(
    "name", ["gsm8k/test.jsonl", "aime/AIME24.jsonl", "aime/AIME25.jsonl", "q20/q20_nouns.csv"]
)
def test_published_references(wins, shared_data, name):
    rng, lines, errors = random.Random(name), (shared_data / name).read_text().splitlines(), []
    if name.endswith(".csv"):
        nouns = [line.partition(",")[0] for line in lines[1:]]
        for noun, other in zip(nouns, nouns[1:] + nouns[:1], strict=True):
            swapped = noun[1] + noun[0] + noun[2:]
            errors += misgraded(wins, noun, [noun.upper(), rf"\text{{{noun.lower()}}}."], [other, swapped])
    else:
        rows = map(json.loads, lines)
        for reference in sorted(
            {(row.get("output") or row["answer"]).rpartition("#")[2].strip() for row in rows}
        ):
            errors += misgraded(wins, reference, *number_case(rng, str(int(reference.replace(",", ""))))[1:])
    assert errors == []


@pytest.mark.parametrize(
    "unit", ["{", "\\text{", "\\mathbf{", "1", "1,", "1 ", "a ", "(", "=", "²", "1 ab", "C. "]
)
def test_no_repetition_wins_or_breaks_the_grader(wins, unit):
    for reference in ("18", "C", "lemon", "6:30"):
        for answer in (unit * (990 // len(unit)), unit * 120 + "}" * 120 * ("{" in unit)):
            assert not wins(reference, answer)
