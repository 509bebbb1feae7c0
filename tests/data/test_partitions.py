import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.data import dirichlet, from_clients, from_fn, iid, quantity_skew, shards, split

PARTITIONS = [iid, functools.partial(dirichlet, alpha=0.3), shards, quantity_skew]


def numbered(n, classes=10):
    return np.arange(n), np.arange(n) % classes


def assert_each_row_once(parts, n, classes=10):
    x, y = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    assert sorted(x) == list(range(n))
    assert (y == x % classes).all()


@given(
    partition=st.sampled_from([dirichlet, quantity_skew]),
    clients=st.integers(1, 30),
    min_size=st.integers(0, 6),
    spare=st.integers(1, 100) | st.just(1),
    alpha=st.sampled_from([1e-300, 1e-6, 0.01, 0.5, 100, 1e308]),
    seed=st.integers(0, 2**40),
)
def test_any_skew_uses_each_row_once(partition, clients, min_size, spare, alpha, seed):
    n = clients * min_size + spare
    data = partition(numbered(n), clients, alpha, seed, min_size)
    assert data.client_ids == range(clients)
    assert data.sizes.min() >= min_size
    assert_each_row_once([data.pooled()], n)


@given(clients=st.integers(1, 20), each=st.integers(1, 4), spare=st.integers(0, 50))
def test_even_partitions_use_each_row_once(clients, each, spare):
    n = clients * each + spare
    for data, slack in (iid(numbered(n), clients), 1), (shards(numbered(n), clients, each), each):
        assert np.ptp(data.sizes) <= slack
        assert_each_row_once([data.pooled()], n)


@pytest.mark.parametrize("partition", PARTITIONS)
def test_the_seed_alone_decides(partition):
    before = np.random.get_state()
    a, b, c = (partition(numbered(200), 5, seed=seed).digest() for seed in (1, 1, 2))
    assert a == b != c
    np.testing.assert_equal(np.random.get_state(), before)


@pytest.mark.parametrize("partition", PARTITIONS)
def test_nests_and_weights_stay_with_their_rows(partition):
    x, y = numbered(60)
    pooled = partition(({"a": x, "b": -x}, y, x / 2), 4).pooled()
    np.testing.assert_equal(pooled[0]["b"], -pooled[0]["a"])
    np.testing.assert_equal(pooled[2], pooled[0]["a"] / 2)


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_dirichlet_variance(alpha):
    data = dirichlet(numbered(200_000, classes=400), 5, alpha, min_size=0)
    shares = np.array([np.bincount(data[c][1], minlength=400) for c in data]) / 500
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.1)


def test_rounding_favours_no_client():
    sizes = dirichlet(numbered(4000, classes=4000), 4, alpha=1e6).sizes
    assert sizes.between(900, 1100).all()


def test_shards_give_two_labels_each():
    data = shards(numbered(6000), 100)
    assert set(data.sizes) == {60}
    assert max(len(set(data[c][1])) for c in data) == 2


def test_quantity_skew_changes_sizes_and_not_labels():
    data = quantity_skew(numbered(20_000, classes=2), 10, alpha=0.3, min_size=300)
    assert data.sizes.max() > 10 * data.sizes.min()
    assert all(abs(data[c][1].mean() - 0.5) < 0.1 for c in data)


def test_every_spelling_of_the_labels_gives_the_same_partition():
    x, y = numbered(100, classes=3)
    expected = dirichlet((x, y), 4, 0.5).pooled()[0]
    for labels in np.eye(3)[y], y[:, None], y.astype(float), np.array(list("abc"))[y]:
        np.testing.assert_equal(dirichlet((x, labels), 4, 0.5).pooled()[0], expected)
    np.testing.assert_equal(dirichlet((x, x / 7), 4, 0.5, by=y).pooled()[0], expected)


def test_a_minimum_that_only_just_fits_is_met():
    assert set(dirichlet(numbered(100), 10, alpha=1e-3, min_size=10).sizes) == {10}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda d: dirichlet(d, 10, 1, min_size=11),
            "need 110 rows.*num_clients=9, or min_size=10",
        ),
        (lambda d: quantity_skew(d, 101), "at most num_clients=100"),
        (lambda d: shards(d, 60), "shards_per_client=1"),
        (lambda d: iid(d, 0), "num_clients"),
        (lambda d: iid(d, 2.5), "num_clients"),
        (lambda d: iid(d, 2, seed=None), "seed"),
        (lambda d: dirichlet(d, 2, 0), "alpha"),
        (lambda d: dirichlet(d, 2, float("nan")), "alpha"),
        (lambda d: dirichlet((d[0], d[0] / 3), 2, 1), "Pass by="),
        (lambda d: split(d, (0.8, 0.1)), "add up to 1"),
        (lambda d: split(d, 0.2), "one for each part"),
        (lambda d: split(d, (1.2, -0.2)), "above 0"),
        (lambda d: split(iid(d, 1), across_clients=True), "1 clients, too few"),
    ],
)
def test_the_impossible_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(numbered(100))


def test_split_within_clients():
    data = iid(numbered(200), 4)
    parts = split(data, (0.6, 0.2, 0.2))
    assert [part.sizes.tolist() for part in parts] == [[30] * 4, [10] * 4, [10] * 4]
    assert all(set(part[2][0]) <= set(data[2][0]) for part in parts)
    assert_each_row_once([part.pooled() for part in parts], 200)


def test_split_across_clients():
    data = iid(numbered(200), 10)
    train, test = split(data, across_clients=True)
    assert (len(train), len(test)) == (8, 2)
    assert sorted([*train, *test]) == list(range(10))
    assert test.digest() == data.select(test).digest()


def test_split_of_pooled_rows():
    parts = split(numbered(10), (0.7, 0.3))
    assert [len(x) for x, _ in parts] == [7, 3]
    assert_each_row_once(parts, 10)


def test_small_clients_fill_the_first_parts_first():
    parts = split(from_clients({n: numbered(n) for n in range(5)}), (0.9, 0.05, 0.05))
    assert [p.sizes.tolist() for p in parts] == [[0, 1, 1, 1, 2], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]


def test_a_clients_split_depends_on_its_id_and_the_seed_alone():
    lazy = from_fn(10**9, lambda _: numbered(50), version="a")
    train, test = split(lazy)
    assert test.on_demand
    assert len({train.digest(), test.digest(), split(lazy, seed=1)[1].digest()}) == 3
    np.testing.assert_equal(test[7], split(from_clients({7: numbered(50)}))[1][7])
    assert set(test[7][0]) != set(test[8][0])
