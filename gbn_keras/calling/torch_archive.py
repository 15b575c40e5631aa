"""Reads a `.pt2` file as data. `torch.export.load` would unpickle it, and evaluate text in it."""

import json
import operator
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gbn_core.errors import InputError
from gbn_keras.calling.torch_module import TorchSource

SCHEMA = 8
_DTYPES = {
    1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64, 6: torch.float16,
    7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16,
}  # fmt: skip
_MEMORY_FORMATS = {
    1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d,
    4: torch.preserve_format,
}  # fmt: skip
_ON_SIZES = ("add", "sub", "mul", "floordiv", "truediv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
_REACHING_OUT = ("from_file", "_print")
_FIXED = {"none": None, "layout": torch.strided, "device": torch.device("cpu")}
_PLAIN = ("int", "ints", "int_lists", "bool", "bools", "string", "strings")


def read(path: Path) -> TorchSource:
    with zipfile.ZipFile(path) as archive:
        program = _Program(path, archive)
    source = TorchSource(program)
    source.name = str(path)
    source.declare(program.declared)
    shape = (source.fixed_batch, *(source.input_shape or ()))
    if None not in shape and _takes_any_batch(source, shape):
        source.fixed_batch = None
    return source


def _takes_any_batch(source: TorchSource, shape: tuple[Any, ...]) -> bool:
    """Most programs never use the batch size that they were exported with."""
    inputs = np.random.default_rng(0).random((2 * shape[0], *shape[1:]), "float32")
    try:
        whole, halves = source.run(inputs), [source.run(half) for half in np.split(inputs, 2)]
        for name, outputs in whole.items():
            joined = np.concatenate([half[name] for half in halves])
            tolerance = 1e-4 * np.abs(joined).max()
            if outputs.shape != joined.shape or not np.allclose(outputs, joined, 0, tolerance):
                return False
    except (RuntimeError, ValueError):
        return False
    return True


class _Program(torch.nn.Module):
    """Calls the graph's ATen operators one by one, on the CPU."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        super().__init__()
        self.path, root = path, archive.namelist()[0].partition("/")[0]
        if f"{root}/models/model.json" not in archive.namelist():
            raise self._refusal("is not in the layout of today's torch.export.save")
        stored = json.loads(archive.read(f"{root}/models/model.json"))
        if stored["schema_version"]["major"] != SCHEMA:
            raise self._refusal(f"has schema {stored['schema_version']['major']}, not {SCHEMA}")
        graph, signature = (stored["graph_module"][key] for key in ("graph", "signature"))
        tensors = self._tensors(archive, root)
        self.stored_tensors, self.inputs = {}, []
        for [(kind, spec)] in map(dict.items, signature["input_specs"]):
            if kind == "user_input":
                self.inputs.append(_name(spec["arg"]))
            elif kind in ("parameter", "buffer", "tensor_constant"):
                self.stored_tensors[spec["arg"]["name"]] = tensors[spec[f"{kind}_name"]]
            elif kind != "constant_input":
                raise self._refusal(f"holds a {kind}")
        self.declared = [
            ([size.get("as_int") for size in meta["sizes"]], str(_DTYPES[meta["dtype"]]))
            for meta in (graph["tensor_values"][name] for name in self.inputs)
        ]
        dtype = _DTYPES[graph["tensor_values"][self.inputs[0]]["dtype"]]
        self.register_buffer("precision", torch.zeros((), dtype=dtype))
        self.steps = [
            (self._operator(node["target"]), node)
            for node in graph["nodes"]
            # These only repeat the sizes and the device of the export.
            if not node["target"].startswith(
                ("torch.ops.aten._assert", "torch.ops.aten.sym_constr")
            )
        ]
        results = [
            each["user_output"] for each in signature["output_specs"] if "user_output" in each
        ]
        names = _output_names(stored["graph_module"]["module_call_graph"][0], len(results))
        self.results = {name: each["arg"] for name, each in zip(names, results, strict=True)}

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} {reason}, so it cannot be opened without running code from it. If you "
            "trust it, call gbn.wrap(torch.export.load(path).module()) in Python."
        )

    def _tensors(self, archive: zipfile.ZipFile, root: str) -> dict[str, torch.Tensor]:
        tensors = {}
        for kind in ("weights", "constants"):
            folder = f"{root}/data/{kind}"
            if f"{folder}/model_{kind}_config.json" not in archive.namelist():
                raise self._refusal(f"has pickled {kind}")
            config = json.loads(archive.read(f"{folder}/model_{kind}_config.json"))["config"]
            for name, entry in config.items():
                if entry["use_pickle"]:
                    raise self._refusal(f"has {name} as a pickle")
                meta, content = entry["tensor_meta"], archive.read(f"{folder}/{entry['path_name']}")
                flat = torch.tensor(np.frombuffer(content, "uint8")).view(_DTYPES[meta["dtype"]])
                sizes, strides = (
                    [each["as_int"] for each in meta[k]] for k in ("sizes", "strides")
                )
                tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return tensors

    def _operator(self, target: str) -> Callable[..., Any]:
        match target.split("."):
            case ["_operator", name] if name in _ON_SIZES:
                return getattr(operator, name)
            case ["torch", "ops", "aten", name, overload] if name not in _REACHING_OUT:
                # The dispatcher knows the tensor kernels, and none of TorchScript's built-ins.
                kernel = f"aten::{name}" + ("" if overload == "default" else f".{overload}")
                if torch._C._dispatch_has_kernel(kernel):
                    return getattr(getattr(torch.ops.aten, name), overload)
        raise self._refusal(f"calls {target}, which is no plain tensor operation")

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        known: dict[str, Any] = {**self.stored_tensors, self.inputs[0]: images}
        for function, node in self.steps:
            given = [(each, self._value(each["arg"], known)) for each in node["inputs"]]
            returned = function(
                *(value for each, value in given if each.get("kind") != 2),
                **{each["name"]: value for each, value in given if each.get("kind") == 2},
            )
            is_several = len(node["outputs"]) > 1
            for place, value in zip(node["outputs"], returned if is_several else [returned]):  # noqa: B905
                if "as_tensors" in place:
                    known.update(zip(map(_name, place["as_tensors"]), value, strict=True))
                elif "as_none" not in place:
                    known[_name(place)] = value
        return {name: self._value(each, known) for name, each in self.results.items()}

    def _value(self, argument: dict[str, Any], known: dict[str, Any]) -> Any:
        [(tag, content)] = argument.items()
        match kind := tag.removeprefix("as_"):
            case "name":
                return known[content]
            case "tensor" | "optional_tensor" | "sym_int" | "sym_bool" | "sym_float":
                return self._value(content, known)
            case "tensors" | "optional_tensors" | "sym_ints" | "sym_bools" | "sym_floats":
                return [self._value(each, known) for each in content]
            case "float":
                return float(content)
            case "floats":
                return list(map(float, content))
            case "scalar_type":
                return _DTYPES[content]
            case "memory_format":
                return _MEMORY_FORMATS[content]
            case "none" | "layout" | "device":
                return _FIXED[kind]
        if kind not in _PLAIN:
            raise self._refusal(f"has an argument of the kind {kind}")
        return content


def _name(argument: Any) -> str:
    while isinstance(argument, dict):
        [argument] = argument.values()
    return argument


def _output_names(entry: dict[str, Any], count: int) -> list[str]:
    """A returned dict's keys, or else the indices."""
    structure = json.loads(entry["signature"]["out_spec"])[1]
    keys = json.loads(structure["context"]) if "dict" in str(structure["type"]).lower() else []
    return list(map(str, keys if len(keys) == count else range(count)))
