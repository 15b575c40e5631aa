import struct

import numpy as np
from PIL import Image


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def save_folder(root, names, shape=(6, 8, 3)):
    """Writes a different image under each name, and returns the pixels by name."""
    pixels = {name: noise(*shape, seed=seed) for seed, name in enumerate(names)}
    for name in names:
        save_image(root / name, pixels[name])
    return pixels


def save_npz(folder, **changes):
    """Writes a small valid file, but for `changes`. None leaves a key out."""
    arrays = {
        "x_train": noise(12, 6, 8, 3),
        "y_train": np.arange(12) % 3,
        "x_test": noise(6, 6, 8, 3, seed=1),
        "y_test": np.array([2, 0, 1, 1, 0, 2]),
    } | changes
    path = folder / "data.npz"
    np.savez(path, **{key: array for key, array in arrays.items() if array is not None})
    return str(path)


def bytes_of(split):
    return np.rint(split.images(slice(None)) * 255).astype(np.uint8)


def tiff(levels, bits, photometric=1, orientation=1, order="<"):
    """An uncompressed TIFF, in forms that Pillow does not write."""
    if bits == 12:
        pairs = levels.astype(int).reshape(-1, 2)
        content = b"".join(int(left << 12 | right).to_bytes(3) for left, right in pairs)
    else:
        content = levels.astype(f"{order}u{bits // 8}").tobytes()
    height, width, samples = np.atleast_3d(levels).shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: photometric, 273: 8}
    tags |= {274: orientation, 277: samples, 278: height, 279: len(content)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    return b"".join([header, content, struct.pack(f"{order}H", len(tags)), *entries, bytes(4)])
