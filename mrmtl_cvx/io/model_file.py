"""Model files: a ZIP archive of one JSON manifest and NumPy arrays. Reading one never runs code."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .. import __version__
from .._utils.files import write_atomically
from .._utils.memory import check_memory
from .._utils.validation import Array, validate_array
from ..errors import TooLargeError
from ..estimators.predictor import Predictor
from ..optimization.solution import Solution
from . import version3
from .values import VALUE_CODECS, decode_tree, encode_tree

type Model = Predictor | Solution

FORMAT = "mrmtl_cvx model"
VERSION = 3
MANIFEST_NAME = "manifest.json"
MAX_COMPRESSION_RATIO = 100  # Archives are written uncompressed, but may have been repacked.
LOAD_COPY_COUNT = 4.0  # Of an array: its bytes, itself, a validated copy and a working one.
RECORDED_PACKAGES = ("cvxpy", "clarabel", "osqp", "scs", "numpy", "scipy")


class Provenance(NamedTuple):
    versions: dict[str, str]  # Of the packages that wrote the file.
    digest: str  # Of the content as it is now.
    is_intact: bool | None  # Whether the stored digest is the same; None if the file has none.
    proof: Any


def save(model: Model, path: str | os.PathLike[str], data: bool = False) -> None:
    """Write a fitted estimator or a `Solution` to exactly `path`. A failure leaves an existing file whole.

    Args:
        model: the estimator or solution.
        path: the file to write.
        data: whether to store the training rows and an estimator's member weights, which reveal them. Such a
            file can hold declared terms and be verified. That of a `Solution` also holds its dual points.

    Raises:
        TypeError: the model holds a declared term and `data` is false, or holds other code of the user's.
        NoRowsError: `data` is true, and the model came from a file without rows.
    """
    with write_atomically(path) as file:
        write_model(file, model, data)


def write_model(file: BinaryIO, model: Model, data: bool = False) -> None:
    """Write `model` to an open file, as `save` does."""
    if not isinstance(data, bool | np.bool_):
        raise TypeError(f"data must be True or False, not {data!r:.40}")
    _check_model(model)
    arrays: dict[str, Array] = {}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "versions": get_package_versions(),
        "model": encode_tree(model, version3.build_codecs(data), arrays, "model"),
    }
    if data and isinstance(model, Solution):
        from .proofs import build_proof

        manifest["proof"] = encode_tree(build_proof(model), VALUE_CODECS, arrays, "proof")
    if data:
        manifest["digest"] = compute_digest(manifest, arrays.items())
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST_NAME), json.dumps(manifest, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` or `mrmtl fit` wrote. A damaged, foreign or newer file raises ValueError."""
    return _read_model(path, estimators=True)


def load_predictor(path: str | os.PathLike[str]) -> Any:
    """Read a file as `load` does, but without importing scikit-learn: an estimator is a `Predictor`."""
    return _read_model(path, estimators=False)


def _read_model(path: str | os.PathLike[str], estimators: bool) -> Any:
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            _check_size(archive, os.fstat(file.fileno()).st_size)
            manifest = json.loads(archive.read(MANIFEST_NAME))
            version = manifest["version"]
            if manifest["format"] != FORMAT or type(version) is not int or version < 1:
                raise ValueError("its manifest names another format")
            if version <= VERSION:
                model = _decode_model(manifest["model"], version, partial(_read_array, archive), estimators)
                _check_model(model)
                return model
        except TooLargeError:
            raise
        except Exception as error:  # damage can surface as nearly any error, from any layer
            raise ValueError(f"{path} is damaged or is not a model file: {error!s:.200}") from error
    raise ValueError(
        f"{path} has format version {version}, newer than {VERSION}; upgrade mrmtl_cvx to read it"
    )


def read_provenance(path: str | os.PathLike[str]) -> Provenance:
    """Read what stands beside the model in a file that `load` accepts."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read(MANIFEST_NAME))
        read_array = partial(_read_array, archive)
        try:
            digest = manifest.pop("digest", None)
            names = sorted(name.removesuffix(".npy") for name in archive.namelist() if name != MANIFEST_NAME)
            actual_digest = compute_digest(manifest, ((name, read_array(name)) for name in names))
            proof = decode_tree(manifest.get("proof"), VALUE_CODECS, read_array, "proof")
            is_intact = None if digest is None else digest == actual_digest
            return Provenance(dict(manifest.get("versions", {})), actual_digest, is_intact, proof)
        except Exception as error:  # As in `load`.
            raise ValueError(f"{path} is damaged: {error!s:.200}") from error


def get_package_versions() -> dict[str, str]:
    """Return the versions of this package and of the installed solvers."""
    from importlib.metadata import version

    return {"mrmtl_cvx": __version__} | {name: version(name) for name in RECORDED_PACKAGES}


def compute_digest(manifest: dict[str, Any], arrays: Iterable[tuple[str, Array]]) -> str:
    """Return the SHA-256 digest of a manifest without one, and of each array's digest in order of name."""
    hashes = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays}
    return hashlib.sha256(json.dumps([manifest, hashes], sort_keys=True).encode()).hexdigest()


def _decode_model(tree: object, version: int, read_array: Callable[[str], Array], estimators: bool) -> object:
    """Build the model of a manifest. Each old version migrates its fields to the next."""
    if version == VERSION:
        return decode_tree(tree, version3.build_codecs(estimators=estimators), read_array, "model")
    from . import version1, version2  # Deferred: they import scikit-learn.

    if version == 1:
        return version1.decode_tree(tree, read_array)
    return decode_tree(tree, version2.build_codecs(), read_array, "model")


def _check_size(archive: zipfile.ZipFile, size: int) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_COMPRESSION_RATIO * size:
        raise ValueError(f"its {size:,} bytes would unpack to {unpacked:,}, which is too large")
    check_memory(LOAD_COPY_COUNT * unpacked, "loading the model", "load it where there is more memory")


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    content = archive.read(f"{name}.npy")  # read whole, so that its checksum is verified
    array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    if not array.itemsize:  # any number of such items would fit in no bytes
        raise ValueError(f"the array {name} claims the shape {array.shape}")
    return array


def _check_model(model: object) -> None:
    """Raise unless `model` is something that is saved, with parts that belong together."""
    if isinstance(model, Solution):
        return
    if not isinstance(model, Predictor):
        raise TypeError(f"a model file holds an MRMTL estimator or a Solution, not a {type(model).__name__}")
    if not hasattr(model, "model_"):
        raise ValueError(f"this {type(model).__name__} is not fitted")
    fitted = model.model_
    class_count = len(model.classes_) if fitted.loss.categorical else 2
    output_count = 1 if class_count == 2 or not fitted.loss.binary else class_count
    width = len(fitted.schema.names) + 1
    shapes = {
        "coefficients": (output_count, len(fitted.tasks), width),
        "population": (output_count, 1, width),
        "has_rows": fitted.tasks.shape,
        "is_unknown": fitted.tasks.shape,
    }
    for name, shape in shapes.items():
        validate_array(name, getattr(fitted, name), shape)
    if not fitted.members or not all(isinstance(member.solution, Solution) for member in fitted.members):
        raise TypeError("each of members_ must have a Solution")
    if len(fitted.schema.columns) != model.n_features_in_ or fitted.schema.fill.shape != (width - 1,):
        raise ValueError("the table schema does not match the coefficients")
