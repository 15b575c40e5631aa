"""Reads a `.pt2` file as data. `torch.export.load` would unpickle it, and evaluate text in it."""

import contextlib
import functools
import json
import operator
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gbn_core.errors import InputError
from gbn_core.locating import untrusted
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
# The operators that a file may call: those that PyTorch gives one of these tags, and these names.
_TAGS = {torch.Tag.core, torch.Tag.pointwise, torch.Tag.reduction}
_NAMES = re.compile(
    r"(linear|bilinear|matmul|mv|dot|outer|einsum|tensordot|baddbmm|addmv|cdist|cosine_similarity"
    r"|conv(_transpose)?[123]d|_convolution|im2col|unfold|(adaptive_)?(avg|max)_pool[123]d"
    r"|(batch|layer|group|instance|rms)_norm|_?native_batch_norm\w*|_weight_norm|linalg_\w*norm|norm"
    r"|scaled_dot_product_attention|_native_multi_head_attention|_transformer_encoder_layer_fwd"
    r"|lstm|gru|rnn_(tanh|relu)|(log_|_safe_)?softmax|log_sigmoid|prelu|rrelu|glu|softplus|threshold"
    r"|hard(swish|sigmoid|shrink)|softshrink|relu6|mish|[cs]?elu|(feature_|alpha_)*dropout"
    r"|_?upsample_(nearest|linear|bilinear|bicubic|trilinear)(_exact)?[123]d(_aa)?|grid_sampler"
    r"|affine_grid_generator|pixel_(un)?shuffle|channel_shuffle|pad|(reflection|replication)_pad[123]d"
    r"|(view|reshape|expand|type)_as|_unsafe_view|reshape|(un)?flatten|contiguous|detach|to|t|mT"
    r"|numpy_T|transpose|swap(axes|dims)|move(dim|axis)|broadcast_(to|tensors)|narrow|chunk|split"
    r"|tensor_split|unbind|[hv]?stack|concat(enate)?|tile|repeat_interleave|roll|rot90|meshgrid"
    r"|tri[ul]|diag|eye|linspace|one_hot|masked_select|index_(add|copy|fill)|take_along_dim|argsort"
    r"|(new_)?(zeros|ones|full|empty|randn?)(_like)?|zero|lift_fresh(_copy)?|item|sym_\w+|median"
    r"|(std|var)(_mean)?|logsumexp|cumprod|floor_divide|divide|multiply|subtract|negative|absolute"
    r"|(greater|less)(_equal)?|not_equal|flip(lr|ud)|ravel|diff|kron|pairwise_distance|bucketize"
    r"|(view|slice|select|permute|transpose|expand|alias|detach|(un)?squeeze)_copy|randint|normal"
    r"|__(i?and|i?or|i?xor)__|fft_\w+|view_as_(real|complex)|real|imag|complex|fake_quantize_\w+)_?"
)
_BLOCKS = "torch.ops.higher_order.wrap_with_"
_FIXED = {"none": None, "graph": None, "layout": torch.strided, "device": torch.device("cpu")}
_PLAIN = ("int", "ints", "int_lists", "bool", "bools", "string", "strings")

Step = tuple[Callable[..., Any], dict[str, Any]]


def read(path: Path, trust: bool = False) -> TorchSource:
    with zipfile.ZipFile(path) as archive:
        program = _Program(path, archive, trust)
    source = TorchSource(program)
    source.name = str(path)
    source.declare(program.declared)
    # Its gradients are taken on floats, on which it may compute something else.
    source.is_translation = source.takes_bytes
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

    def __init__(self, path: Path, archive: zipfile.ZipFile, trust: bool) -> None:
        super().__init__()
        self.path, self.trust, root = path, trust, archive.namelist()[0].partition("/")[0]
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
        self.steps = self._steps(graph)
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

    def _steps(self, graph: dict[str, Any]) -> list[Step]:
        # These only repeat the sizes and the device of the export.
        idle = ("torch.ops.aten._assert", "torch.ops.aten.sym_constr")
        nodes = [node for node in graph["nodes"] if not node["target"].startswith(idle)]
        return [(self._operator(node), node) for node in nodes]

    def _operator(self, node: dict[str, Any]) -> Callable[..., Any]:
        target = node["target"]
        if target in (f"{_BLOCKS}set_grad_enabled", f"{_BLOCKS}autocast"):
            arguments = (each["arg"] for each in node["inputs"])
            [graph] = [each["as_graph"]["graph"] for each in arguments if "as_graph" in each]
            return functools.partial(self._block, graph, self._steps(graph), "autocast" in target)
        match target.split("."):
            case ["_operator", name] if name in _ON_SIZES:
                return getattr(operator, name)
            case ["torch", "ops", "aten", name, overload]:
                # The dispatcher knows the tensor kernels, and none of TorchScript's built-ins.
                kernel = f"aten::{name}" + ("" if overload == "default" else f".{overload}")
                if torch._C._dispatch_has_kernel(kernel):
                    if not (self.trust or _is_listed(name)):
                        raise untrusted(self.path, f"calls {target}, which is not known to be safe")
                    return getattr(getattr(torch.ops.aten, name), overload)
        raise self._refusal(f"calls {target}, which is no plain tensor operation")

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        known: dict[str, Any] = {**self.stored_tensors, self.inputs[0]: images}
        self._run(self.steps, known)
        return {name: self._value(each, known) for name, each in self.results.items()}

    def _block(self, graph: Any, steps: list[Step], is_autocast: bool, *arguments: Any) -> Any:
        """Its arguments are its settings, its graph, and that graph's inputs. `no_grad` is idle."""
        count = 4 if is_autocast else 1
        known = dict(zip(map(_name, graph["inputs"]), arguments[count + 1 :], strict=True))
        with torch.autocast(*arguments[:count]) if is_autocast else contextlib.nullcontext():
            self._run(steps, known)
        results = [self._value(each, known) for each in graph["outputs"]]
        return results[0] if len(results) == 1 else results

    def _run(self, steps: list[Step], known: dict[str, Any]) -> None:
        for function, node in steps:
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
            case "none" | "graph" | "layout" | "device":
                return _FIXED[kind]
        if kind not in _PLAIN:
            raise self._refusal(f"has an argument of the kind {kind}")
        return content


def _is_listed(name: str) -> bool:
    """An operator that works in place goes by the tags of the one that does not."""
    forms = getattr(torch.ops.aten, name.removesuffix("_"), None)
    tags = {tag for form in forms.overloads() for tag in getattr(forms, form).tags} if forms else ()
    return bool(_NAMES.fullmatch(name) or _TAGS.intersection(tags))


def _name(argument: Any) -> str:
    while isinstance(argument, dict):
        [argument] = argument.values()
    return argument


def _output_names(entry: dict[str, Any], count: int) -> list[str]:
    """A returned dict's keys, or else the indices."""
    structure = json.loads(entry["signature"]["out_spec"])[1]
    keys = json.loads(structure["context"]) if "dict" in str(structure["type"]).lower() else []
    return list(map(str, keys if len(keys) == count else range(count)))
