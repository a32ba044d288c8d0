"""Products of bfloat16 on x86, whose instructions multiply *pairs*: two neighbours along K.

A pair fills a word of 32 bits, with the first element in its low half. Packing moves such words as
if they were floats, which on a CPU changes no bit. So a product of pairs is packed and blocked like
a float32 product with half its K, and only the microkernel differs.
"""

import math

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Matmul, Operand

_HIGH_HALF = -(1 << 16)
_DOT_PAIRS = """${result}a = bitcast <16 x float> $a to <32 x bfloat>
${result}b = bitcast <16 x float> $b to <32 x bfloat>
$result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(\
<16 x float> $total, <32 x bfloat> ${result}a, <32 x bfloat> ${result}b)"""


def dot_pairs(a: Value, b: Value, total: Value) -> Value:
    """vdpbf16ps: in each lane, `total` plus both products of the pairs in `a` and `b`."""
    a = a.builder.splat(a, total.lanes)
    return a.builder.assembly(_DOT_PAIRS, (Type.FLOAT, total.lanes), a=a, b=b, total=total)


def _paired(builder: Builder, operand: Operand) -> Operand:
    def run(batch: Index, outer: Index, first: Index, count: int) -> Value:
        """So many elements along K. A view is read in the vectors that it has."""
        if operand.is_contiguous or count <= operand.vector_width or count & (count - 1):
            return builder.splat(operand.load(batch, outer, first + lane(count)), count)
        halves = [run(batch, outer, first + start, count // 2) for start in (0, count // 2)]
        return builder.pack(halves) if count == 2 else builder.pick(halves, range(count))

    def load(batch: Index, outer: Index, word: Index) -> Value:
        if word.lanes > 1:
            assert word.is_contiguous and outer.lanes == 1
            both = run(batch, outer, word.at_lane(0) * 2, 2 * word.lanes)
            low, high = (builder.pick([both], range(n, both.lanes, 2)) for n in range(2))
        else:
            low, high = (operand.load(batch, outer, word * 2 + n) for n in range(2))
        pair = (low.bitcast(Type.INT) >> 16) | (high.bitcast(Type.INT) & _HIGH_HALF)
        return pair.bitcast(Type.FLOAT)

    lanes = builder.capabilities.lanes
    width = lanes if operand.is_contiguous else math.gcd(operand.vector_width, lanes)
    # It is never read in place, because its words have to be put together.
    return operand._replace(load=load, vector_width=width, is_contiguous=False)


def in_pairs(builder: Builder, problem: Matmul) -> Matmul | None:
    """The same product over words. None if the processor or the product has no pairs."""
    types = {problem.a.dtype, problem.b.dtype}
    multiplied = {shape.operands for shape in builder.capabilities.matrices}
    if types != {DType.BFLOAT16} or types != multiplied or problem.shape.k % 2:
        return None
    shape = problem.shape._replace(k=problem.shape.k // 2)
    return problem._replace(
        shape=shape, a=_paired(builder, problem.a), b=_paired(builder, problem.b)
    )
