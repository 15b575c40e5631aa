"""The radii that an export carries, and the seal which shows that they are still its own.

An export holds its constants as plain numbers. They prove nothing once another tool has quantized
or edited it, so its radii are read only while it has the digest that it was written with.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gbn_core.errors import InputError
from gbn_core.predictor import Predictor
from gbn_core.source import in_batches

OUTPUT = "certified_radii"
_SEAL = "gbn_keras_proof"

# From images to `(batch, 3)` radii, in the order l1, l2, linf.
Certifier = Callable[[np.ndarray], np.ndarray]


class NoProof(InputError):
    """The model was never built for a proof."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} has no proof, which takes a model that is built for one. Train it with "
            "`gbn-train --method certified`, or build gbn.models.lipschitz_net and train that "
            'with method="certified".'
        )


class LostProof(InputError):
    """The model was built for a proof, and has been changed or is called so that none holds."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} has no proof any more, because {cause}.")


def require_plain_call(predictor: Predictor) -> None:
    """The constants are for the model's own input and logits."""
    stated = predictor.preprocessing
    changes_images = stated.scale not in (None, 1) or stated.mean or stated.std or stated.bgr
    if changes_images or predictor.layout.is_channels_first:
        cause = "its images are preprocessed. It takes them in [0, 1] as they are"
        raise LostProof(predictor.source.name, cause)
    if predictor.output_type.returns == "probabilities" or predictor.output == OUTPUT:
        raise LostProof(predictor.source.name, "its logits are not read as its logits")


def seal(path: Path) -> None:
    """Stores the digest of an ONNX file or a SavedModel in it."""
    digest = _digests(path)[0]
    if path.is_dir():
        (path / "assets.extra" / _SEAL).write_text(digest)
        return
    import onnx

    model = onnx.load(path, "protobuf")
    model.metadata_props.add(key=_SEAL, value=digest)
    path.write_bytes(model.SerializeToString())


def _digests(path: Path) -> tuple[str, str | None]:
    """That of what the export computes, and the one that it was sealed with."""
    if path.is_dir():
        files = [path / "saved_model.pb", *sorted(path.glob("variables/variables.*"))]
        content = b"".join(file.read_bytes() for file in files if file.is_file())
        kept = path / "assets.extra" / _SEAL
        sealed = kept.read_text(errors="replace").strip() if kept.is_file() else None
    else:
        import onnx

        model = onnx.load(path, "protobuf", load_external_data=False)
        sealed = {each.key: each.value for each in model.metadata_props}.get(_SEAL)
        del model.metadata_props[:]
        content = model.SerializeToString(deterministic=True)
    return hashlib.sha256(content).hexdigest(), sealed


def exported_certifier(predictor: Predictor) -> Certifier:
    """Reads the radii of an ONNX file or a SavedModel."""
    source = predictor.source
    is_ours = hasattr(source, "metadata") and source.metadata.is_stored
    if not is_ours or OUTPUT not in source.run(predictor.first_inputs()):
        raise NoProof(source.name)
    found, sealed = _digests(Path(source.name))
    if found != sealed:
        cause = "the file is not as it was exported. Export the Keras model again"
        raise LostProof(source.name, cause)
    require_plain_call(predictor)

    def radii(images: np.ndarray) -> np.ndarray:
        return source.run(np.ascontiguousarray(predictor.inputs(images)))[OUTPUT]

    return lambda images: in_batches(radii, predictor.batch_size, images)
