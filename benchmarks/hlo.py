"""The kernels that a compiled GPU program launches, and the bytes that they move, from its text.

The bytes are an estimate: a kernel reads each operand once, or the part that it slices, and writes its result once.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(,.*)?$")
NO_LAUNCH = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "partition-id"}
NO_LAUNCH |= {"after-all", "add-dependency", "async-done", "all-reduce-done", "copy-done"}
READS_A_PART = {"gather", "slice", "dynamic-slice"}
WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # and which operand is written
KINDS = ("dot", "scatter", "sort", "reduce-window", "dynamic-update-slice", "reduce", "gather")  # of fusions


def shape_bytes(shape: str) -> int:
    """Of an array such as bf16[32,1024], or of a tuple of them."""
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(max(int(bits or 8) // 8, 1) * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays)


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.attributes)) else ""


Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    instruction: Instruction
    kind: str
    bytes_moved: int
    loops: tuple[int | None, ...]  # the length of each loop around it, outermost first; None if that is not known

    @property
    def launches(self) -> int:
        return math.prod(length or 1 for length in self.loops)


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for line in text.splitlines():
            if header := COMPUTATION.match(line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif found := INSTRUCTION.match(line):
                name, shape, opcode, operands, attributes = found.groups("")
                current[name] = Instruction(name, shape, opcode, re.findall(r"%([\w.\-]+)", operands), attributes)

    def called(self, instruction: Instruction, role: str) -> str:
        return instruction.attribute(role + r"=%([\w.\-]+)")

    def kernels(self, name: str = "", loops: tuple[int | None, ...] = ()) -> Iterator[Kernel]:
        computation = self.computations[name or self.entry]
        for instruction in computation.values():
            if instruction.opcode == "while":
                length = instruction.attribute(r'known_trip_count":\{"n":"(\d+)"')
                yield from self.kernels(self.called(instruction, "body"), (*loops, int(length) if length else None))
            elif instruction.opcode == "call":
                yield from self.kernels(self.called(instruction, "to_apply"), loops)
            elif instruction.opcode == "fusion":
                body = self.computations[self.called(instruction, "calls")]
                opcodes = {inner.opcode for inner in body.values()}
                kind = next((kind for kind in KINDS if kind in opcodes), "elementwise")
                yield Kernel(instruction, kind, fusion_bytes(instruction, body), loops)
            elif instruction.opcode not in NO_LAUNCH:
                library = instruction.attribute(r'custom_call_target="(.*?)"')
                result = re.sub(r"[su]8\[\d+\]", "", instruction.shape) if library else instruction.shape  # no scratch
                moved = shape_bytes(result) + sum(shape_bytes(computation[name].shape) for name in instruction.operands)
                yield Kernel(instruction, library or instruction.opcode, moved, loops)

    def unknown_loops(self) -> int:
        """After each turn of such a loop, the GPU waits for the host."""
        instructions = (one for computation in self.computations.values() for one in computation.values())
        return sum(one.opcode == "while" and "known_trip_count" not in one.attributes for one in instructions)


def fusion_bytes(fusion: Instruction, body: Computation) -> int:
    moved = shape_bytes(fusion.shape)
    for parameter in (instruction for instruction in body.values() if instruction.opcode == "parameter"):
        whole, read = shape_bytes(parameter.shape), 0
        for user, is_first_operand in users(body, parameter.name):
            if is_first_operand and user.opcode in WRITES_A_PART:  # in place
                moved += shape_bytes(body[user.operands[WRITES_A_PART[user.opcode]]].shape) - whole
            else:
                read += shape_bytes(user.shape) if is_first_operand and user.opcode in READS_A_PART else whole
        moved += min(read, whole)
    return max(moved, 0)


def users(body: Computation, name: str) -> Iterator[tuple[Instruction, bool]]:
    for instruction in body.values():
        if name in instruction.operands and instruction.opcode == "bitcast":
            yield from users(body, instruction.name)
        elif name in instruction.operands:
            yield instruction, instruction.operands[0] == name
