"""Compiled kernels, kept in memory and on disk.

`JAXBQL_CACHE` names the folder, or is `off`. The disk is only ever a shortcut: whatever goes wrong there, the
kernel is compiled afresh.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

from jaxbql.files import write_atomically

_MOST_IN_MEMORY = 96
_MOST_ON_DISK = 2**30  # bytes
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # a library call costs more than these small products
}
_QUICK = {"xla_cpu_use_fusion_emitters": False}  # compiles in 60% of the time; closed forms then run a third slower
_memory: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_lock = threading.Lock()


def executable(key: Hashable | None, lower: Callable[[], jax.stages.Lowered], *, quick: bool = False) -> Any:
    """The compiled form of `lower()`. `key` must determine it; with None, it is compiled afresh.

    The lowered text would be no safe key, because newer JAX leaves large captured arrays out of it. `quick`
    favours compiling over running.
    """
    options = (_CPU_OPTIONS | _QUICK if quick else _CPU_OPTIONS) if jax.default_backend() == "cpu" else {}
    if key is None:
        return _compile(lower(), options)
    pending: Future[Any] = Future()
    with _lock:
        result = _memory.setdefault(key, pending)
        _memory.move_to_end(key)
        if len(_memory) > _MOST_IN_MEMORY:
            _memory.popitem(last=False)
    if result is pending:
        try:
            path = _path(key)
            pending.set_result(_load(path) or _store(path, _compile(lower(), options)))
        except BaseException as error:
            with _lock:
                _memory.pop(key, None)
            pending.set_exception(error)
    return result.result()


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any]) -> Any:
    while True:
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            # XLA retires options from one release to the next, and these only affect speed.
            known = {name: value for name, value in options.items() if name not in str(error)}
            if known == options:
                raise
            options = known


def _path(key: Hashable) -> Path | None:
    setting = os.environ.get("JAXBQL_CACHE", "")
    if setting.lower() in ("off", "0", "false", "no"):
        return None
    name = hashlib.sha256(repr((key, _installation())).encode()).hexdigest()
    return Path(setting or platformdirs.user_cache_dir("jaxbql"), name + ".kernel")


@functools.cache
def _installation() -> tuple[str, ...]:
    """All that shapes a kernel besides its key: this package's source, the libraries, the hardware and flags."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    features: Any = np.show_config("dicts").get("SIMD Extensions")
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), features)
    return (
        source.hexdigest(),
        repr(
            [
                jax.__version__,
                jaxlib.__version__,
                platform.python_version(),
                *map(metadata.version, ("diffrax", "optax")),
            ]
        ),
        repr([platform.machine(), features, [device.device_kind for device in jax.devices()]]),
        os.environ.get("XLA_FLAGS", ""),
    )


def _load(path: Path | None) -> Any:
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read()
        # An entry is machine code, so one that another user could have written is never run.
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            return None
        if content[:32] != _checksum(path, content[32:]):
            return None
        code, inputs, outputs, devices = pickle.loads(content[32:])
        with contextlib.suppress(OSError):
            path.touch()
        return serialize_executable.deserialize_and_load(
            code, inputs, outputs, execution_devices=jax.devices()[:devices]
        )
    except Exception:
        return None


def _store(path: Path | None, compiled: Any) -> Any:
    if path is None:
        return compiled
    with contextlib.suppress(Exception):
        devices = len(jax.tree.leaves(compiled.output_shardings)[0].device_set)
        content = pickle.dumps((*serialize_executable.serialize(compiled), devices))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, _checksum(path, content) + content, mode=0o600)
        used = 0
        for entry in sorted(path.parent.glob("*.kernel"), key=os.path.getmtime, reverse=True):
            used += entry.stat().st_size
            if used > _MOST_ON_DISK:
                entry.unlink()
    return compiled


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
