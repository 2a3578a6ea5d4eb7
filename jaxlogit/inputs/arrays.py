"""Any array-like as a NumPy array, with errors that name the argument; and the limits of size."""

import sys
from contextlib import nullcontext
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from narwhals.dependencies import is_pyarrow_chunked_array, is_pyarrow_table

from jaxlogit.tracing import in_float64

_DLPACK_PLATFORMS = {2: "gpu", 10: "gpu"}  # CUDA and ROCm
_GPU_ALIGNMENT = 16  # bytes, which XLA needs of every argument, and a slice such as X[801:] may lack
MOST_PARAMETERS = 2**25  # the solver keeps about forty float64 arrays of that size
MOST_ROWS = 2**31 - 1  # in one process, which counts them in 32 bits
MOST_SPARE_CLASSES = 2**14  # past this, there must be as many rows as classes
MOST_COUNT = 2**53  # of observations, past which float64 skips whole numbers


def on_device(values: Any) -> Any:
    """Turn a torch or CuPy array on a GPU into a JAX array there, in the same memory if possible.

    Other values are returned unchanged.
    """
    if isinstance(values, np.ndarray | jax.Array) or not hasattr(values, "__dlpack_device__"):
        return values
    if _DLPACK_PLATFORMS.get(values.__dlpack_device__()[0]) != jax.default_backend():
        return values
    current: Any = nullcontext()  # an array is exported only while its own card is the current one
    if hasattr(values, "detach"):
        values, current = values.detach().contiguous(), sys.modules["torch"].cuda.device_of(values)
    elif type(values).__module__ == "cupy":
        values, current = values if values.flags.c_contiguous else values.copy(order="C"), values.device
    with current, in_float64():
        shared = jnp.from_dlpack(values)
        is_aligned = shared.unsafe_buffer_pointer() % _GPU_ALIGNMENT == 0
        return shared if is_aligned else jax.device_put(shared, may_alias=False)


def to_numpy(values: Any, name: str) -> np.ndarray:
    """Convert to a NumPy array, as a view where possible. Missing values, however marked, become NaN or None."""
    if hasattr(values, "tocsr"):
        raise ValueError(f"{name} is a sparse matrix, which only X may be. Pass {name}.toarray().")
    if hasattr(values, "detach"):  # torch, whose bfloat16 NumPy cannot read
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    elif type(values).__module__ == "cupy":
        values = values.get()
    elif is_pyarrow_table(values) and any(column.null_count for column in values.columns):
        values = np.column_stack([to_numpy(column, name) for column in values.columns])
    elif is_pyarrow_chunked_array(values) and values.null_count:  # as a dictionary, it would fill them with labels
        values = np.fromiter(values.to_pylist(), object)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.ma.filled(values.astype(np.float64 if is_numeric(values.dtype) else object), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: its rows differ in length.") from error
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        objects = np.array(values, object)  # beside text, NumPy turns numbers and NaN into text too
        return array if all(isinstance(value, str) for value in objects.flat) else objects
    if array.dtype == object and hasattr(values, "isna") and (missing := np.asarray(values.isna())).any():
        return np.where(missing, np.array(None), array)
    return array


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or jnp.issubdtype(dtype, jnp.floating)


def holds_numbers(objects: np.ndarray) -> bool:
    return all(issubclass(kind, Real | np.bool_ | Decimal | type(None)) for kind in set(map(type, objects.flat)))


def as_numbers(array: np.ndarray, name: str) -> np.ndarray:
    """Return the array itself if it has a numeric dtype, or in float64 if its objects are numbers. Refuse others."""
    if is_numeric(array.dtype):
        return array
    if array.dtype == object and holds_numbers(array):
        return array.astype(np.float64)
    where = next((at for at, value in np.ndenumerate(array) if not reads_as_number(value)), (0,) * array.ndim)
    if not array.size or not array.ndim:
        raise ValueError(f"{name} must be a number or an array of numbers, but is {array.tolist()!r}.")
    found = f"{array.item(where)!r} in {position(where)}"
    raise ValueError(f"{name} must hold real numbers, but has {found}. Drop such values, or encode them as numbers.")


def reads_as_number(value: Any) -> bool:
    # Where a reader has left a whole table as text, the culprit is the text that is no number.
    try:
        float(str(value))
    except ValueError:
        return isinstance(value, bool | np.bool_ | None)
    return True


def position(index: Any, first: str = "row") -> str:
    return ", column ".join(f"{first} {at}" if axis == 0 else str(at) for axis, at in enumerate(index))


def read_floats(
    values: Any, name: str, shape: tuple[int, ...], *, non_negative: bool = False, axis: str = "row"
) -> np.ndarray:
    """Read finite float64 numbers of that shape. A column vector passes for a vector, and one number for all."""
    array = as_numbers(to_numpy(values, name), name).astype(np.float64, copy=False)
    if array.shape not in (shape, (*shape, 1), ()):
        raise ValueError(f"{name} has shape {array.shape}; expected {shape or 'one number'}.")
    array = array.reshape(shape) if array.ndim else array
    good = np.isfinite(array) & (array >= 0) if non_negative else np.isfinite(array)
    if not good.all():
        where = tuple(np.argwhere(~good)[0])
        found = f"has {array[where]} in {position(where, axis)}" if array.ndim else f"is {array}"
        raise ValueError(f"{name} must be finite{' and not negative' if non_negative else ''}, but {found}.")
    return np.broadcast_to(array, shape) if shape else array


def read_count(value: Any, name: str, least: int) -> int:
    if not isinstance(value, Real) or isinstance(value, bool) or not least <= float(value) < 2**31 or value % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {2**31 - 1:,}, but is {value!r}.")
    return int(float(value))


def read_seed(seed: Any) -> int:
    """Read a whole number, or a PRNG key. `jax.random.key(n)` stands for n."""
    if hasattr(seed, "dtype") and (jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or np.shape(seed) == (2,)):
        words = np.asarray(jax.random.key_data(as_key(seed)))
        if words.ndim == 1:
            return int.from_bytes(words.astype(">u4").tobytes())
    return read_count(seed, "seed", 0)


def as_key(seed: Any) -> jax.Array:
    """Turn a number, or a PRNG key in either of JAX's forms, into a key."""
    if jnp.issubdtype(getattr(seed, "dtype", int), jax.dtypes.prng_key):
        return seed
    return jax.random.wrap_key_data(seed) if np.shape(seed) == (2,) else jax.random.key(seed)


def read_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def require_few_rows(n_rows: int) -> None:
    if n_rows > MOST_ROWS:
        raise ValueError(f"X has {n_rows:,} rows, and the limit is {MOST_ROWS:,}. Use jl.fit_stream, or a sample.")


def require_memory(n_bytes: int, purpose: str, remedy: str) -> None:
    """Raise an error if the system will not allocate `n_bytes`.

    It refuses what it could never supply, and pages that are not touched are free.
    """
    try:
        np.empty(n_bytes, np.uint8)
    except (MemoryError, ValueError):
        raise ValueError(f"{purpose} needs {n_bytes / 1e9:,.1f} GB, which is more than there is. {remedy}") from None
