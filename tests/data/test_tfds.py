import hashlib
import http.server
import os
import socket
import threading

os.environ.setdefault("NO_GCE_CHECK", "true")

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import resource

from gbn_core.errors import InputError
from tests.data.helpers import bytes_of, noise
from training.data import describe_resize, digest, load_data, network
from training.data.network import any_reachable

IMAGES = noise(30, 6, 8, 3)


class LocalNoise(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    shape = (6, 8, 3)

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=self.shape),
            "kind": tfds.features.ClassLabel(names=["odd", "even"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "kind"),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager):
        labels = 1 - np.arange(30) % 2
        return {
            "train": self._generate_examples(IMAGES[:20], labels[:20]),
            "validation": self._generate_examples(IMAGES[20:], labels[20:]),
            "test": self._generate_examples(IMAGES[:2], [-1, -1]),
        }

    def _generate_examples(self, images, labels):
        for key, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield key, {"picture": image, "kind": label}


class LocalMixedSizes(LocalNoise):
    shape = (None, None, 3)

    def _split_generators(self, dl_manager):
        sizes = [(96, 128)] * 8 + [(9, 5)] * 2
        images = [np.full((*size, 3), number, np.uint8) for number, size in enumerate(sizes)]
        return {"train": self._generate_examples(images, np.arange(10) % 2)}


def url_infos(*files):
    checksum = hashlib.sha256(b"content").hexdigest()
    return {
        f"http://127.0.0.1/{file}": tfds.download.checksums.UrlInfo(7, checksum, file)
        for file in files
    }


class LocalFetched(LocalNoise):
    url_infos = url_infos("a.bin", "b.bin")

    def _split_generators(self, dl_manager):
        dl_manager.download(list(self.url_infos))
        return super()._split_generators(dl_manager)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "prepared"))
    monkeypatch.setattr(network, "any_reachable", lambda urls: False)
    monkeypatch.setattr(
        tfds.download.DownloadManager, "_download", lambda *_: pytest.fail("began a download")
    )


def test_a_data_set_is_prepared_once_and_read_in_stored_order(tmp_path, monkeypatch):
    data = load_data("local_noise")
    assert (data.class_names, describe_resize(data)) == (("odd", "even"), None)
    np.testing.assert_array_equal(bytes_of(data.train), IMAGES[:20])
    np.testing.assert_array_equal(bytes_of(data.test), IMAGES[20:])
    assert data.test.labels.tolist() == [1, 0] * 5

    monkeypatch.setattr(LocalNoise, "url_infos", url_infos("noise.zip"))
    assert digest(load_data("local_noise", need_train=False).test) == digest(data.test)
    swapped = load_data("local_noise", class_names=["even", "odd"], need_train=False)
    assert swapped.test.labels.tolist() == [0, 1] * 5

    (shard,) = tmp_path.rglob("*validation.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"local_noise/1\.0\.0 is damaged"):
        load_data("local_noise")


def test_files_fetched_by_hand_need_no_network(tmp_path):
    manual = tmp_path / "prepared/downloads/manual"
    manual.mkdir(parents=True)
    (manual / "a.bin").write_bytes(b"content")
    with pytest.raises(InputError, match=r"b\.bin cannot be reached.*downloads/manual"):
        load_data("local_fetched")
    (manual / "b.bin").write_bytes(b"content")
    data = load_data("local_fetched")
    np.testing.assert_array_equal(bytes_of(data.test), IMAGES[20:])
    assert list(data.left_out) == ["test"]


def test_earlier_downloads_need_no_network(tmp_path):
    folder = tmp_path / "prepared/downloads/local_fetched"
    folder.mkdir(parents=True)
    for url, info in LocalFetched.url_infos.items():
        path = folder / resource.get_dl_fname(url, info.checksum)
        path.write_bytes(b"content")
        resource.write_info_file(url, path, "local_fetched", info.filename, info)
    assert len(load_data("local_fetched").test) == 10


@pytest.mark.parametrize("builder", [LocalNoise, LocalMixedSizes])
def test_array_records_equal_the_default_format(tmp_path, monkeypatch, builder):
    expected = load_data(builder.name)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "records"))
    builder(file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    data = load_data(builder.name)
    assert digest(data.train) == digest(expected.train)
    assert digest(data.test) == digest(expected.test)

    (shard,) = (tmp_path / "records").rglob("*train.array_record*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match="is damaged"):
        load_data(builder.name)


def test_mixed_sizes_and_no_test_split():
    data = load_data("local_mixed_sizes")
    assert "48x64 RGB" in describe_resize(data)
    shades = [bytes_of(split)[:, 0, 0, 0] for split in (data.train, data.test)]
    assert sorted(np.concatenate(shades)) == list(range(10))
    np.testing.assert_array_equal(data.test.labels, shades[1] % 2)
    assert set(data.test.labels) == {0, 1}


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_without_a_network_the_alternatives_are_named(name):
    with pytest.raises(InputError, match=r"cannot be reached.*mnist-sample.*\.npz.*folder"):
        load_data(name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("fotos", "does not exist.*Did you mean photos"),
        ("cifar1O.npz", "does not exist"),
        ("mnist.npz", "does not exist"),
        ("photos/trian", "does not exist"),
        ("data/mnist", "does not exist"),
        ("mnist/train", "does not exist"),
        ("./mnist", "does not exist"),
        ("iris", "does not pair each image with one class"),
    ],
)
def test_a_wrong_name_is_not_blamed_on_the_network(tmp_path, source, message):
    (tmp_path / "photos").mkdir()
    with pytest.raises(InputError, match=message) as refusal:
        load_data(source)
    assert "network" not in str(refusal.value)


def test_reachability_tells_an_answer_from_silence(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert any_reachable([f"http://127.0.0.1:{server.server_port}/answers-501"])
    monkeypatch.setattr(network, "PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert not any_reachable([f"http://127.0.0.1:{silent.getsockname()[1]}/"])
