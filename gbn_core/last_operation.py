"""Reads how an output is computed from the end of a graph: in any of the frameworks."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

# A "blend" is fixed arithmetic on softmaxes or sigmoids; a "weighted blend" has a dense layer.
LastOperation = Literal["softmax", "sigmoid", "blend", "weighted blend", "linear", "unknown"]
# From a node to the name of its operation, and the nodes that it reads.
Describe = Callable[[Any], tuple[str, Sequence[Any]]]
IMAGES = "images"

_SQUASHING: dict[str, LastOperation] = {
    "softmax": "softmax", "qlinearsoftmax": "softmax",
    "sigmoid": "sigmoid", "qlinearsigmoid": "sigmoid",
}  # fmt: skip
_PASSING = {
    "identity", "cast", "ensureshape", "reshape", "squeeze", "unsqueeze", "expanddims", "flatten",
    "view", "unsafeview", "tocopy", "clone", "alias", "quantizelinear", "dequantizelinear",
}  # fmt: skip
_LINEAR = {
    "biasadd", "matmul", "gemm", "conv", "conv2d", "addmm", "mm", "mv", "convolution", "qgemm",
    "qlinearmatmul", "qlinearconv",
}  # fmt: skip
_ARITHMETIC = {
    "add", "addv2", "addn", "sub", "rsub", "mul", "div", "realdiv", "mean", "sum", "reducemean",
    "reducesum", "max", "min", "maximum", "minimum", "concat", "concatv2", "cat", "pack", "stack",
    "slice", "stridedslice", "select", "gather",
}  # fmt: skip
_OF_NO_PIXEL = {"shape", "readvariableop"}
_DEPTH = 12


def final_activation(output: Any, describe: Describe) -> Any:
    """The softmax or sigmoid whose values `output` holds, or None. It was given the scores."""
    name, inputs = describe(output)
    if name.lower() in _PASSING and inputs:
        return final_activation(inputs[0], describe)
    return output if name.lower() in _SQUASHING else None


def last_operation_of(output: Any, describe: Describe) -> LastOperation:
    def is_constant(node: Any, depth: int = 6) -> bool:
        name, inputs = describe(node)
        if name.lower() in _OF_NO_PIXEL:
            return True
        return name != IMAGES and depth > 0 and all(is_constant(each, depth - 1) for each in inputs)

    def visit(node: Any, depth: int) -> LastOperation:
        name, inputs = describe(node)
        name = name.lower()
        if name in _SQUASHING:
            return _SQUASHING[name]
        if not depth or name not in _PASSING | _LINEAR | _ARITHMETIC:
            return "unknown"
        before = {visit(each, depth - 1) for each in inputs if not is_constant(each)}
        if name in _PASSING and len(before) == 1:
            return before.pop()
        if before and before.isdisjoint(("linear", "unknown")):
            return "weighted blend" if name in _LINEAR or "weighted blend" in before else "blend"
        is_bias = name in ("add", "addv2") and before == {"linear"}
        return "linear" if name in _LINEAR or is_bias else "unknown"

    return visit(output, _DEPTH)
