import numpy as np
import pytest

from training.data import Split, hold_out, stratified_sample


def split_of(class_sizes):
    """Each image is its own index."""
    labels = np.repeat(np.arange(len(class_sizes), dtype=np.int32), class_sizes)
    return Split(lambda at: at.reshape(-1, 1, 1, 1), np.arange(len(labels)), labels, (1, 1, 1))


def members(split):
    return split.images(slice(None)).ravel().astype(int).tolist()


def test_a_sample_keeps_proportions_and_follows_its_seed():
    split = split_of([600, 300, 0, 100])
    sample = stratified_sample(split, 100, seed=1)
    assert np.bincount(sample.labels).tolist() == [60, 30, 0, 10]
    assert len(set(members(sample))) == 100
    np.testing.assert_array_equal(sample.labels, split.labels[members(sample)])
    assert members(sample) == members(stratified_sample(split, 100, seed=1))
    assert set(members(sample)) != set(members(stratified_sample(split, 100, seed=2)))


def test_a_sample_keeps_rare_classes_and_stops_at_the_whole():
    split = split_of([500, 1, 2])
    assert np.bincount(stratified_sample(split, 10, seed=0).labels).tolist() == [8, 1, 1]
    assert sorted(members(stratified_sample(split, 9999, seed=0))) == list(range(503))


def test_hold_out_partitions_and_every_prefix_is_fair():
    rest, validation = hold_out(split_of([600, 300, 100]), 200, seed=0)
    assert sorted(members(rest) + members(validation)) == list(range(1000))
    assert len(validation) == 200
    for count in range(1, 201):
        seen = np.bincount(validation.labels[:count], minlength=3)
        assert np.abs(seen - count * np.array([0.6, 0.3, 0.1])).max() <= 1


@pytest.mark.parametrize(("count", "held"), [(0, 0), (5, 5), (100, 6)])
def test_hold_out_never_empties_a_class(count, held):
    rest, validation = hold_out(split_of([6, 1, 2]), count, seed=0)
    assert (set(rest.labels), len(validation)) == ({0, 1, 2}, held)
