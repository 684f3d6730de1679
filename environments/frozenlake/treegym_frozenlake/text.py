"""All that the model reads, and how its reply becomes a move."""

import re

from treegym_sdk import Message, Task, system, user

MOVES = ("Left", "Down", "Right", "Up")
"""In the order of Gymnasium's action numbers."""

NOT_A_MOVE = "That was not a move, so you stay where you are. Reply Up, Down, Left or Right.\n"

# This wording spreads SmolLM2-135M's first token evenly over the four moves.
_SHORT_RULES = "Pick one word: Left, Up, Down, Right"
_FULL_RULES = """\
You are crossing a frozen lake. Reach the goal in at most {moves} moves, without falling into a hole.

On the map, P is you, G is the goal, O is a hole and _ is ice. A move into the edge leaves you in place.{slip}

Make one move a turn: Up, Down, Left or Right. You may think first. End your reply with the move \
between triple backticks, like this: ```Up```"""
_SLIP = " The ice is slippery: two times in three, you slide to one side of the way you chose."

_SYMBOLS = {"S": "_", "F": "_", "H": "O", "G": "G"}
_BLOCK = re.compile(r"```(?:text\n|plaintext\n)?(.*?)```", re.DOTALL)


def opening(task: Task, board: str, short: bool) -> list[Message]:
    if short:
        # An empty system message keeps a chat template from adding its own, which costs tokens.
        return [system(""), user(f"{_SHORT_RULES}\n{board}")]
    moves = min(task["env_max_steps"], task["agent_max_steps"])
    return [system(_FULL_RULES.format(moves=moves, slip=_SLIP if task["is_slippery"] else "")), user(board)]


def draw(desc: list[str], position: int) -> str:
    """The map, with a space before each cell so that tokenizers make a cell one token."""
    cells = [_SYMBOLS[cell] for cell in "".join(desc)]
    cells[position] = "P"
    width = len(desc[0])
    return "\n".join(" " + " ".join(cells[i : i + width]) for i in range(0, len(cells), width))


def parse_move(reply: str) -> int | None:
    """The action in the reply's last triple-backtick block, or in a reply that is only a move."""
    blocks = _BLOCK.findall(reply)
    name = (blocks[-1] if blocks else reply).strip().capitalize()
    return MOVES.index(name) if name in MOVES else None
