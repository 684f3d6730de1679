"""Lists tasks as a seed and the names of their faults and refusals. `scenario.py` spells one out.

A combination of faults and refusals belongs to one split, whatever the generator's seed.
"""

import difflib
import random
import re
import zlib
from collections.abc import Collection
from typing import Any

from treegym_sdk import Task, TaskError
from treegym_tau2_library.catalogue import PATRON_COUNT
from treegym_tau2_library.faults import FAULTS
from treegym_tau2_library.refusals import CLASHES, REFUSALS

MAX_FAULTS = 8
_SIZES = {"train": 2000, "test": 400}


def generate(split: str, generator_seed: int) -> list[Task]:
    """Every number of faults comes up once in each run of eight, so any prefix is a fair sample."""
    draw = random.Random(f"{split} {generator_seed}")
    tasks: list[Task] = []
    seen = set()
    while len(tasks) < _SIZES[split]:
        faults = sorted(draw.sample(list(FAULTS), len(tasks) % MAX_FAULTS + 1))
        allowed = [name for name in REFUSALS if CLASHES.get(name) not in faults]
        refusals = sorted(draw.sample(allowed, draw.choice([0, 0, 1, 1, 2])))
        combination, seed = " ".join(faults + refusals), draw.randrange(10**7)
        held_out = zlib.crc32(combination.encode()) % 4 == 0
        if held_out == (split == "test") and (combination, seed % PATRON_COUNT) not in seen:
            seen.add((combination, seed % PATRON_COUNT))
            tasks.append({"id": f"{split}-{len(tasks)}", **_task(seed, faults, refusals)})
    return tasks


def read_row(row: Task) -> Task:
    faults, refusals = _kinds(row, "faults", FAULTS), _kinds(row, "refusals", REFUSALS)
    if not 1 <= len(faults) <= MAX_FAULTS:
        raise TaskError(f"a task has 1 to {MAX_FAULTS} faults, not {len(faults)}", "faults")
    for refusal in refusals:
        if CLASHES.get(refusal) in faults:
            raise TaskError(f"{refusal} cannot go with the fault {CLASHES[refusal]}: drop one", "refusals")
    seed = str(row.get("seed") or 0).strip()
    if not re.fullmatch(r"[0-9]{1,18}", seed):
        raise TaskError(f"the seed must be a whole number from 0 up, not {seed!r:.40}", "seed")
    task = _task(int(seed), faults, refusals)
    own_tags = row["tags"] if isinstance(row.get("tags"), dict) else {}
    return row | task | {"tags": task["tags"] | own_tags}


def _task(seed: int, faults: list[str], refusals: list[str]) -> Task:
    matters = len(faults) + len(refusals)
    difficulty = "easy" if matters <= 3 else "medium" if matters <= 6 else "hard"
    tags = {"difficulty": difficulty, "faults": str(len(faults)), "refusals": str(len(refusals))}
    return {"seed": seed, "faults": faults, "refusals": refusals, "tags": tags}


def _kinds(row: Task, field: str, known: Collection[str]) -> list[str]:
    value: Any = row.get(field) or []
    names = (
        [str(name) for name in value] if isinstance(value, list) else re.findall(r"\w+", str(value).lower())
    )
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise TaskError(
                f"unknown kind {name!r:.40}. Did you mean {nearest}? Kinds: {', '.join(known)}", field
            )
        if names.count(name) > 1:
            raise TaskError(f"{name} is named twice: a task has each kind at most once", field)
    return sorted(names)
