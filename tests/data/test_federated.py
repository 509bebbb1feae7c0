import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.data import from_clients, from_fn, sorted_ids


def rows(n, start=0, width=2):
    x = np.arange(start, start + n * width, dtype="float32").reshape(n, width)
    return x, np.arange(n) % 2


def test_ids_are_distinct_plain_and_in_canonical_order():
    ids = ["7", np.int64(10), np.str_("007"), 7, -1]
    data = from_clients({client: rows(i + 1) for i, client in enumerate(ids)})
    assert data.client_ids == tuple(data) == (-1, 7, 10, "007", "7")
    assert [type(client) for client in data] == [int, int, int, str, str]
    assert data.sizes.to_dict() == {-1: 5, 7: 4, 10: 2, "007": 3, "7": 1}
    assert len(data[np.int32(7)][0]) == 4
    assert [c in data for c in (7, "7", "07", 7.0, None, [7])] == [True, True] + [False] * 4


@pytest.mark.parametrize("bad", [True, np.True_, 1.0, None, b"a", (1, 2)])
def test_other_ids_are_refused(bad):
    with pytest.raises(TypeError, match="int or a str"):
        from_clients({bad: rows(1)})


def test_sorted_ids():
    assert sorted_ids(range(5, 0, -1)) == range(1, 6)
    with pytest.raises(ValueError, match="3 appears 2 times"):
        sorted_ids([3, np.int8(3)])
    with pytest.raises(TypeError, match="collection"):
        sorted_ids("abc")


def test_an_unknown_client_is_named_beside_the_known_ones():
    with pytest.raises(KeyError, match=r"no client 7\. The ids are '007'"):
        from_clients({"007": rows(1)})[7]


def test_arrays_are_shared_but_cannot_be_written():
    x, y = rows(3)
    held = from_clients({0: (x, y)})[0][0]
    assert np.shares_memory(held, x)
    assert x.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        held[0] = 1


def test_nests_weights_and_text_pool_in_canonical_order():
    def client(words, value):
        n = len(words)
        x = {"words": np.array(words), "pair": [np.full((n, 2), value), np.zeros(n)]}
        return x, (np.full(n, value), np.zeros(n)), np.ones(n)

    x, y, weights = from_clients({"b": client(["long"], 2), "a": client(["a", "b"], 1)}).pooled()
    assert x["words"].tolist() == ["a", "b", "long"]
    assert x["pair"][0].tolist() == [[1, 1], [1, 1], [2, 2]]
    assert (type(x["pair"]), type(y)) == (list, tuple)
    assert y[0].tolist() == [1, 1, 2]
    assert weights.shape == (3,)


def test_lists_and_pandas_objects_are_arrays():
    frame = pd.DataFrame({"a": [1.0, 3.0], "b": [2.0, 4.0]})
    data = from_clients(
        {0: ([[1.0, 2.0], [3.0, 4.0]], [0, 1], None), 1: (frame, pd.Series([0, 1]))}
    )
    np.testing.assert_equal(data[0], data[1])
    assert len(data[0]) == 2


def test_an_empty_client_takes_on_the_layout_of_the_others():
    x, y = rows(2)
    data = from_clients({0: ([], []), 1: ({"a": x}, y)})
    assert (data[0][0]["a"].shape, data[0][0]["a"].dtype) == ((0, 2), "float32")
    assert data.select([0]).pooled()[0]["a"].shape == (0, 2)
    assert data.sizes.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (rows(2, width=3), r"x of float32 \(n, 3\), but client 'a' has float32 \(n, 2\)"),
        ((np.zeros((2, 2)), [0, 1]), "x of float64"),
        (({"k": rows(2)[0]}, [0, 1]), r"has x\['k'\], y, but client 'a' has x, y"),
        ((*rows(2), np.ones(2)), "sample_weight"),
        ((rows(2)[0], [0, 1, 1]), "x has 2, y has 3"),
        (([[1, 2], [3]], [0, 1]), "different lengths"),
        ((np.array([[1, None]]), [0]), "Python objects"),
        (([[1, "a"]], [0]), "Python objects"),
        ((np.ma.masked_equal(rows(2)[0], 1), [0, 1]), "masked"),
        ((rows(2)[0], None), "y must be an array"),
        ((rows(2)[0], None, None), "y must be an array"),
        (rows(2)[0], r"must be \(x, y\)"),
    ],
)
def test_a_client_that_does_not_fit_is_named(odd, message):
    clients = {"a": rows(2), "odd": odd}
    with pytest.raises((TypeError, ValueError), match=f"Client 'odd'.*{message}"):
        from_clients(clients)
    lazy = from_fn(clients, clients.get)
    lazy["a"]
    with pytest.raises((TypeError, ValueError), match=f"Client 'odd'.*{message}"):
        lazy["odd"]


def test_from_clients_explains_what_it_takes():
    with pytest.raises(TypeError, match="enumerate"):
        from_clients([rows(1)])
    with pytest.raises(ValueError, match="at least one client"):
        from_clients({})


def test_a_huge_population_loads_only_what_is_asked_for_and_keeps_nothing():
    loaded = []
    data = from_fn(10**12, lambda i: loaded.append(i) or rows(2), version="v1")
    assert (len(data), data.on_demand, data.client_ids) == (10**12, True, range(10**12))
    assert np.int64(10**11) in data
    assert "5" not in data
    assert "1,000,000,000,000" in repr(data)
    assert "v1" in data._repr_html_()
    assert data.select([3, 4]).digest() != data.digest()
    assert loaded == []
    data[5], data[5]
    assert loaded == [5, 5]


def test_a_failure_to_load_names_the_client():
    with pytest.raises(ZeroDivisionError) as caught:
        from_fn(["a"], lambda _: 1 / 0)["a"]
    assert "client 'a'" in caught.value.__notes__[0]


def test_digest_follows_ids_and_content_alone():
    x, y = rows(4)
    base = from_clients({0: (x, y), 1: rows(1)}).digest()
    assert from_clients({1: rows(1), 0: (np.asfortranarray(x), y)}).digest() == base
    changed = [
        {0: (x + (x == 5), y), 1: rows(1)},
        {0: (x, y), "1": rows(1)},
        {0: (x, y), 2: rows(1)},
        {1: (x, y), 0: rows(1)},
        {0: (x.view("int32"), y), 1: (rows(1)[0].view("int32"), [0])},
        {0: (["ab", "c"], [0, 1])},
        {0: (["a", "bc"], [0, 1])},
    ]
    assert len({base, *(from_clients(clients).digest() for clients in changed)}) == 8


def test_digest_on_demand_follows_ids_and_version():
    def digest(ids, version):
        return from_fn(ids, rows, version=version).digest()

    assert digest(3, "a") == digest([2, 1, 0], "a")
    assert len({digest(3, "a"), digest(3, "b"), digest(4, "a"), digest(3, None)}) == 4


def test_it_survives_cloudpickle():
    eager = wb.datasets.synthetic(num_clients=2)[0]
    lazy = wb.data.split(from_fn(3, lambda i: rows(5, i), version=1))[0]
    for data in eager, lazy:
        copy = pickle.loads(cloudpickle.dumps(data))
        assert copy.digest() == data.digest()
        np.testing.assert_equal(copy[1], data[1])


def test_select_keeps_names_and_shares_arrays():
    data = wb.FederatedData(["a", "c"], lambda _: rows(2), label_names=["no", "yes"])
    chosen = data.select(["c"])
    assert (chosen.client_ids, chosen.label_names) == (("c",), ("no", "yes"))
    assert np.shares_memory(chosen["c"][0], data["c"][0])
    with pytest.raises(KeyError, match="'z'"):
        data.select(["z"])


def test_html_keeps_text_as_text():
    page = wb.FederatedData(["<b>"], lambda _: rows(2), label_names=["<i>"])._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page


def test_data_needs_neither_keras_nor_tensorflow():
    code = "import sys, workbench.data.datasets; print({'keras', 'tensorflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
