#!/usr/bin/python3
"""Checks the direction of the #include lines under src/. Usage: scripts/includes.py [SOURCE_DIRECTORY]"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. A folder may include its own headers and those of the layers below it.
SHARED_LAYERS = [["util"], ["nvidia", "ledger"], ["config"], ["hami"], ["quota"]]
# The library and the command each build on the shared layers, and know nothing of each other.
LIBRARY_LAYERS = [["lib/runtime"], ["lib/memory", "lib/compute"],
                  ["lib/priority", "lib/suspend", "lib/hami_sync"], ["lib/hooks"]]
COMMAND_LAYERS = [["node"], ["cli"], ["cli/cmd"]]

# Headers that only the given folder may include. None stands for no file at all.
PRIVATE = {"ledger/format.h": "ledger", "nvidia/rm_abi.h": "nvidia", "cli/cmd": None}

STACKS = [SHARED_LAYERS + LIBRARY_LAYERS, SHARED_LAYERS + COMMAND_LAYERS]
PARTS = {part for stack in STACKS for layer in stack for part in layer}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def is_within(path: str, part: str) -> bool:
    return path == part or path.startswith((part + "/", part + "."))


def part_of(path: str) -> str | None:
    matches = [part for part in PARTS if is_within(path, part)]
    return max(matches) if matches else None  # cli/cmd sorts after cli


def parts_below(part: str) -> set[str]:
    return {lower for stack in STACKS for height, layer in enumerate(stack) if part in layer
            for below in stack[:height] for lower in below}


def objection(part: str, header: str) -> str | None:
    for private, owner in PRIVATE.items():
        if is_within(header, private) and part != owner:
            return f"only {owner} may include {header}" if owner else f"nothing may include {header}"
    if part_of(header) not in parts_below(part) | {part}:
        return f"{part} may not include {header}"
    return None


def violations(source: Path) -> Iterator[str]:
    for file in sorted(source.rglob("*")):
        if file.suffix not in (".c", ".h", ".S", ".def"):
            continue
        part = part_of(str(file.relative_to(source)))
        if part is None:
            yield f"{file}: is in no layer; add its folder to scripts/includes.py"
            continue
        for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            found = [base / match[1] for base in (file.parent, source) if (base / match[1]).is_file()]
            if found and (reason := objection(part, os.path.relpath(found[0], source))):
                yield f"{file}:{number}: {reason}"


def main() -> int:
    source = Path(sys.argv[1] if len(sys.argv) > 1 else os.path.relpath(Path(__file__).parents[1] / "src"))
    problems = list(violations(source)) if source.is_dir() else [f"{source}: is not a directory"]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
