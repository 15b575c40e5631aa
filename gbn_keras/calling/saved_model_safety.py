"""Finds the operations in a SavedModel that touch files or run Python, before any of it runs."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from gbn_keras.backend import private

# Every SavedModel holds these, to save and restore its own variables.
_SAVING, _RESTORING = ("SaveV2", "MergeV2Checkpoints"), ("RestoreV2",)
# An operation that keeps state or has an effect must be one of these.
_HARMLESS = re.compile(
    r"Assert|PrintV2|StatefulPartitionedCall|If|While|Case|XlaCallModule|CheckNumerics(V2)?"
    r"|Variable(V2)?|Var(HandleOp|IsInitializedOp)|IsVariableInitialized|VariableShape"
    r"|(Read|Assign|AssignAdd|AssignSub)VariableOp|ReadVariablesOp|DestroyResourceOp"
    r"|DisableCopyOnRead|Resource(Gather|Scatter|Apply|SparseApply|StridedSlice)\w*"
    r"|Random(Uniform|StandardNormal|Shuffle|Gamma|Poisson)\w*|TruncatedNormal|Multinomial"
    r"|Rng(Read|Skip)\w*|Stateful(Uniform|StandardNormal|TruncatedNormal)\w*|Empty|Timestamp"
    r"|(TensorArray|Stack|LookupTable|\w*HashTable)\w*|InitializeTable(V2)?|CudnnRNN\w*"
)
# TensorFlow declares some of these free of effects.
_REACHING_OUT = re.compile(
    r"File|PyFunc|Dataset|ImmutableConst|Debug|Reader|Save|Restore|Checkpoint|Remap|Remote|Rpc"
)


def unsafe_operation(folder: Path) -> str | None:
    stored = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return next((found for graph in stored.meta_graphs for found in _unsafe_in(graph)), None)


def _unsafe_in(graph: Any) -> Iterator[str]:
    saver, outer = graph.saver_def, graph.graph_def.node
    # The nodes of each function by its name, and each node outside any by its name and a colon.
    parts: dict[str, list[Any]] = collections.defaultdict(list)
    for each in graph.graph_def.library.function:
        parts[each.signature.name] += each.node_def
    functions = set(parts)
    for node in outer:
        parts[_outer(node.name)].append(node)
    for node in (node for nodes in parts.values() for node in nodes):
        if node.op not in (*_SAVING, *_RESTORING) and _is_unsafe(node):
            yield node.op

    def reached(*names: str) -> set[str]:
        seen, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) in parts and name not in seen:
                seen.add(name)
                for node in parts[name]:
                    waiting += [node.op, *_named_in(node)]
                    waiting += [] if name in functions else map(_outer, node.input)
        return seen

    restoring = reached(_outer(saver.restore_op_name))
    others = functions - restoring - reached(_outer(saver.save_tensor_name))
    used = reached(*others, *_entry_functions(graph), *map(_outer, _entry_nodes(graph)))
    for names, refused in ((used, (*_SAVING, *_RESTORING)), (restoring, _SAVING)):
        yield from (node.op for name in names for node in parts[name] if node.op in refused)


def _outer(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0] + ":"


def _is_unsafe(node: Any) -> bool:
    if node.op == "PrintV2" and node.attr["output_stream"].s.startswith(b"file:"):
        return True
    # A name that TensorFlow does not know is a function's, or else fails to load.
    if (is_stateful := private.is_stateful(node.op)) is None or _HARMLESS.fullmatch(node.op):
        return False
    return is_stateful or (node.op != "ShardedFilename" and bool(_REACHING_OUT.search(node.op)))


def _named_in(node: Any) -> Iterator[str]:
    """What its attributes name, which may be functions."""
    for value in node.attr.values():
        yield value.s.decode(errors="replace")
        for function in (value.func, *value.list.func):
            yield function.name
            yield from _named_in(function)


def _strings(*messages: Any) -> list[str]:
    texts = (text_format.MessageToString(each, as_utf8=True) for each in messages)
    return [found for text in texts for found in re.findall(r': "(.+)"\n', text)]


def _entry_functions(graph: Any) -> list[str]:
    """Those that TensorFlow may call itself, as methods, as gradients or in another's place."""
    library = graph.graph_def.library
    swapped = [each.signature.name for each in library.function if "api_implements" in each.attr]
    gradients = *library.gradient, *library.registered_gradients
    return swapped + _strings(*graph.object_graph_def.nodes, *gradients)


def _entry_nodes(graph: Any) -> Iterator[str]:
    """Those that a signature or a model of TensorFlow 1 may run, apart from the saver."""
    yield from _strings(*graph.signature_def.values())
    for key, collection in graph.collection_def.items():
        yield from collection.node_list.value
        if key.endswith("variables"):
            yield from _strings(*map(VariableDef.FromString, collection.bytes_list.value))
