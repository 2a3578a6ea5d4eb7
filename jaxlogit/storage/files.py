"""`jl.save` and `jl.load`."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxlogit.inputs.arrays import read_flag
from jaxlogit.model import Params
from jaxlogit.storage import values, version_0
from jaxlogit.storage.schemas import BY_CLASS, VERSION, NewerFormat, Target, require_known

File = str | os.PathLike[str] | IO[bytes]

_HEADER = "jaxlogit"  # the array that holds the JSON
_ZIP, _PICKLE = b"PK", b"\x80"  # how such files begin


def save(result: Any, file: File, *, rows: bool = False) -> None:
    """Store any result or estimator as one `.npz` of arrays and JSON, which `jl.load` opens in every later version.

    Args:
        file: A path, which is replaced only once the new file is whole; or an open binary file.
        rows: Whether to keep the training data that some methods of a table or a bootstrap need.

    >>> import io
    >>> file = io.BytesIO()  # or a path
    >>> jl.save(jl.fit([[0], [1], [2], [3]], ["no", "yes", "no", "yes"]), file)
    >>> jl.load(io.BytesIO(file.getvalue())).predict([[3]]).tolist()
    ['yes']
    """
    if type(result) not in BY_CLASS:
        order = " The result comes first, and then the path." * isinstance(result, str | os.PathLike)
        raise TypeError(f"jl.save takes one of jaxlogit's results, but got a {type(result).__name__}.{order}")
    writer = values.Writer(Target(is_file=True, rows=read_flag(rows, "rows")))
    header = json.dumps({"version": VERSION, "content": writer.write(result)}, allow_nan=False)
    arrays: dict[str, Any] = {_HEADER: np.array(header.encode()), **writer.arrays}
    with _replacing(Path(file)) if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
        np.savez(stream, **arrays)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save {path.name} in.")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(file: File, *, allow_pickle: bool = False, context: Mapping[str, Any] | None = None) -> Any:
    """Open what `jl.save` stored, with its arrays as NumPy's. It runs no code from the file.

    Args:
        file: A path, or an open binary file.
        allow_pickle: Whether the file is trusted to run code. It may then be a pickle from any version, and its formula
            may do more than compute.
        context: The functions of your own that its formula uses, by name.

    Raises:
        ValueError: If the file is damaged, is no result, or comes from a newer version.

    >>> import io, pickle
    >>> jl.load(io.BytesIO(pickle.dumps(jl.Params(2.0, 1.0))), allow_pickle=True)
    Params(coef=2.0, intercept=1.0)
    """
    is_trusted = read_flag(allow_pickle, "allow_pickle")
    name = repr(os.fspath(file)) if isinstance(file, str | os.PathLike) else "The file"
    with open(file, "rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
        start, first = stream.tell(), stream.read(2)
        stream.seek(start)
        if first != _ZIP and is_trusted:
            with _as_damage(name, "by pickle; open a file of joblib's with joblib.load"):
                return version_0.Unpickler(stream).load()
        if first.startswith(_PICKLE):
            raise ValueError(f"{name} is a pickle, which can run code. If you trust it, pass allow_pickle=True.")
        if first != _ZIP:
            raise ValueError(f"{name} is damaged, or was not made by jl.save: it is no .npz archive.")
        with _as_damage(name), np.load(stream) as archive:
            if (broken := archive.zip.testzip()) is not None:  # NumPy may stop reading before the checksum
                raise ValueError(f"{broken} fails its checksum")
            arrays = dict(archive)
    if arrays.keys() == set(Params._fields):
        return Params(**arrays)
    with _as_damage(name):
        header = json.loads(arrays[_HEADER].item())
        version = int(header["version"])
    require_known(version)
    with _as_damage(name):
        return values.read(
            header["content"], arrays, version, {"given_context": dict(context or {}), "is_trusted": is_trusted}
        )


@contextmanager
def _as_damage(name: str, maker: str = "by jl.save") -> Iterator[None]:
    """Report any error as a damaged file, except a missing package or a newer format, which explain themselves."""
    try:
        yield
    except (ImportError, NewerFormat):
        raise
    except Exception as error:
        raise ValueError(f"{name} is damaged, or was not made {maker} ({type(error).__name__}: {error}).") from error
