"""Counts what a compiled program will do, from its HLO text."""

import collections
import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
_ARRAY = re.compile(r"(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-[\w-]+?|reduce-scatter|collective-\w+)(?:-start)?")
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}


class Instruction(NamedTuple):
    """One line of a computation."""

    name: str
    """The name of its result."""
    nbytes: int
    """The size of its result."""
    opcode: str
    """Its operation, such as `fusion`."""
    operands: list[str]
    """The names of its arguments."""
    attributes: str
    """The rest of the line."""

    def called(self, role: str) -> list[str]:
        """Returns the computations that an attribute, such as `body`, names."""
        found = re.search(rf"\b{role}=(%[\w.-]+|\{{.*?\}})", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


Computation = dict[str, Instruction]
Counts = collections.Counter[str]


def count(text: str) -> Counts:
    """Counts one call's `kernels`, `bytes`, `host_waits` and collectives, such as `all-reduce`.

    Bytes are each kernel's operands and results, as if no cache held any. A loop counts once for
    each turn. A branch, or a loop of unknown length, makes a GPU wait for the host; of a branch the
    cheapest side counts, and of such a loop one turn.
    """
    computations: dict[str, Computation] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.fullmatch(line):
            name, kind, opcode, arguments, attributes = found.groups("")
            operands = re.findall(r"%([\w.-]+)", arguments)
            current[name] = Instruction(name, _nbytes(kind), opcode, operands, attributes)
    return _count("ENTRY", computations)


def is_collective(name: str) -> bool:
    return _COLLECTIVE.fullmatch(name) is not None


def _nbytes(kind: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(length) for length in shape.split(",") if length)
        for bits, shape in _ARRAY.findall(kind)
    )


def _count(name: str, computations: dict[str, Computation]) -> Counts:
    counts, computation = Counts(), computations[name]
    for one in computation.values():
        if one.opcode == "while":
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
            body = _count(one.called("body")[0], computations)
            counts.update({key: n * int(turns[1] if turns else 1) for key, n in body.items()})
            counts["host_waits"] += turns is None
        elif one.opcode == "conditional":
            sides = one.called("branch_computations") or one.called("(?:true|false)_computation")
            counts += min((_count(side, computations) for side in sides), key=lambda c: c["bytes"])
            counts["host_waits"] += 1
        elif one.opcode == "call":
            counts += _count(one.called("to_apply")[0], computations)
        elif one.opcode.endswith("-done") or one.opcode in _NO_KERNEL:
            continue
        elif collective := _COLLECTIVE.fullmatch(one.opcode):
            counts[collective[1]] += 1
        elif one.opcode == "async-start":
            counts += _count(one.called("calls")[0], computations)
        else:
            counts.update(kernels=1, bytes=kernel_bytes(one, computation, computations))
    return counts


def kernel_bytes(
    one: Instruction, around: Computation, computations: dict[str, Computation]
) -> int:
    if one.opcode in _READS_A_PART:
        return 2 * one.nbytes
    if one.opcode != "fusion":
        return one.nbytes + sum(around[name].nbytes for name in set(one.operands))
    inside = computations[one.called("calls")[0]]
    total = one.nbytes
    for part in inside.values():
        if part.opcode == "parameter":
            total += _bytes_read(part, inside)
        elif part.opcode == "dynamic-update-slice":  # in place, so only the new part is written
            total -= part.nbytes - inside[part.operands[1]].nbytes
    return total


def _bytes_read(array: Instruction, inside: Computation) -> int:
    total = 0
    for reader in (one for one in inside.values() if array.name in one.operands):
        is_source = reader.operands[0] == array.name
        if reader.opcode == "bitcast":
            total += _bytes_read(reader, inside)
        elif reader.opcode in _READS_A_PART and is_source:
            total += reader.nbytes
        elif not (reader.opcode == "dynamic-update-slice" and is_source):
            total += array.nbytes
    return min(total, array.nbytes)
