"""The symbolic lengths of a trace, and PyTorch's SymPy expressions of them as our formulas."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols

from gradloom.dtypes import Shape
from gradloom.frontends.torch.tracing.values import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of SymPy's class, or of PyTorch's subclass.
_FUNCTIONS = {
    kind: name
    for name, kinds in {
        "+": "Add",
        "*": "Mul",
        "/": "IntTrueDiv FloatTrueDiv",
        "//": "FloorDiv CleanDiv",
        "%": "Mod PythonMod",
        "**": "Pow PowByNatural FloatPow",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan",
        "<=": "LessThan",
        ">": "StrictGreaterThan",
        ">=": "GreaterThan",
        "and": "And",
        "or": "Or",
        "not": "Not",
        "if": "Where",
        "abs": "Abs",
        "ceil": "CeilToInt ceiling",
        "float": "ToFloat",
        "floor": "FloorToInt floor",
        "int": "TruncToInt",
        "log": "OpaqueUnaryFn_log",
        "log2": "OpaqueUnaryFn_log2",
        "max": "Max",
        "min": "Min",
        "round": "RoundToInt",
        "sqrt": "OpaqueUnaryFn_sqrt",
    }.items()
    for kind in kinds.split()
}


class Symbols:
    def __init__(self) -> None:
        # Equal lengths and lengths of 1 are not taken for granted: only guards say what is.
        self.environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.formulas: list[list[Any]] = []
        self._places: dict[Any, int] = {}
        self._fixed: list[int] = []  # the guards that we add ourselves
        self._named: dict[int, Any] = {}

    def shape(self, number: int, example: Shape, free_axes: int) -> list[Any]:
        """The shape of an input, whose first `free_axes` lengths may vary."""
        lengths: list[Any] = list(example)
        for axis, length in enumerate(example):
            formula = self._add(["length", number, axis])
            if axis >= free_axes or length == 0:
                self._fixed.append(self._add(["==", formula, self._add(["number", length])]))
            else:
                lengths[axis] = self._symbol(formula, length)
        return lengths

    def named(self, length: Any) -> Any:
        """The same length as a symbol of its own.

        Each strided layer nests one more division in a length, and SymPy would reason about all of
        them again in every later layer.
        """
        if isinstance(length, int) or length.node.expr.is_Atom or length.node.hint < 1:
            return length
        formula = self._formula(length.node.expr)
        if formula not in self._named:
            self._named[formula] = self._symbol(formula, length.node.hint)
        return self._named[formula]

    def _symbol(self, formula: int, example: int) -> Any:
        source = ConstantSource(f"length{formula}")
        symbol = self.environment.create_symbol(
            example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        self.environment.constrain_symbol_range(symbol, 1, 2**31)
        self._fixed.append(self._add([">", formula, self._add(["number", 0])]))
        self._places[symbol, type(symbol)] = formula
        return self.environment.create_symintnode(symbol, hint=example)

    def argument(self, value: Any) -> Any:
        """A symbolic number as an argument of an instruction."""
        expression = value.node.expr
        if isinstance(value, torch.SymInt) and expression.is_Integer:
            return int(expression)
        place = self._formula(expression)
        kind = {torch.SymInt: "int", torch.SymFloat: "float"}.get(type(value))
        return {"size": place if kind is None or expression.is_Symbol else self._add([kind, place])}

    def guards(self) -> list[int]:
        """All that the module's Python, or the shape rule of an operator, took to be true."""
        environment = self.environment
        facts = [guard.expr for guard in environment.guards]
        facts += [x.expr for group in environment.deferred_runtime_asserts.values() for x in group]
        facts += [sympy.Eq(*pair, evaluate=False) for pair in environment.replacements.items()]
        for symbol, bounds in environment.var_to_range.items():
            if bounds.lower.is_Integer and bounds.lower > 1:
                facts.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            if bounds.upper.is_Integer and bounds.upper < 2**31:
                facts.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        # A length that is unknown belongs to a result that was dropped: see shape_rules.run.
        facts = [fact for fact in facts if not free_unbacked_symbols(fact)]
        return list(dict.fromkeys([*self._fixed, *map(self._formula, facts)]))

    def _add(self, formula: Sequence[Any]) -> int:
        key = repr(formula)
        if key not in self._places:
            self._places[key] = len(self.formulas)
            self.formulas.append(list(formula))
        return self._places[key]

    def _formula(self, expression: Any) -> int:
        key = expression, type(expression)
        if key not in self._places:
            self._places[key] = self._add(self._spelled(expression))
        return self._places[key]

    def _spelled(self, expression: Any) -> list[Any]:
        kind = type(expression).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return ["number", bool(expression)]
        if expression.is_Integer:
            return ["number", int(expression)]
        if expression.is_Number and expression.is_finite:
            return ["number", float(expression)]
        if kind == "Piecewise":
            (value, condition), *others = expression.args
            if not others:
                return self._spelled(value)
            return ["if", *map(self._formula, (condition, value, sympy.Piecewise(*others)))]
        if kind not in _FUNCTIONS:
            raise Unsupported(f"it computes the size {expression}", "Compute it in another way.")
        return [_FUNCTIONS[kind], *map(self._formula, expression.args)]
