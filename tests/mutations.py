"""Random edits to the text of a job file."""

import re

VALUES = [
    *["0", "-1", "1e9", "1e999", "99999999999999999999", "0.5", ".nan", "true", "null", "''", "x"],
    *["[]", "{}", "[[1]]", "[1, 2, 3]", "{a: 1}", "*a", "&a [*a]", "!!python/none", "é\0", "y:1"],
]


def mutant(text, rng):
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    first, second = rng.randrange(len(lines)), rng.randrange(len(lines))
    words = list(re.finditer(r"[\w./-]+", lines[first]))
    start, end = rng.choice(words).span() if words else (0, 0)
    kind = rng.randrange(10)
    if kind == 0:
        del lines[first]
    elif kind == 1:
        lines.insert(second, lines[first])
    elif kind == 2:
        lines[first], lines[second] = lines[second], lines[first]
    elif kind == 3:
        at = rng.randrange(len(lines[first]))
        lines[first] = (
            lines[first][:at] + rng.choice(["", *"{}[]:,-\t '\"$"]) + lines[first][at + 1 :]
        )
    else:
        new = rng.choice(VALUES if kind < 8 else re.findall(r"[\w./-]+", "\n".join(lines)))
        lines[first] = lines[first][:start] + new + lines[first][end:]
    return "\n".join(lines)
