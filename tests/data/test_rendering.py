"""Odd files load as a viewer shows them, and each resize rule does what it says."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gbn_core.errors import InputError
from tests.data.helpers import bytes_of, noise, save_folder, save_image, save_npz, tiff
from training.data import describe_data, load_data, read_image, survey

SHOWN = np.linspace(0, 1, 6 * 8).reshape(6, 8)


def levels(shown, bits):
    return np.rint(shown * (2**bits - 1)).astype(np.uint16)


def colour_png(values):
    def chunk(kind, content):
        checked = kind + content
        return struct.pack(">I", len(content)) + checked + struct.pack(">I", zlib.crc32(checked))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


TWELVE = levels(SHOWN, 12)
FILES = {
    "12-bit.tif": tiff(TWELVE, 12),
    "12-bit-big-endian.tif": tiff(TWELVE, 12, order=">"),
    "12-bit-white-zero.tif": tiff(4095 - TWELVE, 12, photometric=0),
    "white-zero.tif": tiff(levels(1 - SHOWN, 16), 16, photometric=0),
    "white-zero-big-endian.tif": tiff(levels(1 - SHOWN, 16), 16, photometric=0, order=">"),
    "sideways.tif": tiff(levels(np.rot90(SHOWN), 8), 8, orientation=6),
    "sideways-deep.tif": tiff(np.rot90(TWELVE, 3), 16, orientation=8),
    "mirrored.tif": tiff(levels(SHOWN[:, ::-1], 8), 8, orientation=2),
    "colour.tif": tiff(np.dstack([TWELVE] * 3), 16, photometric=2),
    "colour.png": colour_png(np.dstack([TWELVE] * 3)),
    "alpha.png": colour_png(np.dstack([*[TWELVE] * 3, np.full((6, 8), 65535)])),
    "stated.pgm": b"P5 8 6 4095\n" + TWELVE.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("name", FILES)
def test_deep_and_turned_files(tmp_path, name):
    (tmp_path / "test/a").mkdir(parents=True)
    (tmp_path / "test/a" / name).write_bytes(FILES[name])
    found = load_data(str(tmp_path), need_train=False).test.images([0])[0]
    np.testing.assert_allclose(found[..., 0], SHOWN, atol=0.6 / 255)
    np.testing.assert_array_equal(read_image(tmp_path / "test/a" / name, found.shape), found)


@pytest.mark.parametrize("compression", ["tiff_lzw", "raw"])
def test_a_dark_file_that_states_its_depth_stays_dark(tmp_path, compression):
    (tmp_path / "a.tif").write_bytes(tiff(levels(SHOWN / 8, 12), 12))
    save_image(tmp_path / "b.tif", levels(SHOWN / 8, 12), compression=compression)
    for found in (
        read_image(tmp_path / "a.tif", (6, 8, 1)),
        read_image(tmp_path / "b.tif", (6, 8, 1), bit_depth=12),
    ):
        np.testing.assert_allclose(found[..., 0], SHOWN / 8, atol=0.6 / 255)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_data_set_has_one_scale(tmp_path, monkeypatch, bits):
    monkeypatch.setattr(survey, "_MOST_DECODED", 1)
    brightness = {f"test/a/{n}.png": 1 / 3**n for n in range(4)}
    for name, factor in brightness.items():
        save_image(tmp_path / name, levels(SHOWN * factor, bits))
    data = load_data(str(tmp_path), need_train=False)
    assert data.bit_depth == bits
    assert (f"read as {bits}-bit values" in describe_data(data)) == (bits < 16)
    for name, found in zip(data.test.file_names(), data.test.images(slice(None)), strict=True):
        np.testing.assert_allclose(found[..., 0], SHOWN * brightness[name], atol=0.7 / 255)
        np.testing.assert_array_equal(read_image(tmp_path / name, (6, 8, 1), "crop", bits), found)


def test_a_stray_file_of_full_range_leaves_the_others_their_contrast(tmp_path):
    for number in range(120):
        save_image(tmp_path / f"test/a/{number}.png", levels(SHOWN, 12 if number else 16))
    data = load_data(str(tmp_path), need_train=False)
    assert (bytes_of(data.test).max(axis=(1, 2, 3)) == 255).all()
    assert "each read at its own depth: 1." in describe_data(data)
    older = load_data(str(tmp_path), need_train=False, resize="center-crop-bilinear")
    assert "hold 12-bit values, and look dark" in describe_data(older)


def test_colour_that_the_survey_missed_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_DECODED", 0)
    save_folder(tmp_path, [f"test/a/{n}.png" for n in range(5)], shape=(6, 8))
    save_image(tmp_path / "test/a/colour.png", noise(6, 8, 3))
    test = load_data(str(tmp_path), need_train=False).test
    found = bytes_of(test)[test.file_names().index("test/a/colour.png")]
    np.testing.assert_array_equal(found, noise(6, 8, 3))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "tag", [(282, 2, 3, b"72\0\0"), (531, 7, 2, b"\1\0\0\0"), (34665, 4, 1, b"\xff\xff\0\0")]
)
def test_an_odd_tag_does_not_hide_the_orientation(tmp_path, suffix, tag):
    entries = b"".join(struct.pack("<HHI4s", *each) for each in ((274, 3, 1, b"\6\0\0\0"), tag))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    sideways = np.rot90(levels(SHOWN, 8)).astype(np.uint8)
    path = save_image(tmp_path / f"a.{suffix}", sideways, exif=exif, quality=100, lossless=True)
    np.testing.assert_allclose(read_image(path, (6, 8, 1))[..., 0], SHOWN, atol=3 / 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_unreadable_exif_is_ignored(tmp_path, suffix):
    upright = levels(SHOWN, 8).astype(np.uint8)
    options = {"exif": b"Exif\0\0nonsense here", "quality": 100, "lossless": True}
    path = save_image(tmp_path / f"a.{suffix}", upright, **options)
    np.testing.assert_allclose(read_image(path, (6, 8, 1))[..., 0], SHOWN, atol=3 / 255)


@pytest.mark.parametrize("rule", ["crop", "stretch", "pad"])
def test_resize_rules(tmp_path, rule):
    wide = noise(4, 8, 3)
    expected = {
        "crop": wide[:, 2:6],
        "stretch": Image.fromarray(wide).resize((4, 4), Image.Resampling.BILINEAR),
        "pad": np.pad(
            Image.fromarray(wide).resize((4, 2), Image.Resampling.BILINEAR),
            [(1, 1), (0, 0), (0, 0)],
        ),
    }[rule]
    path = save_image(tmp_path / "set/test/a/wide.png", wide)
    np.testing.assert_array_equal(np.rint(255 * read_image(path, (4, 4, 3), rule)), expected)
    for source in tmp_path / "set", save_npz(tmp_path, x_train=None, x_test=wide[None], y_test=[0]):
        data = load_data(str(source), (4, 4), resize=rule, need_train=False)
        np.testing.assert_array_equal(bytes_of(data.test)[0], expected)
        assert data.resize_rule == rule


def test_a_thin_strip_is_padded_and_an_unknown_rule_refused(tmp_path):
    path = save_image(tmp_path / "strip.png", np.full((1, 500), 255, np.uint8))
    assert read_image(path, (3, 3, 1), "pad").sum(axis=(1, 2)).tolist() == [0, 3, 0]
    with pytest.raises(InputError, match="crop, stretch, pad"):
        read_image(path, (3, 3, 1), "squash")


@pytest.mark.parametrize(("side", "name"), [(14, "small.png"), (1024, "large.jpg")])
def test_a_published_rule_scales_the_whole_file_and_keeps_its_centre(tmp_path, side, name):
    path = save_image(tmp_path / name, noise(side, side, 3))
    expected = Image.open(path).resize((16, 16), Image.Resampling.BICUBIC).crop((1, 1, 15, 15))
    found = read_image(path, (14, 14, 3), "crop:0.875:bicubic:floor")
    np.testing.assert_array_equal(np.rint(found * 255), expected)
