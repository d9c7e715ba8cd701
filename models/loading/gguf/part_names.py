"""The names of the parts that a model may be split into."""

import re

# llama.cpp's tools name the parts so, and find them by their names.
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Returns the names of all the parts, from that of any."""
    if not (match := PART.search(name)) or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    before, after = name[: match.start(1)], name[match.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, int(match[2]) + 1)]
