"""Everything the package raises or warns on purpose."""


class PoolGradError(Exception):
    """Base of all our errors. The message names the cause and is fit to show to a user."""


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
