"""Everything the package raises or warns on purpose."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence

_IS_QUIET = contextvars.ContextVar("is_quiet", default=False)


class PoolGradError(Exception):
    """Base of all our errors. The message names the cause and is fit to show to a user.

    Each argument is one line, so that a name with a line break in it cannot pass for another.
    """

    def __str__(self) -> str:
        return "\n".join(map(plain, self.args))


class FileError(PoolGradError):
    """A file cannot be read or written as what it should be."""


class ModelError(PoolGradError):
    """A model is malformed, or does not hold what the request needs."""


class GeometryError(ModelError, ValueError):
    """A pooling attribute, shape, index or position does not fit."""


class UnsupportedError(ModelError):
    """A model is valid, but we cannot convert or differentiate it faithfully."""


class DataError(PoolGradError, ValueError):
    """Input data does not fit the graph."""


class DivergenceError(PoolGradError, ArithmeticError):
    """A training step was not taken, because its loss or its result is not finite."""


class UsageError(PoolGradError, ValueError):
    """An argument or option is wrong, or something it needs is not installed."""


class PoolGradWarning(UserWarning):
    """The work went on, but something was repaired or looks unintended."""


def warn(message: str) -> None:
    if not _IS_QUIET.get():
        warnings.warn(plain(message), PoolGradWarning, stacklevel=3)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drops our warnings in this thread. A filter is global, and two threads would leave it in place."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


@contextlib.contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """For a block that imports what this extra of the package installs."""
    try:
        yield
    except ImportError as fault:
        lack = fault.name if isinstance(fault, ModuleNotFoundError) else f"what does not load ({fault})"
        raise UsageError(f"{purpose} needs {lack}; install onnx-poolgrad[{extra}]") from fault


def root_cause(error: BaseException, stop_at: tuple[type, ...] = ()) -> BaseException:
    """The innermost error that this one was raised from, or the first of a type in `stop_at`."""
    while error.__cause__ is not None and not isinstance(error, stop_at):
        error = error.__cause__
    return error


def plain(text: object) -> str:
    """Text with line breaks, terminal escapes and other control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def some_names(names: Sequence[object], most: int = 6) -> str:
    return ", ".join(map(repr, names[:most])) + (
        f" and {len(names) - most} more" if len(names) > most else ""
    )
