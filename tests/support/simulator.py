"""A device that interprets kernels with NumPy, to test tensor-core kernels without a GPU.

Threads run in step, as the rows of arrays: a whole group, or its warps by themselves where they
have different roles (warp specialisation). Each runs until it has to wait. NVIDIA's instructions
follow the PTX manual. Copies arrive only when they are waited for, and fresh memory holds NaN, so a
missing wait shows. It cannot find a missing barrier among threads that run in step.
"""

import itertools
import re

import numpy as np

from gradloom.backends.compiled import CompiledDevice, Program
from gradloom.backends.cuda import targets
from gradloom.backends.device import DeviceInfo
from gradloom.dtypes import HALVES
from gradloom.kernel.language import (
    Address,
    Assign,
    Definition,
    If,
    Loop,
    Prefetch,
    Register,
    Store,
    Type,
)
from gradloom.kernel.language import Instruction as Do

TYPES = {Type.FLOAT: np.float32, Type.INT: np.int32, Type.INDEX: np.int32, Type.BOOL: np.bool_}
WARP = 32
WARPGROUP = 4 * WARP


def widen(bits, name="bf16"):
    if name == "f16":
        return bits.view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(floats, name="bf16"):
    if name == "f16":
        return floats.astype(np.float16).view(np.uint16)
    bits = np.ascontiguousarray(floats).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FFF, rounded).astype(np.uint16)


def unpack(words, name):
    """[..., n] words -> [..., 2n] floats"""
    return widen(np.ascontiguousarray(words).view(np.uint16), name)


def half_named_in(text):
    return "bf16" if "bf16" in text else "f16"


def swizzle(byte):
    return byte ^ (byte >> 7 & 7) << 4


ELEMENTWISE = {
    Do.ADD: np.add,
    Do.SUBTRACT: np.subtract,
    Do.MULTIPLY: np.multiply,
    Do.DIVIDE: lambda a, b: a / b,  # the cast to an integer type rounds toward zero
    Do.REMAINDER: np.remainder,
    Do.MULTIPLY_ADD: lambda a, b, c: a.astype(np.float64) * b + c,
    Do.NEGATE: np.negative,
    Do.ABS: np.abs,
    Do.SQRT: np.sqrt,
    Do.FLOOR: np.floor,
    Do.ROUND: np.rint,
    Do.MINIMUM: np.fmin,
    Do.MAXIMUM: np.fmax,
    Do.LESS: np.less,
    Do.LESS_EQUAL: np.less_equal,
    Do.EQUAL: np.equal,
    Do.IS_NAN: np.isnan,
    Do.AND: np.bitwise_and,
    Do.OR: np.bitwise_or,
    Do.XOR: np.bitwise_xor,
    Do.SHIFT_LEFT: np.left_shift,
    Do.SHIFT_RIGHT: lambda a, b: a.astype(np.uint32) >> b.astype(np.uint32),
    Do.SELECT: np.where,
    Do.CONVERT: lambda x: x,
    Do.APPROXIMATE_EXP2: np.exp2,
    Do.APPROXIMATE_RECIPROCAL: np.reciprocal,
    Do.MAXIMUM_OR_NAN: np.maximum,
    Do.PACK: lambda *scalars: np.hstack(scalars),
}


def fragment_places(lanes):
    """The (row, column) of each lane of each of a warp's threads, in 16 rows of sums."""
    thread, lane = np.ogrid[:WARP, :lanes]
    return thread // 4 + lane // 2 % 2 * 8, lane // 4 * 8 + thread % 4 * 2 + lane % 2


def as_matrices(fragments):
    """[threads, lanes] -> [warps, 16, 2 * lanes]"""
    lanes = fragments.shape[1]
    matrices = np.empty((len(fragments) // WARP, 16, 2 * lanes), np.float32)
    matrices[:, *fragment_places(lanes)] = fragments.reshape(-1, WARP, lanes)
    return matrices


def as_fragments(matrices):
    lanes = matrices.shape[2] // 2
    return matrices[:, *fragment_places(lanes)].reshape(-1, lanes)


class Mbarrier:
    def __init__(self, senders, shared):
        self.senders, self.shared = senders, shared
        self.phase = self.sent = self.expected_bytes = 0
        self.tiles = []

    def send(self, count):
        self.sent += count
        assert self.sent <= self.senders
        if not self.expected_bytes:
            self.complete()

    def complete(self):
        arrived = sum(data.nbytes for _, data in self.tiles)
        if (self.sent, arrived) == (self.senders, self.expected_bytes):
            for places, data in self.tiles:
                self.shared.view(np.uint16)[places] = data
            self.phase, self.sent, self.expected_bytes, self.tiles = self.phase + 1, 0, 0, []

    def has_passed(self, parity):
        if self.phase % 2 == parity:
            self.complete()
        return self.phase % 2 != parity


class Group:
    def __init__(self, routine, memories, number, teams_of):
        self.number, self.memories = number, dict(memories)
        self.memories.update((x, np.full(4 * x.size, 255, np.uint8)) for x in routine.arrays)
        self.shared = self.memories[routine.arrays[0]] if routine.arrays else None
        self.mbarriers = {}
        self.teams = teams_of(routine, self)


def is_role(statement):
    """Whether it is a branch that ends its threads."""
    last = statement.body[-1] if isinstance(statement, If) and statement.body else None
    return isinstance(last, Definition) and getattr(last.attribute, "text", None) == "exit;"


def run_group(routine, memories, number, teams_of):
    # The run of each team that has not ended, and the test of what it waits for.
    waiting = {
        team: (team.run(routine.body, np.ones(team.threads, bool)), lambda: True)
        for team in Group(routine, memories, number, teams_of).teams
    }
    while waiting:
        team = next((team for team, (_, is_over) in waiting.items() if is_over()), None)
        assert team is not None, "all threads wait for each other"
        run, _ = waiting.pop(team)
        if is_over := next(run, None):
            waiting = {team: (run, is_over), **waiting}


class Team:
    """Threads that run in step. Every value is an array [threads, lanes]."""

    def __init__(self, routine, group, threads):
        self.group, self.threads = group, len(threads)
        self.memories, self.shared = group.memories, group.shared
        self.values = {
            routine.group: np.full((self.threads, 1), group.number, np.int32),
            routine.thread: np.array(threads, np.int32)[:, None],
        }
        self.copy_groups = [[]]
        self.barriers = 0

    def meet(self, active):
        assert active.all(), "a barrier that some threads miss"
        self.barriers += 1
        return lambda: all(x.barriers >= self.barriers for x in self.group.teams)

    def place_of(self, mbarrier, active):
        (element,) = set(self.element(mbarrier)[active])
        return mbarrier.buffer, element

    def wait(self, assembly, active):
        mbarrier = self.group.mbarriers[self.place_of(assembly.operands["mbarrier"], active)]
        parity = self.get(assembly.operands["parity"])[active][0, 0]
        return lambda: mbarrier.has_passed(parity)

    def get(self, value):
        if value not in self.values:
            assert value.instruction is Do.CONSTANT
            bits = np.full((self.threads, value.lanes), value.attribute).astype(np.int32)
            is_float = value.type is Type.FLOAT
            self.values[value] = (
                bits.view(np.float32) if is_float else bits.astype(TYPES[value.type])
            )
        return self.values[value]

    def element(self, address):
        return (self.get(address.base)[:, 0] + address.offset) * address.unit

    def elements(self, address, value, active):
        dtype = address.buffer.dtype
        as_bits = dtype in HALVES and value.type is Type.INT
        memory = self.memories[address.buffer].view(np.uint16 if as_bits else dtype.numpy)
        places = self.element(address)[active, None] + np.arange(value.lanes)
        assert places.size == 0 or 0 <= places.min() <= places.max() < address.buffer.size
        return memory, places

    def run(self, statements, active):
        """Yields a test for each thing that it has to wait for."""
        for statement in statements:
            match statement:
                case Definition(instruction=Do.ASSEMBLY) if "try_wait" in statement.attribute.text:
                    yield self.wait(statement.attribute, active)
                case Prefetch():
                    pass
                case Definition():
                    result = self.compute(statement, active)
                    if statement.lanes:
                        self.values[statement] = result.astype(TYPES[statement.type], copy=False)
                case Register(initial):
                    self.values[statement] = self.get(initial)
                case Assign(local, value):
                    old = self.values[local]
                    self.values[local] = np.where(active[:, None], self.get(value), old)
                case Store(address, value):
                    memory, places = self.elements(address, value, active)
                    memory[places] = self.get(value)[active]
                case Loop(counter, start, stop, body):
                    self.values[counter] = self.get(start)
                    while (going := active & (self.values[counter] < self.get(stop))[:, 0]).any():
                        yield from self.run(body, going)
                        self.values[counter] = self.values[counter] + 1
                case If(condition, body):
                    if (taken := active & self.get(condition)[:, 0]).any():
                        yield from self.run(body, taken)
                case _:
                    yield self.meet(active)

    def compute(self, value, active):
        operands = [self.get(operand) for operand in value.operands]
        match value.instruction:
            case Do.READ:
                return self.values[value.attribute]
            case Do.LOAD:
                memory, places = self.elements(value.attribute, value, active)
                loaded = np.zeros((self.threads, value.lanes), memory.dtype)
                loaded[active] = memory[places]
                return loaded
            case Do.ROUND_TO:
                return operands[0].astype(value.attribute.numpy)
            case Do.BITCAST:
                return np.ascontiguousarray(operands[0]).view(TYPES[value.type])
            case Do.PICK:
                return np.hstack(operands)[:, value.attribute]
            case Do.EXCHANGE:
                return operands[0][np.arange(self.threads) ^ value.attribute]
            case Do.ASSEMBLY:
                return self.assembly(value.attribute, active)
        return ELEMENTWISE[value.instruction](*operands)

    def assembly(self, assembly, active):
        text, sums = assembly.text, assembly.updates and self.get(assembly.updates)
        given = {
            name: self.element(x) * x.buffer.dtype.size if isinstance(x, Address) else self.get(x)
            for name, x in assembly.operands.items()
        }
        if "wgmma.mma_async" in text:
            return self.multiply_in_warpgroups(text, sums, given)
        if "mbarrier" in text:
            return self.use_mbarrier(text, assembly.operands, given, active)
        half = half_named_in(text)
        match re.match(r"[\w.]*", text)[0]:
            case "shfl.sync.idx.b32":
                return given["x"][::WARP].repeat(WARP, 0)
            case "max.f32":
                return np.fmax(given["a"], given["b"])
            case _ if "cvt.rn" in text:
                return narrow(np.hstack([given["first"], given["second"]]), half).view(np.int32)
            case _ if "cvt.f32.f16" in text:
                return unpack(given["word"], half)[:, [int("$result, high" in text)]]
            case "lg2.approx.ftz.f32":
                return np.log2(given["x"])
            case _ if "vote.sync.any" in text:
                return given["x"].reshape(-1, WARP).any(1, keepdims=True).repeat(WARP, 0)
            case "mov.b32":
                return given["start"][:, None]
            case "cp.async.cg.shared.global":
                self.start_copy(self.memories[assembly.operands["source"].buffer], given, active)
            case "cp.async.commit_group":
                self.copy_groups.append([])
            case "cp.async.wait_group":
                while len(self.copy_groups) > 1 + int(text.split()[1].rstrip(";")):
                    for places, data in self.copy_groups.pop(0):
                        self.shared[places] = data
            case name if name.startswith("ldmatrix"):
                return self.load_matrices(given["place"], ".trans" in name)
            case name if name.startswith("stmatrix"):
                self.store_matrices(given["place"], given["matrices"])
            case name if name.startswith("mma.sync"):
                k = int(re.search(r"k(\d+)", name)[1])
                b = unpack(given["b"], half).reshape(
                    -1, 8, 4, k // 8, 2
                )  # column, then depth 2t + 8r + e
                b = b.transpose(0, 3, 2, 4, 1).reshape(-1, k, 8)
                return sums + as_fragments(as_matrices(unpack(given["a"], half)) @ b)
            case _:
                assert re.match("fence|wgmma.wait_group|exit|.*fence.proxy", text), text
        return sums

    def start_copy(self, memory, given, active):
        reads, offsets = active & (given["size"][:, 0] > 0), np.arange(16)
        assert (given["source"][reads] % 16 == 0).all() and (given["source"][reads] >= 0).all()
        data = np.zeros((self.threads, 16), np.uint8)
        data[reads] = memory[given["source"][reads, None] + offsets]
        places = given["target"][active, None] + offsets
        self.shared[places] = 255
        self.copy_groups[-1].append((places, data[active]))

    def load_matrices(self, rows, is_transposed):
        matrices = self.shared.view(np.uint16)[rows[:, None] // 2 + np.arange(8)]
        matrices = matrices.reshape(-1, 4, 8, 8)
        by_thread = (matrices.mT if is_transposed else matrices).reshape(-1, 4, WARP, 2)
        return np.ascontiguousarray(by_thread.swapaxes(1, 2)).view(np.int32).reshape(-1, 4)

    def store_matrices(self, rows, words):
        count = words.shape[1]
        rows = rows.reshape(-1, 4, 8)[:, :count]
        assert (rows % 16 == 0).all()
        matrices = words.reshape(-1, 8, 4, count).transpose(0, 3, 1, 2)
        self.shared.view(np.int32)[rows[..., None] // 4 + np.arange(4)] = matrices

    def described(self, low_words, outer, is_transposed, half):
        """[warpgroups, outer, 16] from descriptors with the 128-byte swizzle."""
        words = low_words[::WARPGROUP, :, None]
        start, panel = (words & 0x3FFF) << 4, words >> 16 << 4
        across, deep = np.ogrid[:outer, :16]
        if is_transposed:
            offset = across // 64 * panel + across % 64 * 2 + deep * 128
        else:
            offset = across * 128 + deep * 2
        return widen(self.shared.view(np.uint16)[swizzle(start + offset) // 2], half)

    def multiply_in_warpgroups(self, text, sums, given):
        half = half_named_in(text)
        columns = int(re.search(r"m64n(\d+)", text)[1])
        terms = re.findall(r"\$result, (\S+), b, (\d), 1, 1, (?:(\d), )?(\d);", text)
        for number, (a_name, adds, a_transposed, b_transposed) in enumerate(terms):
            b = self.described(given[f"b{number}"], columns, b_transposed == "1", half)
            if a_name == "a":
                a = self.described(given[f"a{number}"], 64, a_transposed == "1", half)
            else:
                a = as_matrices(unpack(given[f"a{number}"], half)).reshape(-1, 64, 16)
            product = as_fragments((a @ b.mT).reshape(-1, 16, columns))
            sums = sums + product if adds == "1" else product
        return sums

    def use_mbarrier(self, text, operands, given, active):
        mbarriers, place = self.group.mbarriers, self.place_of(operands["mbarrier"], active)
        number = int(re.search(r"(\d*);$", text)[1] or 0)
        assert active.sum() == 1 or text.startswith("mbarrier.arrive.shared")
        if "init" in text:
            mbarriers[place] = Mbarrier(number, self.shared)
        elif "bulk.tensor" in text:
            one = {name: value[active].flat[0] for name, value in given.items()}
            places, data = self.read_tile(operands["map"].buffer, one)
            self.shared.view(np.uint16)[places] = 0xFFFF
            mbarriers[place].tiles.append((places, data))
        else:
            mbarriers[place].expected_bytes += number
            mbarriers[place].send(active.sum())

    def read_tile(self, buffer, one):
        offset, stride, (columns, rows), (width, height) = buffer.tensor_map
        assert offset % 8 == stride % 8 == one["target"] % 1024 == 0 and height <= 256
        down, across = np.mgrid[:height, :width]
        row, column = one["row"] + down, one["column"] + across
        is_inside = (row < rows) & (column < columns)
        places = np.where(is_inside, offset + row * stride + column, 0)
        data = self.memories[buffer].view(np.uint16)[places] * is_inside
        return swizzle(one["target"] + 2 * (down * width + across)) // 2, data


class Interpreted(Program):
    binds_equals_together = False

    def __init__(self, plan, functions, teams_of):
        super().__init__(plan, functions)
        self.blocks, self.teams_of = {}, teams_of

    def bind(self, launch, blocks):
        self.blocks[launch] = blocks

    def start(self):
        for number, launch in enumerate(self.plan.launches):
            for routine, parameters in self.plan.kernels[launch.kernel].subkernels:
                bound = (self.blocks[number][parameter].handle for parameter in parameters)
                memories = dict(zip(routine.arguments, bound, strict=True))
                for group in routine.groups:
                    with np.errstate(all="ignore"):
                        run_group(routine, memories, group, self.teams_of)

    def run_timed(self):
        raise AssertionError("A simulation has no speed.")


class Simulator(CompiledDevice):
    """A card with two multiprocessors, so that small products already take the large tiles."""

    source_suffix = ".txt"

    def __init__(self, has_warpgroups=False, is_turing=False):
        info = DeviceInfo("simulator", "NumPy", "software")
        target = "sm_90a" if has_warpgroups else "sm_80"
        target, kibibytes = ("sm_75", 64) if is_turing else (target, 227)
        super().__init__(info, targets.capabilities_for(target, 2, kibibytes * 1024))

    def allocate(self, size):
        return np.full(size, 255, np.uint8)

    def release(self, handle):
        """NumPy frees it."""

    def write(self, block, values):
        block.handle[: values.nbytes] = values.view(np.uint8)

    def read(self, block, values):
        values.view(np.uint8)[:] = block.handle[: values.nbytes]

    def copy_block(self, source, target):
        target.handle[: source.size] = source.handle[: source.size]

    def wait(self):
        """Nothing runs in the background."""

    def render(self, kernel):
        return kernel.name

    def build(self, kernel, source):
        return None

    def program(self, plan, functions, *, replayed):
        return Interpreted(plan, functions, self.teams_of)

    def teams_of(self, routine, group):
        # Any warp may have another role than the next, but a warpgroup multiplies together.
        has_roles = any(map(is_role, routine.body))
        firsts = [*range(0, 256, WARP), 256, 384] if has_roles else [0]
        spans = itertools.pairwise([*firsts, routine.threads])
        return [Team(routine, group, range(*span)) for span in spans]
