"""`jl.save`, `jl.load` and pickles, of this version and of every earlier one."""

import copy
import datetime
import decimal
import io
import json
import pickle
import pickletools
import re
import subprocess
import sys
import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.model_selection import KFold
from stored_results import CONTEXT, FRAME, MAKERS, STORED, X, Y, make, seen

import jaxlogit as jl
from jaxlogit.formula import logit
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV

made = cache(make)
EXPECTED = {file.parent.name: json.loads(file.read_text()) for file in sorted(STORED.glob("version_*/expected.json"))}
SAVED = [name for name in MAKERS if name != "pipeline"]


def assert_same(found, expected, rtol, place=""):
    """Later versions may show more than was expected."""
    if isinstance(expected, dict):
        for key in expected:
            assert_same(found[key], expected[key], rtol, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, rtol, f"{place}[{at}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=rtol, abs=rtol * 1e-3, nan_ok=True), place
    else:
        assert found == expected, place


def saved(result, **options):
    jl.save(result, file := io.BytesIO(), **options)
    return file.getvalue()


def reloaded(result, rows=False, **options):
    return jl.load(io.BytesIO(saved(result, rows=rows)), **options)


def rewritten(data, change):
    arrays = dict(np.load(io.BytesIO(data)))
    np.savez(file := io.BytesIO(), **arrays | {"jaxlogit": np.array(change(arrays["jaxlogit"].item()))})
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in EXPECTED for name in EXPECTED[version]])
def test_what_any_version_stored_opens_whole(version, name):
    expected = EXPECTED[version][name]
    file, archive = (STORED / version / f"{name}.{suffix}" for suffix in ("pkl", "npz"))
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        results = [jl.load(file, allow_pickle=True), pickle.loads(file.read_bytes())]
    results += [jl.load(archive, context=CONTEXT)] if archive.exists() else []
    if name in SAVED:  # and it can be stored anew
        results.append(reloaded(results[0], rows=name != "table_sharded", context=CONTEXT))
    for result in results:
        assert_same(seen(name, result, rows=True), expected, 1e-4 if name.startswith(("fit_", "table_col")) else 1e-6)
        # A minimum shows the type of its arrays. An older table counts its events only if it kept its rows.
        assert repr(result) == repr(results[0]) or name in ("minimum", "table_sharded")


def test_released_pickles_open_after_private_classes_have_gone(monkeypatch):
    for module in "fitting.data", "fitting.exact.likelihood", "stats.inference.table", "formula.encoding":
        monkeypatch.setitem(sys.modules, f"jaxlogit.{module}", None)
    with pytest.raises(ImportError):
        pickle.loads((STORED / "version_0" / "formula.pkl").read_bytes())
    assert jl.load(STORED / "version_0" / "formula.pkl", allow_pickle=True).n_dropped == 1


@pytest.mark.parametrize("name", SAVED)
def test_every_result_comes_back(name):
    result = made(name)
    without_rows = reloaded(result, context=CONTEXT)
    assert_same(seen(name, without_rows, rows=False), seen(name, result, rows=False), 1e-5)
    for whole in (
        reloaded(result, rows=True, context=CONTEXT),
        pickle.loads(pickle.dumps(result)),
        copy.deepcopy(result),
    ):
        assert_same(seen(name, whole, rows=True), seen(name, result, rows=True), 1e-5)
        assert repr(whole) == repr(without_rows) == repr(result) or name == "minimum"  # which shows its arrays' type


def field_names(stored):
    """Each kind of result, with the names of its fields at any depth."""

    def walk(part, path):
        if isinstance(part, dict) and "result" in part:
            yield from walk(part["result"][1], (part["result"][0],))
        elif isinstance(part, dict):
            for key, item in part.items():
                yield (*path, key)
                yield from walk(item, (*path, key))
        elif isinstance(part, list):
            for item in part:
                yield from walk(item, path)

    return {path[:2] for path in walk(json.loads(np.load(stored)["jaxlogit"].item())["content"], ())}


@pytest.mark.parametrize("name", SAVED)
def test_the_fields_change_only_with_the_version(name):
    data = io.BytesIO(saved(made(name), rows=True))
    version = json.loads(np.load(data)["jaxlogit"].item())["version"]
    data.seek(0)
    assert field_names(data) == field_names(STORED / f"version_{version}" / f"{name}.npz")


@pytest.mark.parametrize("name", MAKERS)
def test_a_pickle_names_no_class_of_jaxlogit(name):
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(made(name))) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("jaxlogit")} == {"jaxlogit.storage"}


def test_nothing_that_is_stored_without_rows_grows_with_them():
    def sizes(copies):
        frame = pd.concat([FRAME.assign(age=FRAME.age + at / 7) for at in range(copies)], ignore_index=True)
        context = {"spare": frame, "cut": 40}
        penalised = logit("cured ~ bs(age, df=4) + I(age > cut) + town", frame, alpha=1.0, context=context)
        entangled = logit("cured ~ I(dose * own)", frame, alpha=1.0, context={"own": frame.age.to_numpy()})
        with pytest.warns(jl.SeparationWarning):
            separated = jl.infer(frame[["age", "dose"]], frame.dose > 0)
        weighted = {"sample_weight": frame["count"], "weight_kind": "frequency", "cluster": frame.firm}
        results = [penalised, separated, logit("cured ~ age + town", frame, offset="shift", cluster="firm")]
        results.append(jl.bootstrap(frame[X.columns], frame.cured, n_resamples=40, **weighted))
        return [
            *(len(saved(result)) for result in results),
            *(len(pickle.dumps(own)) for own in (penalised, entangled)),
        ]

    np.testing.assert_allclose(sizes(8), sizes(1), atol=100)


def test_a_released_penalised_model_sheds_its_rows():
    old = (STORED / "version_0" / "formula_penalised.pkl").read_bytes()
    assert FRAME.age.to_numpy().tobytes() in old
    for model in pickle.loads(old), made("formula_penalised"):
        assert FRAME.age.to_numpy().tobytes() not in pickle.dumps(model) + saved(model, rows=True)


def test_methods_that_need_the_rows_say_how_to_keep_them():
    table, boot = reloaded(made("formula")), reloaded(made("bootstrap_clusters"))
    for method in table.lr_test, table.marginal_effects, lambda: table.interval("profile"), lambda: boot.weights(0):
        with pytest.raises(ValueError, match=r"jl\.save\(\w+, path, rows=True\)"):
            method()
    with pytest.raises(ValueError, match="stored without"):
        saved(table, rows=True)
    assert np.array_equal(reloaded(made("bootstrap")).weights(3), made("bootstrap").weights(3))


DAYS = pd.to_datetime(["2020-01-01", "2021-06-01"])
LABELS = [
    np.array([b"a", b"\xff"]),
    np.array(["<b>", "naïve\n"], object),
    np.array([2**62 + 1, 2**62 + 2]),
    np.array([decimal.Decimal("0.0"), decimal.Decimal("1.0")]),
    DAYS.to_numpy(),
    DAYS.date,
    DAYS.tz_localize("Asia/Tokyo").to_numpy(),
    DAYS.to_period("M").to_numpy(),
    (DAYS - DAYS[0]).to_pytimedelta(),
    np.array([datetime.time(1), datetime.time(2)]),
    pd.interval_range(0.0, 2.0).to_numpy(),
]


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: type(labels[0]).__name__)
def test_labels_and_names_of_any_type(labels):
    fit = jl.fit(X.set_axis([("a", 1), 7, DAYS[0]], axis=1), labels[1 * (Y == "yes")])
    back = reloaded(fit)
    assert back.classes.dtype == fit.classes.dtype and back.feature_names == (("a", 1), 7, DAYS[0])
    assert [(type(label), label) for label in back.classes] == [(type(label), label) for label in fit.classes]


def test_levels_and_rows_of_any_type():
    frame = FRAME.assign(
        day=FRAME.day.dt.tz_localize("Asia/Tokyo"),
        year=FRAME.day.dt.to_period("Y"),
        smokes=FRAME.smokes.astype("boolean").mask(FRAME.firm == 1),
        town=FRAME.town.mask(FRAME.firm == 2),
    )
    table = logit("cured ~ I(day.dt.day) + year + I(smokes.fillna(False)) + C(town.fillna('none')) + dose", frame)
    back, names = reloaded(table, rows=True), ["year", "smokes", "town", "dose"]
    assert np.array_equal(back.predict_proba(frame), table.predict_proba(frame))
    pd.testing.assert_frame_equal(back.marginal_effects(names).to_frame(), table.marginal_effects(names).to_frame())


def test_half_precision_and_what_is_not_finite():
    back = reloaded(jl.Params(jnp.array([1.5, -jnp.inf], jnp.bfloat16), float("nan")))
    assert back.coef.dtype == jnp.bfloat16 and back.coef.tolist() == [1.5, -np.inf] and np.isnan(back.intercept)


def test_other_programs_can_read_the_arrays():
    assert np.array_equal(np.load(io.BytesIO(saved(made("fit"))))["params.coef"], made("fit").coef)


def test_a_new_process_loads_with_jaxlogit_alone(tmp_path):
    for name in "formula", "estimator":
        jl.save(made(name), tmp_path / name)
    program = "import jaxlogit as jl; print(jl.load('formula').n_dropped, jl.load('estimator').C)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "1 2.0\n"


def test_an_estimator_keeps_its_requests_in_a_pickle():
    with sklearn.config_context(enable_metadata_routing=True):
        model = pickle.loads(pickle.dumps(LogisticRegression().set_fit_request(sample_weight="mass")))
        assert model.get_metadata_routing().fit.requests == {"sample_weight": "mass"}


def test_functions_are_not_stored_and_are_asked_for():
    model = reloaded(made("formula_penalised"))
    for again in model, reloaded(model), pickle.loads(pickle.dumps(model)):
        with pytest.raises(ValueError, match=re.escape("jl.load(path, context={'softened': ...})")):
            again.predict(FRAME)
    assert repr(model) == repr(made("formula_penalised"))


@pytest.mark.parametrize(
    "code",
    [
        "np.savez('made')",
        "__import__('os').makedirs('made', exist_ok=True)",
        "np.save('made', dose)",
        "dose.to_csv('made')",
        "dose.astype(str).str.extract('(?P<dt>.*)').dt.to_csv('made')",
        "exec('import os; os.makedirs(str(1), exist_ok=True)')",
        "dose.apply('to_csv', path_or_buf='made')",
        "dose.values.tofile('made')",
        "dose.map(lambda _: __import__('os').makedirs('made', exist_ok=True) or 1)",
    ],
)
def test_a_formula_from_a_file_can_only_compute(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def change(header):
        header = header.replace(b'"n_dropped"', b'"is_trusted": true, "n_dropped"')
        variable = re.search(rb'"dose": ({"dict": {"dtype".*?}})', header)[1]
        header = header.replace(b'"variables": {"dict": {', b'"variables": {"dict": {"exec": ' + variable + b", ")
        return header.replace(b'"I(dose)": "I(dose)"', f'"I(dose)": "I([{code}, dose][1])"'.encode())

    data = saved(logit("cured ~ I(dose)", FRAME))
    model, frame = jl.load(rewritten(data, change)), FRAME.assign(exec=1.0)
    for again in model, pickle.loads(pickle.dumps(model)):
        with pytest.raises(ValueError, match="allow_pickle=True"):
            again.predict(frame)
    assert not list(tmp_path.iterdir())
    jl.load(rewritten(data, change), allow_pickle=True).predict(frame[:1])
    assert list(tmp_path.iterdir())


def test_ordinary_terms_need_no_trust():
    terms = "np.log1p(age) + I(town.str.upper() == 'A') + I(firm.isin([1, 2])) + np.where(dose > 0, dose, 0)"
    table = logit(f"cured ~ {terms} + C(grade, contr.treatment(base='mid')) + I(pulse.clip(60, 80))", FRAME)
    assert np.array_equal(reloaded(table).predict_proba(FRAME), table.predict_proba(FRAME))


def test_damage_anywhere_is_an_error_or_harmless():
    data, coef = saved(made("fit")), made("fit").coef
    for length in range(0, len(data), 41):
        with pytest.raises(ValueError, match="damaged"):
            jl.load(io.BytesIO(data[:length]))
    for at in range(0, len(data), 7):
        try:
            back = jl.load(io.BytesIO(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]))
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert np.array_equal(back.coef, coef) and repr(back) == repr(made("fit"))


def test_files_that_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"version 99 .* newer jaxlogit"):
        jl.load(rewritten(saved(made("fit")), lambda header: header.replace(b'"version": ', b'"version": 99, "was": ')))
    with pytest.raises(ValueError, match="newer jaxlogit"):
        jl.storage.restore("Fit", 99, {})
    with pytest.raises(ValueError, match=r"is a pickle.*allow_pickle=True"):
        jl.load(STORED / "version_0" / "fit.pkl")
    for arrays in {"weights": np.ones(2)}, {"jaxlogit": np.array([print], object)}:
        np.savez(tmp_path / "other.npz", **arrays)
        with pytest.raises(ValueError, match=r"other\.npz.* not made by jl\.save"):
            jl.load(tmp_path / "other.npz")
    with pytest.raises(FileNotFoundError):
        jl.load(tmp_path / "none.npz")


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    jl.save(made("fit"), path := tmp_path / "model")
    path.chmod(0o600)
    with pytest.raises(TypeError, match=r"cv is a KFold.*pickle"):
        jl.save(LogisticRegressionCV(cv=KFold(3)), path)
    with pytest.raises(TypeError, match="result comes first"):
        jl.save(path, made("fit"))
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda coef: jl.save(jl.Params(coef, 0.0), path))(1.0)

    def full_disk(stream, **_):
        stream.write(b"PK")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", full_disk)
        jl.save(made("fit_three"), path)
    assert list(tmp_path.iterdir()) == [path] and repr(jl.load(path)) == repr(made("fit"))
    jl.save(made("fit_three"), path)
    assert len(jl.load(path).classes) == 3 and path.stat().st_mode & 0o777 == 0o600


def test_a_model_keeps_no_more_of_its_context_and_categories_than_it_needs():
    emails = pd.Categorical([f"person{at}@{town}.org" for at, town in enumerate(FRAME.town)])
    frame, cuts = FRAME.assign(email=emails, town=FRAME.town.astype("category").cat.add_categories("secret")), [40, 50]
    context = {"train": frame, "ages": frame.age.to_numpy(), "cuts": cuts, "pd": pd}
    terms = "I(age - ages.mean()) + I(dose > train.dose.median()) + I(email.str.startswith('person1')) + town"
    model = logit(f"cured ~ {terms} + C(pd.cut(age, [0, *cuts, 99]))", frame, context=context, alpha=1.0)
    stored, expected = pickle.dumps(model) + saved(model), model.predict_proba(frame)
    assert not any(part in stored for part in (b"person2", b"secret", frame.age.to_numpy().tobytes(), b"smokes"))
    cuts[0] = 30
    new = frame.assign(email=frame.email.astype(str) + ".uk")
    for again in pickle.loads(pickle.dumps(model)), reloaded(model, context={"pd": pd}, allow_pickle=True):
        assert np.array_equal(again.predict_proba(new), expected)


def test_a_zone_without_a_name_is_pickled_and_not_saved():
    frame = FRAME.assign(day=FRAME.day.dt.tz_localize("dateutil/Europe/London"))
    table = logit("cured ~ I(day.dt.month)", frame)
    assert np.array_equal(pickle.loads(pickle.dumps(table)).predict_proba(frame), table.predict_proba(frame))
    with pytest.raises(TypeError, match="zone is a tzfile"):
        saved(table)


@pytest.mark.parametrize("name", ["path", "table"])
def test_a_released_pickle_opens_before_jaxlogit_is_imported(name):
    program = (
        f"import pickle; print(type(pickle.load(open({str(STORED / 'version_0' / name)!r} + '.pkl', 'rb'))).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).lower() == f"{name}\n"
