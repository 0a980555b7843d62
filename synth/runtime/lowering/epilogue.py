"""An epilogue's function as CUDA, for epilogue.cuh.

The function is called once with symbols in place of its arguments, and each of NumPy's operations on them
writes a statement. So there is one definition, which the host runs as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from synth.errors import InputError

MOST_ARRAYS, MOST_NUMBERS = 8, 12

_OPERATIONS = {
    "add": "add({}, {})",
    "subtract": "add({}, -{})",
    "multiply": "multiply({}, {})",
    "divide": "divide({}, {})",
    "negative": "-{}",
    "positive": "{}",
    "square": "multiply({0}, {0})",
    "reciprocal": "divide(1.f, {})",
    "maximum": "less({1}, {0}) || {0} != {0} ? {0} : {1}",
    "minimum": "less({0}, {1}) || {0} != {0} ? {0} : {1}",
    "sign": "{0} != {0} ? {0} : less(0.f, {0}) - less({0}, 0.f)",
    "less": "less({}, {})",
    "greater": "less({1}, {0})",
    "less_equal": "{} <= {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "where": "{} ? {} : {}",
    "absolute": "fabsf({})",
    "power": "powf({}, {})",
    **{
        name: f"{name}f({{}})"
        for name in ("sqrt", "exp", "log", "log1p", "expm1", "tanh", "floor", "ceil", "rint")
    },
}
# Usual exponents need far fewer instructions than powf.
_POWERS = {2: _OPERATIONS["square"], 0.5: "sqrtf({})", -0.5: "rsqrtf({})"}
_COMPARISONS = "less", "greater", "less_equal", "greater_equal", "equal", "not_equal"


class Extent(Enum):
    """What an array has an element for: all of the sum, each column, or the ranges that the rank finishes."""

    WHOLE = "whole"
    COLUMNS = "columns"
    SHARD = "shard"


class Trace(NamedTuple):
    functions: str
    scalars: int
    has_mean: bool
    written: frozenset[str]


class EpilogueCode(NamedTuple):
    """All of an epilogue that a kernel is compiled for. `line_bytes` is 0 if rows may be cut."""

    trace: Trace
    arrays: tuple[tuple[str, Extent, bool], ...]  # and whether it is of float32
    line_bytes: int

    @property
    def functions(self) -> str:
        return self.trace.functions

    @property
    def constants(self) -> dict[str, int]:
        bits = {
            "IS_FLOAT32": [is_float32 for _, _, is_float32 in self.arrays],
            "IS_COLUMNS": [extent is Extent.COLUMNS for _, extent, _ in self.arrays],
            "IS_SHARD": [extent is Extent.SHARD for _, extent, _ in self.arrays],
            "IS_WRITTEN": [name in self.trace.written for name, _, _ in self.arrays],
        }
        masks = {name: sum(bit << at for at, bit in enumerate(each)) for name, each in bits.items()}
        return masks | {
            "ARRAYS": len(self.arrays),
            "SCALARS": self.trace.scalars,
            "HAS_MEAN": int(self.trace.has_mean),
            "LINE_BYTES": self.line_bytes,
        }


@lru_cache(256)
def trace(function: Callable[..., Any], arrays: tuple[str, ...], numbers: tuple[str, ...]) -> Trace:
    if len(arrays) > MOST_ARRAYS or len(numbers) > MOST_NUMBERS:
        raise InputError(f"an epilogue takes at most {MOST_ARRAYS} arrays and {MOST_NUMBERS} numbers")
    body = _Body()
    given = {name: _Symbol(body, f"array[{at}]") for at, name in enumerate(arrays)}
    given |= {name: _Symbol(body, f"number[{at}]", is_number=True) for at, name in enumerate(numbers)}
    try:
        result = body.name_of(function(_Symbol(body, "total"), **given))
    except (TypeError, AttributeError) as error:
        raise InputError(f"the epilogue fails ({error}); {_REMEDY}") from None
    head = "__device__ __forceinline__ {}({}, const float* number, float* scalar) {{ {} }}\n"
    functions = [
        ("void find_scalars", "float mean", " ".join(body.scalars)),
        ("float averaged", "float total, Elements& array", body.averaged or "return 0;"),
        ("float finished", "float total, Elements& array", f"{' '.join(body.statements)} return {result};"),
    ]
    written = frozenset(name for name in arrays if given[name].name in body.written)
    return Trace(
        "".join(head.format(*each) for each in functions), len(body.scalars), bool(body.averaged), written
    )


_REMEDY = (
    "it takes the sum and its arguments by name, returns the result, and may use one np.mean(x, axis=-1, "
    f"keepdims=True) and NumPy's {', '.join(_OPERATIONS)}"
)


class _Body:
    """`scalars` are the statements that need no element, and so run once for many."""

    def __init__(self) -> None:
        self.scalars: list[str] = []
        self.statements: list[str] = []
        self.written: set[str] = set()
        self.averaged = ""

    def name_of(self, value: Any) -> str:
        if isinstance(value, _Symbol):
            return value.name
        if not isinstance(value, int | float | np.integer | np.floating):
            raise TypeError(f"a {type(value).__name__} is neither one of its arguments nor a number")
        return f"__uint_as_float({np.float32(value).view(np.uint32)}u)"

    def apply(self, operation: str, operands: tuple[Any, ...], into: _Symbol | None = None) -> _Symbol:
        _check(operation, operands, into)
        names, form = list(map(self.name_of, operands)), _OPERATIONS[operation]
        if operation == "power" and not isinstance(operands[1], _Symbol):
            form = _POWERS.get(operands[1], form)
        expression = form.format(*names)
        if into is not None and not into.is_number:  # as in Python, `number += 1` makes a new one
            self.written.add(into.name)
            self.statements.append(f"{into.name} = {expression};")
            return into
        if all(getattr(each, "is_number", True) for each in operands):
            is_per_row = any(getattr(each, "is_per_row", False) for each in operands)
            result = self.scalar(expression, is_per_row=is_per_row)
        else:
            result = _Symbol(self, f"value{len(self.statements)}")
            self.statements.append(f"float {result.name} = {expression};")
        result.is_truth = _gives_truth(operation, operands)
        return result

    def scalar(self, expression: str, *, is_per_row: bool) -> _Symbol:
        self.scalars.append(f"scalar[{len(self.scalars)}] = {expression};")
        return _Symbol(self, f"scalar[{len(self.scalars) - 1}]", is_number=True, is_per_row=is_per_row)


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, body: _Body, name: str, *, is_number: bool = False, is_per_row: bool = False) -> None:
        self.body, self.name, self.is_truth = body, name, False
        self.is_number, self.is_per_row = is_number, is_per_row

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (None,)) -> Any:
        return self.body.apply(ufunc.__name__ if method == "__call__" else method, operands, out[0])

    def __array_function__(self, function: Any, types: Any, operands: tuple[Any, ...], named: Any) -> Any:
        if function is np.mean:
            return self.mean(*operands[1:], **named)
        return self.body.apply(function.__name__, operands)

    def __setitem__(self, where: Any, value: Any) -> None:
        if self.is_number or where not in (Ellipsis, slice(None)):
            raise TypeError("only a whole array can be assigned to")
        self.body.apply("positive", (value * 1.0 if _is_truth(value) else value,), self)

    def __bool__(self) -> NoReturn:
        raise TypeError("`if` cannot look at its arguments, but np.where can")

    def mean(self, axis: int | None = None, *, keepdims: bool = False) -> _Symbol:
        if self.body.averaged or self.is_number or (axis, keepdims) != (-1, True):
            raise TypeError("that mean cannot run in a kernel")
        self.body.averaged = f"{' '.join(self.body.statements)} return {self.name};"
        return self.body.scalar("mean", is_per_row=True)


def _check(operation: str, operands: tuple[Any, ...], into: _Symbol | None) -> None:
    """Refuses what a kernel cannot compute, or would compute otherwise than NumPy."""
    if operation not in _OPERATIONS:
        raise TypeError(f"{operation} cannot run in a kernel")
    if operation == "where" and len(operands) != 3:
        raise TypeError("np.where needs a condition and two values")
    # A kernel holds a truth as 1.0 or 0.0. To NumPy, True + True is True.
    is_truth = _gives_truth(operation, operands)
    if is_truth and operation not in (*_COMPARISONS, "where", "multiply", "maximum", "minimum"):
        raise TypeError(f"{operation} takes numbers, not comparisons alone; multiply one by 1.0")
    if into is not None and into.is_truth and not is_truth:
        raise TypeError("a comparison's result cannot hold numbers")
    if into is not None and into.is_per_row:
        raise TypeError("what comes from a mean cannot be changed in place; write x = x + y")


def _gives_truth(operation: str, operands: tuple[Any, ...]) -> bool:
    values = operands[1:] if operation == "where" else operands
    return operation in _COMPARISONS or all(map(_is_truth, values))


def _is_truth(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "is_truth", False)
