"""Turns SPIR-V assembly text into its binary form.

The numbers are those of the SPIR-V specification and of its GLSL.std.450 instruction set. Only the
ones that the renderer uses are listed.
"""

import array
import functools
import operator
import struct

_MAGIC_NUMBER = 0x07230203
_VERSION = 0x00010300  # 1.3, the newest that Vulkan 1.1 takes


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (entry.split("=") for entry in text.split())}


_OPCODES = _table("""
    OpExtension=10 OpExtInstImport=11 OpExtInst=12 OpMemoryModel=14 OpEntryPoint=15
    OpExecutionMode=16 OpCapability=17 OpDecorate=71 OpMemberDecorate=72

    OpTypeVoid=19 OpTypeBool=20 OpTypeInt=21 OpTypeFloat=22 OpTypeVector=23 OpTypeArray=28
    OpTypeRuntimeArray=29 OpTypeStruct=30 OpTypePointer=32 OpTypeFunction=33
    OpConstantTrue=41 OpConstantFalse=42 OpConstant=43 OpConstantComposite=44 OpConstantNull=46

    OpVariable=59 OpLoad=61 OpStore=62 OpAccessChain=65 OpAtomicLoad=227 OpAtomicAnd=240
    OpAtomicOr=241 OpCompositeConstruct=80 OpCompositeExtract=81 OpCompositeInsert=82
    OpCopyObject=83

    OpConvertFToS=110 OpConvertSToF=111 OpUConvert=113 OpSConvert=114 OpFConvert=115 OpBitcast=124
    OpFNegate=127 OpIAdd=128 OpFAdd=129 OpISub=130 OpFSub=131 OpIMul=132 OpFMul=133 OpUDiv=134
    OpSDiv=135 OpFDiv=136 OpUMod=137 OpMatrixTimesScalar=143

    OpIsNan=156 OpLogicalEqual=164 OpLogicalNotEqual=165 OpLogicalOr=166 OpLogicalAnd=167
    OpSelect=169 OpIEqual=170 OpUGreaterThan=172 OpSLessThan=177 OpSLessThanEqual=179
    OpFOrdEqual=180 OpFOrdLessThan=184 OpFOrdLessThanEqual=188

    OpShiftRightLogical=194 OpShiftLeftLogical=196 OpBitwiseOr=197 OpBitwiseXor=198
    OpBitwiseAnd=199 OpNot=200 OpBitFieldSExtract=202 OpBitFieldUExtract=203

    OpFunction=54 OpFunctionEnd=56 OpLoopMerge=246 OpSelectionMerge=247 OpLabel=248 OpBranch=249
    OpBranchConditional=250 OpReturn=253 OpControlBarrier=224 OpMemoryBarrier=225
    OpGroupNonUniformShuffleXor=346

    OpTypeCooperativeMatrixKHR=4456 OpCooperativeMatrixLoadKHR=4457
    OpCooperativeMatrixStoreKHR=4458 OpCooperativeMatrixMulAddKHR=4459
    OpCooperativeMatrixLengthKHR=4460
""")
# The result of any other instruction has a type, which comes before it in the binary form.
_UNTYPED = ("OpType", "OpLabel", "OpExtInstImport")

# Some capabilities have the name of an execution mode, but another number.
_CAPABILITIES = _table("""
    Shader=1 Float16=9 GroupNonUniform=61 GroupNonUniformShuffle=65
    StorageBuffer16BitAccess=4433 StorageBuffer8BitAccess=4448 DenormPreserve=4464
    SignedZeroInfNanPreserve=4466 RoundingModeRTE=4467 BFloat16TypeKHR=5116
    BFloat16CooperativeMatrixKHR=5118 VulkanMemoryModel=5345 CooperativeMatrixKHR=6022
""")
_ENUMERANTS = _table("""
    None=0 DontUnroll=2 Logical=0 GLSL450=1 Vulkan=3 GLCompute=5 BFloat16KHR=0
    LocalSize=17 DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462
    Input=1 Uniform=2 Workgroup=4 Function=7 StorageBuffer=12 NonPrivatePointer=32

    Block=2 ArrayStride=6 BuiltIn=11 Restrict=19 NonWritable=24 Binding=33 DescriptorSet=34
    Offset=35 NoContraction=42
    WorkgroupId=26 LocalInvocationIndex=29 SubgroupId=40 SubgroupLocalInvocationId=41

    RoundEven=2 FAbs=4 Floor=8 Exp2=29 Sqrt=31 FMin=37 SMin=39 FMax=40 SMax=42 Fma=50
""")


class _Words(dict[str, int]):
    """The word for each token. An id gets the next free number when it is first seen."""

    ids = 0

    def __missing__(self, token: str) -> int:
        if token[0] == "%":
            word = self.ids = self.ids + 1
        elif token[0] == "!":  # a word as it stands
            word = int(token[1:], 0)
        elif token.isdecimal():
            word = int(token)
        elif "|" in token:
            word = functools.reduce(operator.or_, map(self.__getitem__, token.split("|")))
        else:
            (word,) = struct.unpack("=I", struct.pack("=f", float(token)))
        self[token] = word
        return word


def _string(token: str) -> tuple[int, ...]:
    """A quoted string without spaces, as words that end in a zero byte."""
    text = token.strip('"').encode()
    count = len(text) // 4 + 1
    return struct.unpack(f"<{count}I", text.ljust(4 * count, b"\0"))


def assemble(text: str) -> bytes:
    """The module for text with one instruction a line. A line that starts with ; is a comment."""
    words, known = [_MAGIC_NUMBER, _VERSION, 0, 0, 0], _Words(_ENUMERANTS)
    for line in text.splitlines():
        name, *tokens = line.split()
        if name == ";":
            continue
        if name[0] == "%":
            result, (_, name, *tokens) = name, tokens
            tokens.insert(0 if name.startswith(_UNTYPED) else 1, result)
        if name == "OpCapability":
            operands = [_CAPABILITIES[tokens[0]]]
        elif '"' in line:
            operands = [x for t in tokens for x in (_string(t) if t[0] == '"' else [known[t]])]
        else:
            operands = [*map(known.__getitem__, tokens)]
        words.append(len(operands) + 1 << 16 | _OPCODES[name])
        words += operands
    words[3] = known.ids + 1  # the bound on ids
    return array.array("I", words).tobytes()
