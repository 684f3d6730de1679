"""Generated problems that need computation, each with code that solves it.

A kind works out its answer here and never runs its code, so a winning oracle shows that the two agree.
The split follows from a problem's text alone, so no choice of options puts one problem in both.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from treegym_sdk import Task


class Problem(NamedTuple):
    text: str
    code: str
    answer: int


def generate(split: str, difficulty: str, count: int) -> Iterator[Task]:
    """Distinct problems, with the levels and their kinds in turn."""
    rng = Random(f"{split} {difficulty}")
    levels = list(KINDS) if difficulty == "all" else [difficulty]
    turns = {level: itertools.cycle(KINDS[level]) for level in levels}
    seen: set[str] = set()
    for level in itertools.cycle(levels):
        if len(seen) == count:
            return
        kind = next(turns[level])
        for _ in range(50):  # a kind that has run out of problems loses its turn
            problem = kind(rng)
            digest = _digest(problem.text)
            name = f"{kind.__name__}-{digest[1:6].hex()}"
            if name not in seen and split == ("test" if digest[0] % 2 else "train"):
                seen.add(name)
                yield {
                    "id": name,
                    "problem": problem.text,
                    "answer": str(problem.answer),
                    "oracle_code": problem.code,
                    "tags": {"difficulty": level, "kind": kind.__name__},
                }
                break


def is_generated(task: Task) -> bool:
    """Whether a task is one of these, which its id tells, wherever it was read from."""
    return str(task.get("id")).endswith(f"-{_digest(task['problem'])[1:6].hex()}")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


# Easy: one short expression, whose numbers are all in the problem.


def product(rng: Random) -> Problem:
    a, b = rng.randint(102, 999), rng.randint(12, 999)
    wording = rng.choice(
        ["What is {} times {}?", "Find the product of {} and {}.", "How many pens are in {} boxes of {}?"]
    )
    return Problem(wording.format(a, b), f"{a} * {b}", a * b)


def total(rng: Random) -> Problem:
    a, b, c = (rng.randint(100, 9999) for _ in range(3))
    wording = rng.choice(["Add {}, {} and {}.", "What is the sum of {}, {} and {}?"])
    return Problem(wording.format(a, b, c), f"{a} + {b} + {c}", a + b + c)


def difference(rng: Random) -> Problem:
    a, b = rng.randint(10_000, 99_999), rng.randint(1000, 9999)
    wording = rng.choice(["What is {0} minus {1}?", "Subtract {1} from {0}."])
    return Problem(wording.format(a, b), f"{a} - {b}", a - b)


def quotient(rng: Random) -> Problem:
    b, answer = rng.randint(12, 99), rng.randint(102, 999)
    wording = rng.choice(["What is {0} divided by {1}?", "How many times does {1} go into {0}?"])
    return Problem(wording.format(b * answer, b), f"{b * answer} // {b}", answer)


def remainder(rng: Random) -> Problem:
    a, b = rng.randint(10_000, 99_999), rng.randint(102, 999)
    wording = rng.choice(["What is {} mod {}?", "Find the remainder when {} is divided by {}."])
    return Problem(wording.format(a, b), f"{a} % {b}", a % b)


def power(rng: Random) -> Problem:
    a, (n, name) = rng.randint(102, 999), rng.choice([(2, "square"), (3, "cube")])
    wording = rng.choice(["What is {a} to the power {n}?", "Find the {name} of {a}.", "What is {a} {name}d?"])
    return Problem(wording.format(a=a, n=n, name=name), f"{a} ** {n}", a**n)


# Medium: a library function, or one loop.


def common_multiple(rng: Random) -> Problem:
    shared = rng.randint(6, 99)
    a, b = (shared * factor for factor in rng.sample(range(11, 999), 2))
    text = f"Find the least common multiple of {a} and {b}."
    return Problem(text, f"import math\nmath.lcm({a}, {b})", a * b // math.gcd(a, b))


def modular_power(rng: Random) -> Problem:
    a, n, m = rng.randint(2, 99), rng.randint(100, 999), rng.randint(1000, 9999)
    return Problem(f"Find the remainder when {a}^{n} is divided by {m}.", f"pow({a}, {n}, {m})", a**n % m)


def committees(rng: Random) -> Problem:
    n, k = rng.randint(25, 400), rng.randint(4, 9)
    text = f"In how many ways can a committee of {k} be chosen from {n} people?"
    return Problem(text, f"import math\nmath.comb({n}, {k})", math.perm(n, k) // math.factorial(k))


def digit_sum(rng: Random) -> Problem:
    a, n = rng.randint(1, 9) * 10 + rng.randint(1, 9), rng.randint(20, 99)
    code = f"sum(int(digit) for digit in str({a} ** {n}))"
    return Problem(f"What is the sum of the digits of {a}^{n}?", code, sum(map(int, str(a**n))))


def multiples(rng: Random) -> Problem:
    n, (a, b) = rng.randint(1000, 99_999), sorted(rng.sample(range(3, 40), 2))
    text = f"Find the sum of the positive integers up to {n} that are divisible by {a} or by {b}."
    code = f"sum(k for k in range(1, {n} + 1) if k % {a} == 0 or k % {b} == 0)"
    sums = [step * math.comb(n // step + 1, 2) for step in (a, b, math.lcm(a, b))]
    return Problem(text, code, sums[0] + sums[1] - sums[2])


def divisor_sum(rng: Random) -> Problem:
    exponents = {prime: rng.randint(1, 4) for prime in rng.sample([2, 3, 5, 7, 11, 13, 17, 19, 23], 3)}
    n = math.prod(prime**e for prime, e in exponents.items())
    answer = math.prod((prime ** (e + 1) - 1) // (prime - 1) for prime, e in exponents.items())
    code = f"import sympy\nsum(sympy.divisors({n}))"
    return Problem(f"What is the sum of all the positive divisors of {n}?", code, answer)


# Hard: a short program.


def recurrence(rng: Random) -> Problem:
    first, second, p, q = (rng.randint(2, 9) for _ in range(4))
    n, m = rng.randint(30, 90), rng.randint(1000, 9999)
    text = (
        f"A sequence has a(1) = {first}, a(2) = {second} and a(n) = {p} a(n-1) + {q} a(n-2). "
        f"Find the remainder when a({n}) is divided by {m}."
    )
    code = f"a, b = {first}, {second}\nfor _ in range({n} - 1):\n    a, b = b, {p} * b + {q} * a\na % {m}"
    for _ in range(n - 2):
        first, second = second, (p * second + q * first) % m
    return Problem(text, code, second)


def coin_change(rng: Random) -> Problem:
    coins, amount = [1, *sorted(rng.sample(range(2, 30), 3))], rng.randint(60, 200)
    text = (
        "Coins are worth {}, {}, {} and {} cents. In how many ways can {} cents be paid, "
        "if the order of the coins does not matter?"
    ).format(*coins, amount)
    code = (
        f"ways = [1] + [0] * {amount}\nfor coin in {coins}:\n    for n in range(coin, {amount} + 1):\n"
        f"        ways[n] += ways[n - coin]\nways[{amount}]"
    )
    rests = (rest for left in range(amount, -1, -coins[3]) for rest in range(left, -1, -coins[2]))
    return Problem(text, code, sum(rest // coins[1] + 1 for rest in rests))


def dice(rng: Random) -> Problem:
    n, sides = rng.randint(5, 14), rng.choice([4, 6, 8, 10, 12, 20])
    goal = rng.randint(n + 5, n * sides - 5)
    text = f"A die with faces 1 to {sides} is rolled {n} times. How many sequences of rolls add up to {goal}?"
    code = (
        f"ways = [1] + [0] * {goal}\nfor _ in range({n}):\n"
        f"    ways = [sum(ways[max(0, t - {sides}):t]) for t in range({goal} + 1)]\nways[{goal}]"
    )
    too_high = range((goal - n) // sides + 1)
    answer = sum((-1) ** k * math.comb(n, k) * math.comb(goal - sides * k - 1, n - 1) for k in too_high)
    return Problem(text, code, answer)


def lattice_points(rng: Random) -> Problem:
    k, n = rng.randint(2, 9), rng.randint(500, 9999)
    text = f"How many pairs of integers (x, y) satisfy x^2 + {k}y^2 <= {n}?"
    code = (
        f"r = int({n} ** 0.5) + 1\n"
        f"sum(x * x + {k} * y * y <= {n} for x in range(-r, r + 1) for y in range(-r, r + 1))"
    )
    top = math.isqrt(n // k)
    return Problem(text, code, sum(2 * math.isqrt(n - k * y * y) + 1 for y in range(-top, top + 1)))


def collatz(rng: Random) -> Problem:
    start = rng.randint(1000, 999_999)
    text = (
        f"Start from {start}. At each step, halve the number if it is even, and otherwise triple it and "
        "add 1. How many steps does it take to reach 1?"
    )
    code = (
        f"n, steps = {start}, 0\nwhile n != 1:\n    n = 3 * n + 1 if n % 2 else n // 2\n    steps += 1\nsteps"
    )
    n, steps = start, 0
    while n != 1:
        n, steps = ((3 * n + 1) // 2, steps + 2) if n % 2 else (n // 2, steps + 1)
    return Problem(text, code, steps)


KINDS: dict[str, list[Callable[[Random], Problem]]] = {
    "easy": [product, total, difference, quotient, remainder, power],
    "medium": [common_multiple, modular_power, committees, digit_sum, multiples, divisor_sum],
    "hard": [recurrence, coin_change, dice, lattice_points, collatz],
}
