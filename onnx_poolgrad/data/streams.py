"""Batches that come ready-made, as from a PyTorch DataLoader."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.samples import Batches
from onnx_poolgrad.errors import DataError, some_names, warn


class Stream:
    def __init__(self, layout: DataFormat, items: Iterable[Any], batch_size: int | None) -> None:
        self._layout, self._items = layout, items
        self.is_one_shot = isinstance(items, Iterator)
        self.length: int | None = None
        if isinstance(items, Sized):
            with contextlib.suppress(TypeError):  # A DataLoader has a length only if its dataset has.
                self.length = len(items)
        if batch_size is not None:
            warn("the data is already in batches, so the batch size has no effect")

    def batches(self) -> Batches:
        """None is larger than a fixed batch size."""
        for batch in self.whole_batches():
            yield from self._layout.cut(batch)

    def whole_batches(self) -> Batches:
        """Checked and converted."""
        for number, item in enumerate(self._items, 1):
            try:
                batch = self._checked(item)
            except DataError as fault:
                raise DataError(f"batch {number}: {fault}") from fault
            yield batch

    def _checked(self, item: Any) -> Arrays:
        named = {name: _on_host(value) for name, value in self._named(item).items()}
        return self._layout.convert(self._layout.check(named))

    def _named(self, item: Any) -> Mapping[str, Any]:
        names = list(self._layout.types)
        if set(names) <= set(getattr(item, "_fields", ())):
            item = item._asdict()
        if isinstance(item, Mapping):
            return self._layout.without_unknown(item)
        is_sequence = isinstance(item, tuple | list)
        values = list(item) if is_sequence else [item]
        if len(values) >= len(whole := self._layout.whole or names):
            names = list(whole)
        names += self._layout.optional[: max(0, len(values) - len(names))]
        if len(values) != len(names):
            found = f"a {type(item).__name__}" + (f" of {len(values)}" if is_sequence else "")
            raise DataError(
                f"it is {found}, not a mapping from names to arrays or a tuple of {some_names(names)}"
            )
        return self._layout.without_unknown(dict(zip(names, values, strict=True)))


def _on_host(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
