import numpy as np
import pytest

from training.data import Split, load_data
from training.data.selection import attack_order


def order_of(labels, **options):
    labels = np.asarray(labels, "int32")
    return attack_order(Split(None, np.arange(len(labels)), labels, (1, 1, 1)), **options)


def labels_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize("sizes", [[15, 15], [190, 10], [1000] * 10, [3] * 200, [7]])
def test_a_shuffled_test_set_keeps_its_order(sizes):
    for seed in range(10):
        order = order_of(np.random.default_rng(seed).permutation(labels_of(sizes)))
        assert (order.rows == np.arange(sum(sizes))).all() and order.note(5) is None


def test_the_packaged_digits_keep_their_order():
    assert not attack_order(load_data("mnist-sample", need_train=False).test).is_stratified


@pytest.mark.parametrize(
    "labels",
    [
        labels_of([3, 3]),
        labels_of([950, 48, 2])[::-1],
        np.tile(labels_of([100] * 4), 2),
        np.r_[np.arange(200) % 2, np.zeros(1800, int)],
        np.r_[np.arange(300) % 10 == 0, np.arange(300) % 10 > 0].astype(int),
    ],
    ids=["tiny", "rare", "sorted twice", "in turn", "skewed"],
)
def test_every_prefix_of_an_ordered_test_set_is_made_stratified(labels):
    order, sizes = order_of(labels), np.bincount(labels)
    assert sorted(order.rows) == list(range(len(labels))) and "stratified" in order.note(4)
    for count in range(len(sizes), len(labels) + 1):
        counts = np.bincount(order.first(count).labels, minlength=len(sizes))
        assert counts.all() and np.abs(counts - sizes * count / len(labels)).max() <= 2
    assert (order_of(labels).rows == order.rows).all()
    assert (order_of(labels, rules=1).rows == np.arange(len(labels))).all()
