"""Data as people hold it gives the same fit, and bad input a clear error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import assert_same_fit, simulate

import jaxlogit as jl
from jaxlogit.inputs.features import reading

pytestmark = pytest.mark.usefixtures("either_precision")
X, Y = simulate()
X = np.round(3 * X)  # exact in every dtype below
NAMES = list("abcd")
WORDS = np.where(Y, "yes", "no")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def changed(array, where, value):
    array = np.array(array, object if isinstance(value, str | None) else float)
    array[where] = value
    return array


TABLES = {
    "list": X.tolist(),
    "int8": X.astype(np.int8),
    "float16": X.astype(np.float16),
    "bfloat16": X.astype(jnp.bfloat16),
    "big-endian": X.astype(">f8"),
    "objects": X.astype(object),
    "Fortran": np.asfortranarray(X),
    "strided": X.repeat(2, axis=1)[:, ::2],
    "read-only": read_only(X),
    "masked": np.ma.array(X),
    "pandas": pd.DataFrame(X, columns=NAMES),
    "nullable": pd.DataFrame(X, columns=NAMES).astype({"a": "Int64", "b": "Float32", "c": object}),
    "Polars": pl.DataFrame(X, schema=NAMES).cast({"a": pl.Int8, "b": pl.Decimal(5, 1)}),
}


@pytest.mark.parametrize("name", TABLES)
def test_any_kind_of_table(name):
    fit, plain = jl.fit(TABLES[name], Y), jl.fit(X, Y)
    assert_same_fit(fit, plain)
    assert_allclose(fit.predict_proba(TABLES[name]), plain.predict_proba(X))
    assert np.array_equal(np.asarray(TABLES[name], float), X)


@pytest.mark.parametrize("name", ["pandas", "nullable", "Polars"])
def test_a_frame_that_is_read_in_pieces(name, monkeypatch):
    monkeypatch.setattr(reading, "_FRAME_CHUNK_ENTRIES", 100)
    assert_same_fit(jl.fit(TABLES[name], Y), jl.fit(X, Y))


def test_booleans_and_a_memmap(tmp_path):
    np.save(tmp_path / "X.npy", X > 0)
    plain = jl.fit(1.0 * (X > 0), Y)
    for table in np.load(tmp_path / "X.npy", mmap_mode="r"), pd.DataFrame(X > 0, dtype="boolean"), pl.DataFrame(X > 0):
        assert_same_fit(jl.fit(table, Y), plain)


def test_torch_tensors():
    import torch  # here, as it takes seconds

    for tensor in torch.tensor(X, requires_grad=True), torch.tensor(X).bfloat16():
        assert_same_fit(jl.fit(tensor, torch.tensor(Y)), jl.fit(X, Y))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (Y == 1, [False, True]),
        (2 * Y - 1, [-1, 1]),
        (Y + 1.0, [1, 2]),
        (Y[:, None], [0, 1]),
        (Y.astype(object), [0, 1]),
        (Y.astype(jnp.bfloat16), [0, 1]),
        (WORDS.tolist(), ["no", "yes"]),
        (pd.Series(WORDS), ["no", "yes"]),
        (pd.Series(Y, dtype="Int64"), [0, 1]),
        (pd.Series(Y == 1, dtype="boolean"), [False, True]),
        (pd.Categorical(np.where(Y, "high", "low"), ["low", "unused", "high"]), ["low", "high"]),
        (pd.DataFrame({"y": pd.Categorical(1 - Y, [1, 0])}), [1, 0]),
        (pl.Series(np.where(Y, "high", "low"), dtype=pl.Enum(["low", "high"])), ["low", "high"]),
        (pl.Series(WORDS, dtype=pl.Categorical), ["no", "yes"]),
    ],
)
def test_any_kind_of_labels(y, classes):
    fit, plain = jl.fit(X, y), jl.fit(X, Y)
    assert_same_fit(fit, plain)
    assert fit.classes.tolist() == classes
    assert fit.predict(X).tolist() == [classes[index] for index in plain.predict(X)]


def test_classes_sets_the_order():
    assert_allclose(jl.fit(X, WORDS, classes=["yes", "no"]).coef, -jl.fit(X, Y).coef)
    assert_same_fit(jl.fit(X, np.column_stack([1 - Y, Y]), classes=["no", "yes"]), jl.fit(X, Y))
    assert_same_fit(jl.fit(X, pd.DataFrame({"yes": Y, "no": 1 - Y}), classes=["no", "yes"]), jl.fit(X, Y))
    assert_same_fit(jl.fit(X, Y + 0.5, classes=[0.5, 1.5]), jl.fit(X, Y))
    three = simulate(classes=3)[1]
    assert_allclose(jl.fit(X, three, classes=[2, 0, 1]).coef, jl.fit(X, three).coef[:, [2, 0, 1]], atol=1e-9)


@pytest.mark.parametrize("name", ["pandas", "Polars"])
def test_columns_are_matched_by_name(name):
    frame = TABLES[name]
    fit = jl.fit(frame, Y)
    assert_allclose(fit.predict_proba(frame[NAMES[::-1]]), fit.predict_proba(X))
    with pytest.raises(ValueError, match=r"lacks.*'c'"):
        fit.predict(frame[["a", "b", "d"]])


def test_penalty_factors_are_matched_by_name():
    by_name = jl.fit(TABLES["pandas"], Y, alpha=9.0, penalty_factor=pd.Series([3, 2, 1, 0], NAMES[::-1]))
    assert_same_fit(by_name, jl.fit(X, Y, alpha=9.0, penalty_factor=[0, 1, 2, 3]))


def test_an_earlier_fit_is_matched_by_name():
    frame = TABLES["pandas"]
    assert jl.fit(frame[NAMES[::-1]], Y, init=jl.fit(frame, Y), max_steps=1).converged


def test_prediction_checks_its_input():
    fit = jl.fit(X, Y)
    with pytest.raises(ValueError, match="row 3, column 1"):
        fit.predict(changed(X, (3, 1), np.nan))
    with pytest.raises(ValueError, match="3 columns"):
        fit.predict(X[:, :3])
    assert fit.predict(X[:0]).shape == (0,)


BAD = [
    ({"X": changed(X, (7, 2), np.nan)}, "X has a missing value .* row 7, column 2"),
    ({"X": changed(X, (7, 2), None)}, "X has a missing value .* row 7, column 2"),
    ({"X": np.ma.masked_equal(changed(X, (7, 2), 99), 99)}, "X has a missing value .* row 7, column 2"),
    ({"X": pd.DataFrame(changed(X, (7, 2), np.nan), columns=NAMES).convert_dtypes()}, "row 7, column 'c'"),
    ({"X": changed(X, (7, 2), np.inf), "sample_weight": np.arange(300) != 7}, "infinite value in row 7"),
    ({"X": changed(X, (7, 2), "n/a").tolist()}, "'n/a' in row 7, column 2"),
    ({"X": TABLES["pandas"].assign(b=WORDS)}, "column 'b'.*get_dummies"),
    ({"X": TABLES["pandas"].astype({"b": "category"})}, "column 'b'.*get_dummies"),
    ({"X": TABLES["Polars"].cast({"c": pl.String})}, "column 'c'"),
    ({"X": X + 1j}, "real numbers"),
    ({"X": X[:, 0]}, "reshape"),
    ({"X": [[1, 2], [3]]}, "differ in length"),
    ({"X": X[:0], "y": Y[:0]}, "no rows"),
    ({"X": scipy.sparse.csr_array(X * 1j)}, "real numbers, but has the dtype"),
    ({"X": np.broadcast_to(0.0, (300, 2**25))}, "33,554,433 parameters"),
    ({"X": TABLES["pandas"], "y": pd.Series(Y)[::-1]}, "different orders"),
    ({"y": Y[1:]}, "299.*300 rows"),
    ({"y": 0 * Y}, "only one class"),
    ({"y": changed(Y, 5, np.nan)}, "y has a missing .* row 5"),
    ({"y": pd.Series(changed(WORDS, 5, None), dtype="string")}, "y has a missing .* row 5"),
    ({"y": changed(Y, 5, "one")}, "mixes"),
    ({"y": ["yes"] * 5 + [np.nan] * 295}, "y has a missing .* row 5"),
    ({"X": TABLES["Polars"].lazy()}, "collect"),
    ({"y": changed(Y, 5, 1.5)}, "1.5 in row 5, outside"),
    ({"y": np.arange(300)}, "300 different labels"),
    ({"y": np.column_stack([Y, 1 - Y])}, "classes="),
    ({"y": np.ones((300, 3))}, "row 0 adds up to 3"),
    ({"classes": [0, 2]}, "not among the classes"),
    ({"classes": [0, 0]}, "different labels"),
    ({"sample_weight": Y}, "only one class among"),
    ({"sample_weight": 0 * Y}, "0 for every row"),
    ({"sample_weight": changed(Y, 9, -1)}, "sample_weight .* -1.0 in row 9"),
    ({"offset": np.ones(3)}, "offset has shape"),
    ({"alpha": -1}, "alpha"),
    ({"alpha": np.nan}, "alpha"),
    ({"l1_ratio": 1.5}, "l1_ratio"),
    ({"bounds": 0}, "pair"),
    ({"bounds": (1, 0)}, "leave column 0 no value"),
    ({"bounds": (np.nan, None)}, "lower is nan"),
    ({"bounds": (None, [1] * 9)}, "upper bound has shape"),
    ({"penalty_factor": [1, 1]}, "penalty_factor"),
    ({"init": jl.Params(np.ones(3), 0)}, "init.coef"),
    ({"max_steps": 1.5}, "max_steps"),
    ({"tol": -1}, "tol"),
    ({"optimizer": optax.adam}, "Optax optimizer"),
    ({"batch_size": 8}, "needs an optimizer"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_is_refused_before_any_compiling(arguments, message, compilations):
    with pytest.raises(ValueError, match=message):
        jl.fit(**{"X": X, "y": Y, **arguments})
    assert not compilations


@pytest.mark.parametrize("function", [jl.fit_path, jl.cross_validate, jl.bootstrap, jl.permutation_test, jl.influence])
def test_only_a_fit_can_be_traced(function):
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda: function(X, Y))()
