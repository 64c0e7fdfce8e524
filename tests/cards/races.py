"""Finds a compiler's fault in a kernel for Hopper: a write to a register that a running product has yet to read."""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+) ?(.*?)\s*;")
_MOST_GROUPS = 10


def overwritten_operands(sass: str) -> set[str]:
    """The offending instructions, on any path through what `cuobjdump -sass` printed."""
    code = _INSTRUCTION.findall(sass)
    index_of = {int(address, 16): index for index, (address, *_) in enumerate(code)}
    # A path is an instruction, and the left operands of each group of products under way. The last group is open.
    paths, seen, found = [(0, (frozenset(),))], set(), set()
    while paths:
        index, groups = path = paths.pop()
        if path in seen or index == len(code):
            continue
        seen.add(path)
        _, condition, operation, rest = code[index]
        operands = rest.split(", ")
        if "GMMA" in operation:
            if left := re.fullmatch(r"R(\d+)", operands[1]):
                groups = (*groups[:-1], groups[-1] | set(range(int(left[1]), int(left[1]) + 4)))
            if "gsb0" in operands:
                groups = (*groups, frozenset())[-_MOST_GROUPS:]
        elif operation.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif operation.startswith("BRA"):
            paths.append((index_of[int(operands[-1], 16)], groups))
        elif (target := re.fullmatch(r"R(\d+)", operands[0])) and any(int(target[1]) in group for group in groups):
            found.add(f"{operation} {rest}")
        if condition or len(operands) > 1 or operation not in ("BRA", "EXIT"):
            paths.append((index + 1, groups))
    return found
