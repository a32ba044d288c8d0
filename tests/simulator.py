"""A device that interprets kernels with NumPy, to test tensor-core kernels without a GPU.

The threads of a group run in step, as the rows of arrays. NVIDIA's instructions follow the PTX
manual. Copies arrive only when they are waited for, and fresh memory holds NaN, so a missing wait
shows. It cannot find a missing barrier.
"""

import re

import numpy as np

from gradloom.backends.compiled import CompiledDevice, Program
from gradloom.backends.cuda import ptx
from gradloom.backends.device import DeviceInfo
from gradloom.dtypes import DType
from gradloom.kernel.language import Address, Assign, If, Local, Loop, Store, Type, Value
from gradloom.kernel.language import Instruction as Do

TYPES = {Type.FLOAT: np.float32, Type.INT: np.int32, Type.INDEX: np.int32, Type.BOOL: np.bool_}
WARP = 32


def widen(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(floats):
    bits = np.ascontiguousarray(floats).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FFF, rounded).astype(np.uint16)


def unpack(words):
    """[..., n] words -> [..., 2n] floats"""
    return widen(np.ascontiguousarray(words).view(np.uint16))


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
    Do.NARROW: lambda x: widen(narrow(x)),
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


class Group:
    """Every value is an array [threads, lanes]."""

    def __init__(self, routine, memories, number):
        self.threads = routine.threads
        self.memories = dict(memories)
        self.memories.update((x, np.full(4 * x.size, 255, np.uint8)) for x in routine.arrays)
        self.shared = self.memories[routine.arrays[0]] if routine.arrays else None
        self.values = {
            routine.group: np.full((self.threads, 1), number, np.int32),
            routine.thread: np.arange(self.threads, dtype=np.int32)[:, None],
        }
        self.copy_groups = [[]]
        self.mailboxes = {}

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

    def elements(self, address, lanes, active):
        dtype = address.buffer.dtype
        memory = self.memories[address.buffer].view(
            np.uint16 if dtype is DType.BFLOAT16 else dtype.numpy
        )
        places = self.element(address)[active, None] + np.arange(lanes)
        assert places.size == 0 or 0 <= places.min() <= places.max() < address.buffer.size
        return memory, places

    def run(self, statements, active):
        for statement in statements:
            match statement:
                case Value():
                    result = self.compute(statement, active)
                    if statement.lanes:
                        self.values[statement] = result.astype(TYPES[statement.type], copy=False)
                case Local(initial):
                    self.values[statement] = self.get(initial)
                case Assign(local, value):
                    old = self.values[local]
                    self.values[local] = np.where(active[:, None], self.get(value), old)
                case Store(address, value):
                    memory, places = self.elements(address, value.lanes, active)
                    stored = self.get(value)[active]
                    is_narrow = address.buffer.dtype is DType.BFLOAT16
                    memory[places] = narrow(stored) if is_narrow else stored
                case Loop(counter, start, stop, body):
                    self.values[counter] = self.get(start)
                    while (going := active & (self.values[counter] < self.get(stop))[:, 0]).any():
                        self.run(body, going)
                        self.values[counter] = self.values[counter] + 1
                case If(condition, body):
                    if (taken := active & self.get(condition)[:, 0]).any():
                        self.run(body, taken)
                case _:
                    assert active.all(), "a barrier that some threads miss"

    def compute(self, value, active):
        operands = [self.get(operand) for operand in value.operands]
        match value.instruction:
            case Do.READ:
                return self.values[value.attribute]
            case Do.LOAD:
                memory, places = self.elements(value.attribute, value.lanes, active)
                loaded = np.zeros((self.threads, value.lanes), memory.dtype)
                loaded[active] = memory[places]
                return widen(loaded) if memory.dtype == np.uint16 else loaded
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
            return self.use_mailbox(text, assembly.operands, given, active)
        match re.match(r"[\w.]*", text)[0]:
            case "ex2.approx.ftz.f32":
                return np.exp2(given["x"])
            case "rcp.approx.ftz.f32":
                return 1 / given["x"]
            case "max.f32":
                return np.fmax(given["a"], given["b"])
            case "cvt.rn.bf16x2.f32":
                return narrow(np.hstack([given["first"], given["second"]])).view(np.int32)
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
            case name if name.startswith("mma.sync"):
                b = unpack(given["b"]).reshape(-1, 8, 4, 2, 2)  # column, then depth 2t + 8r + e
                b = b.transpose(0, 3, 2, 4, 1).reshape(-1, 16, 8)
                return sums + as_fragments(as_matrices(unpack(given["a"])) @ b)
            case _:
                assert "fence" in text or "wgmma.wait_group" in text, text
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

    def described(self, low_words, outer, is_transposed):
        """[warpgroups, outer, 16] from descriptors with the 128-byte swizzle."""
        words = low_words[:: 4 * WARP, :, None]
        start, panel = (words & 0x3FFF) << 4, words >> 16 << 4
        across, deep = np.ogrid[:outer, :16]
        if is_transposed:
            offset = across // 64 * panel + across % 64 * 2 + deep * 128
        else:
            offset = across * 128 + deep * 2
        return widen(self.shared.view(np.uint16)[swizzle(start + offset) // 2])

    def multiply_in_warpgroups(self, text, sums, given):
        terms = re.findall(r"\$result, (\S+), b, 1, 1, 1, (?:(\d), )?(\d);", text)
        for number, (a_name, a_transposed, b_transposed) in enumerate(terms):
            b = self.described(given[f"b{number}"], 2 * sums.shape[1], b_transposed == "1")
            if a_name == "a":
                a = self.described(given[f"a{number}"], 64, a_transposed == "1")
            else:
                a = as_matrices(unpack(given[f"a{number}"])).reshape(-1, 64, 16)
            sums = sums + as_fragments((a @ b.mT).reshape(-1, 16, b.shape[1]))
        return sums

    def use_mailbox(self, text, operands, given, active):
        one = {name: value[active].flat[0] for name, value in given.items()}
        if "try_wait" not in text:
            assert active.sum() == 1
        if "init" in text:
            self.mailboxes[one["mailbox"]] = {"phase": 0, "bytes": 0, "tiles": []}
            return
        mailbox = self.mailboxes[one["mailbox"]]
        if "expect_tx" in text:
            assert mailbox["bytes"] == 0
            mailbox["bytes"] = int(re.search(r"(\d+);", text)[1])
        elif "bulk.tensor" in text:
            mailbox["tiles"].append(self.read_tile(operands["map"].buffer, one))
        else:
            assert one["parity"] == mailbox["phase"] % 2
            assert 0 < mailbox["bytes"] == sum(data.nbytes for _, data in mailbox["tiles"])
            for places, data in mailbox["tiles"]:
                self.shared.view(np.uint16)[places] = data
            mailbox.update(phase=mailbox["phase"] + 1, bytes=0, tiles=[])

    def read_tile(self, buffer, one):
        offset, stride, (columns, rows), (width, height) = buffer.tile_map
        assert offset % 8 == stride % 8 == one["target"] % 1024 == 0 and height <= 256
        down, across = np.mgrid[:height, :width]
        row, column = one["row"] + down, one["column"] + across
        is_inside = (row < rows) & (column < columns)
        places = np.where(is_inside, offset + row * stride + column, 0)
        data = self.memories[buffer].view(np.uint16)[places] * is_inside
        return swizzle(one["target"] + 2 * (down * width + across)) // 2, data


class Interpreted(Program):
    binds_equals_together = False

    def __init__(self, plan, functions):
        super().__init__(plan, functions)
        self.blocks = {}

    def bind(self, launch, blocks):
        self.blocks[launch] = blocks

    def start(self):
        for number, launch in enumerate(self.plan.launches):
            for routine, parameters in self.plan.kernels[launch.kernel].parts:
                bound = (self.blocks[number][parameter].handle for parameter in parameters)
                memories = dict(zip(routine.arguments, bound, strict=True))
                for group in routine.groups:
                    with np.errstate(all="ignore"):
                        everyone = np.ones(routine.threads, bool)
                        Group(routine, memories, group).run(routine.body, everyone)

    def run_timed(self):
        raise AssertionError("A simulation has no speed.")


class Simulator(CompiledDevice):
    """A card with two multiprocessors, so that small products already take the large tiles."""

    source_suffix = ".txt"

    def __init__(self, has_warpgroups):
        info = DeviceInfo("simulator", "NumPy", "software", features=("bf16",))
        super().__init__(info, ptx.capabilities_for(2))
        self.has_warpgroups = has_warpgroups

    def capabilities_at(self, precision):
        narrow = ptx.with_tensor_cores(self.capabilities, 227 * 1024, self.has_warpgroups)
        return narrow if precision == "bf16" else self.capabilities

    def allocate(self, size):
        return np.full(size, 255, np.uint8)

    def release(self, handle):
        """NumPy frees it."""

    def write(self, block, values):
        block.handle[: values.nbytes] = values.view(np.uint8)

    def read(self, block, values):
        values.view(np.uint8)[:] = block.handle[: values.nbytes]

    def copy_block(self, source, target):
        target.handle[:] = source.handle

    def wait(self):
        """Nothing runs in the background."""

    def render(self, kernel):
        return kernel.name

    def build(self, kernel, source):
        return None

    def program(self, plan, functions, *, replayed):
        return Interpreted(plan, functions)
