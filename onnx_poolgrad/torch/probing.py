"""Runs a module on its example, to learn what a trace of it does not show. The module is left as it was."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as tree

from onnx_poolgrad.errors import UnsupportedError, some_names

Example = tuple[tuple[Any, ...], dict[str, Any]]

# Inference mode knows what eval() does to these.
_KNOWN_LAYERS = {
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.Dropout, nn.MultiheadAttention, nn.GRU, nn.LSTM, nn.RNN),
}
_TRUE_TO_THE_FORWARD = {"CheckpointFunctionBackward", "CondAutogradOpBackward"}


class _Calls(TorchFunctionMode):
    """Lists the calls that make or change a tensor, each with its settings and its operands' makers."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Any, list[Any]]] = []
        self._places: Any = torch.utils.weak.WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def described(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return self._places.get(x)
            return x if isinstance(x, bool | int | float | str | slice) else type(x)

        results = function(*args, **(kwargs or {}))
        if _tensors(results) or function in (torch.Tensor.__setitem__, torch.Tensor.register_hook):
            self.made.append((function, [repr(described(x)) for x in tree.tree_leaves((args, kwargs))]))
        for result in _tensors(results):
            self._places[result] = len(self.made)
        return results


def refuse_cumulative_averages(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        is_tracking = isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
        if is_tracking and layer.training and layer.momentum is None:
            raise UnsupportedError(
                f"ONNX has no BatchNorm with momentum=None, which {name or 'the module'!r} is; give it a "
                "momentum, or put it in eval()"
            )


@contextlib.contextmanager
def in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """A layer's own `train` may do anything, so it runs on a copy."""
    layers = list(module.modules())
    modes = [False] * len(layers)
    if any(
        type(layer).train is not nn.Module.train or type(layer).eval is not nn.Module.eval for layer in layers
    ):
        twin = copy.deepcopy(module)
        twin.eval()
        before, after = ([*part.parameters(), *part.buffers()] for part in (module, twin))
        if _are_equal(before, after):
            yield twin
            return
        modes = [layer.training for layer in twin.modules()]  # It merges weights, which training keeps apart.
    with _in_modes(layers, modes):
        yield module


@contextlib.contextmanager
def _in_modes(layers: Sequence[nn.Module], modes: Sequence[bool]) -> Iterator[None]:
    former = [layer.training for layer in layers]
    try:
        for layer, mode in zip(layers, modes, strict=True):
            layer.training = mode
        yield
    finally:
        for layer, mode in zip(layers, former, strict=True):
            layer.training = mode


def needs_eval_trace(module: nn.Module, example: Example) -> bool:
    """Whether `eval()` does other than to switch the known layers, or leaves any noise on."""
    known = [layer for layer in module.modules() if type(layer) in _KNOWN_LAYERS]
    with _in_modes(known, [False] * len(known)):
        calls, results, is_pure = _observed(module, example)
    if not is_pure:
        return True
    with in_eval(module) as evaluating:
        eval_calls, eval_results, is_pure = _observed(evaluating, example)
    return not (is_pure and calls == eval_calls and _are_equal(results, eval_results))


def _observed(module: nn.Module, example: Example) -> tuple[list[Any], list[torch.Tensor], bool]:
    """A run's calls and results, and whether it neither drew numbers nor changed a buffer."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        generator, copied = torch.get_rng_state(), _copied(example)
        with _Calls() as calls:
            results = torch.func.functional_call(module, buffers, *copied)
        is_pure = _are_equal([generator, *module.buffers()], [torch.get_rng_state(), *buffers.values()])
    return calls.made, _tensors(results), is_pure


def own_backwards(module: nn.Module, example: Example) -> list[str]:
    """The names of the `torch.autograd.Function`s and hooks that take part in the module's backward pass."""
    with _Calls() as calls:
        results, _ = _run(module, example)
    pending = [x.grad_fn for x in results if x.grad_fn is not None]
    seen = set(pending)
    for step in pending:
        pending += (earlier := {other for other, _ in step.next_functions if other is not None} - seen)
        seen |= earlier
    custom = {
        type(step).__name__ for step in seen if isinstance(step, torch.autograd.function.BackwardCFunction)
    }
    names = {name.removesuffix("Backward") for name in custom - _TRUE_TO_THE_FORWARD}
    if any(function is torch.Tensor.register_hook for function, _ in calls.made) or any(
        parameter._backward_hooks for parameter in module.parameters()
    ):
        names.add("register_hook")
    return sorted(names)


def refuse_other_gradients(module: nn.Module, traced: nn.Module, example: Example, names: list[str]) -> None:
    """A backward that only saves time or memory does no harm. Large values show one that clips."""
    for scale in (1, 30):
        scaled = _copied(example, functools.partial(_scaled, by=scale))
        wanted, got = (_gradients(net, scaled, scale**2) for net in (module, traced))
        largest = max(
            (float(x.nan_to_num(0, 0, 0).abs().max()) for x in wanted.values() if x.numel()), default=0
        )
        for name, gradient in wanted.items():
            tolerance = max(1e-3, 8 * torch.finfo(gradient.dtype).eps)
            bound = tolerance * (gradient.norm() + 1e-2 * largest)
            if (gradient - got.get(name, gradient)).norm() > bound:
                raise UnsupportedError(
                    f"ONNX cannot hold the own backward of {some_names(names)}, which changes the gradient "
                    f"of {name!r}. Write it with detach(), as in x + (x.round() - x).detach(), or pass "
                    "plain_gradients=True to differentiate the forward code"
                )


def _scaled(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by if x.is_floating_point() else x


def _gradients(module: nn.Module, example: Example, scale: float) -> dict[str, torch.Tensor]:
    results, leaves = _run(module, example)
    results = [y for y in results if y.requires_grad]
    if not results or not leaves:
        return {name: torch.zeros_like(x) for name, x in leaves.items()}
    generator = torch.Generator().manual_seed(0)
    seeds = [scale * torch.randn(y.shape, generator=generator).to(y) for y in results]
    return dict(
        zip(
            leaves,
            torch.autograd.grad(results, [*leaves.values()], seeds, materialize_grads=True),
            strict=True,
        )
    )


def _run(module: nn.Module, example: Example) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """The results, and what gradients may be asked for: the trained parameters, or else the inputs."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    leaves: dict[str, torch.Tensor] = {
        name: x for name, x in module.named_parameters(remove_duplicate=False) if x.requires_grad
    }
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        if not leaves:
            example = _copied(example, torch.Tensor.detach)
            floats = [x.requires_grad_() for x in _tensors(example) if x.is_floating_point()]
            leaves = {f"input {index}": x for index, x in enumerate(floats)}
        return _tensors(torch.func.functional_call(module, buffers, *_copied(example))), leaves


def _copied(example: Example, how: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.clone) -> Example:
    copied: Example = tree.tree_map_only(torch.Tensor, how, example)
    return copied


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [x for x in tree.tree_leaves(nested) if isinstance(x, torch.Tensor)]


def _are_equal(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
