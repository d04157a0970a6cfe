"""The uses of PyTorch's operators in cases.txt, by family, and their operands. PyTorch supplies the answers.

A case is a line of statements and then an expression. It reads the operands below by name, and has its own copy
of them. Floats are parameters, so every case is checked for its gradients too.
"""

from pathlib import Path

# Drawn from a normal distribution.
FLOATS = {
    "s": (), "v": (4,), "u": (3,), "x": (3, 4), "y": (3, 4), "m": (4, 5), "t": (2, 3, 4), "b": (2, 4, 3),
    "line": (2, 4, 7), "image": (2, 4, 5, 6), "cube": (1, 2, 4, 3, 5), "w1": (4, 2, 3), "w2": (4, 4, 2, 3),
    "w3": (3, 2, 2, 2, 2), "q": (2, 4, 3, 2), "k": (2, 2, 5, 2), "val": (2, 2, 5, 3), "grid": (2, 3, 2, 2),
    "rows": (4, 8), "experts": (3, 8, 8),
}  # fmt: skip
GIVEN = {
    "kinks": [-3.0, -1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 1.0, 2.5, 3.0, 6.0, 30.0],
    "unit": [-0.9, -0.3, 0.0, 1e-4, 0.8],
    "n": [[-7, -1, 0, 5], [9, 2, -4, 3], [6, 6, 1, -8]],
    "i": [2, 0, 2],
    "j": [[3, 0], [1, 1], [2, 3]],
    "perm": [[3, 0], [1, 2]],
    "labels": [1, -100, 3],
    "mask": [[True, False, True, True], [False, False, False, False], [False, True, True, False]],
}

_FAMILIES = (text.splitlines() for text in Path(__file__).with_name("cases.txt").read_text().split("\n\n"))
CASES = {heading.removeprefix("# "): cases for heading, *cases in _FAMILIES}
