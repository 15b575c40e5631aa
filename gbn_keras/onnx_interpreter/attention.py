"""Attention as one operator: ONNX's, and those of ONNX Runtime's optimiser for transformers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter.arithmetic import product
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, Value, aligned, combined


def _in_heads(value: Value, heads: int) -> Tensor:
    """`(batches, batch, heads, tokens, width)`."""
    if len(value.shape) == 3:
        split = value.reshape((*value.shape[:2], heads, value.shape[2] // heads))
        value = split.transpose([0, 2, 1, 3])
    return aligned(value, 4)


def _attended(node: Node, parts: Iterable[Tensor], mask: Any) -> Flow:
    """A mask of floats is added to the scores, and one of bools says which keys count."""
    query, key, value = parts
    (_, heads, queries, width), keys = query.shape[1:], key.shape[3]
    if key.shape[2] != heads:
        key, value = (ops.repeat(each, heads // key.shape[2], axis=2) for each in (key, value))
    scores = ops.matmul(query * (node.attribute("scale") or width**-0.5), ops.swapaxes(key, 3, 4))
    if cap := node.attribute("softcap"):
        scores = cap * ops.tanh(scores / cap)
    if mask is not None and mask.dtype == bool:
        mask = np.where(mask, 0, -np.inf)
    if node.attribute("is_causal") or node.attribute("unidirectional"):
        mask = np.where(np.tri(queries, keys), 0 if mask is None else mask, -np.inf)
    if mask is not None:
        node.refuse("a mask that leaves a query no key", np.isneginf(mask).all(-1).any())
        node.refuse("a mask that is shorter than the keys", mask.shape[-1] != keys)
        scores = scores + aligned(mask, 4)
    mixed = ops.matmul(ops.softmax(scores), value)
    return node.flow(mixed if len(node.shape) == 4 else ops.swapaxes(mixed, 2, 3))


def _refuse_inputs(node: Node, *indices: int) -> None:
    node.refuse("a cache or padded keys", any(node.input(index) is not None for index in indices))


def _standard(node: Node) -> Flow:
    _refuse_inputs(node, 4, 5, 6)
    windows = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    node.refuse("a sliding window", max(windows) >= 0)
    heads = [node.attribute(f"{kind}_num_heads") for kind in ("q", "kv", "kv")]
    return _attended(node, map(_in_heads, node.inputs, heads), node.constant(3))


def _multi_head(node: Node) -> Flow:
    _refuse_inputs(node, 4, 6, 7)
    node.refuse("packed inputs", node.input(2) is None)
    parts = node.inputs[:3]
    if (bias := node.constant(3)) is not None:
        # Keys and values that come in heads have their bias already.
        biases = np.split(bias, [parts[0].shape[-1], 2 * parts[0].shape[-1]])
        parts = [
            combined(lambda x, y: x + y, part, own) if len(part.shape) == 3 else part
            for part, own in zip(parts, biases, strict=True)
        ]
    heads = node.attribute("num_heads")
    return _attended(node, (_in_heads(each, heads) for each in parts), node.constant(5))


def self_attention(node: Node) -> Flow:
    """With the projection to queries, keys and values inside."""
    _refuse_inputs(node, 3, 4)
    node.refuse("rotary embeddings", node.attribute("do_rotary"))
    x, weights = node.inputs[0], node.constant(1)
    projected = product(node.on(x, weights, shape=(*x.shape[:2], weights.shape[1])))
    joined = combined(ops.add, projected, node.input(2, 0)).stacked()
    widths = node.attribute("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    parts = ops.split(joined, np.cumsum(widths[:2]).tolist(), axis=-1)
    heads = node.attribute("num_heads")
    split = (_in_heads(Flow(each, tuple(each.shape[1:])), heads) for each in parts)
    return _attended(node, split, node.constant(5))


OPERATORS: dict[str, Operator] = {
    "Attention": _standard,
    "com.microsoft.Attention": self_attention,
    "com.microsoft.MultiHeadAttention": _multi_head,
}
