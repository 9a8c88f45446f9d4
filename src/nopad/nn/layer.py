"""`Layer`: what every module here needs to pass for one of torch's own under torch's tools."""

import traceback
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils.hooks import BackwardHook

from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.internals import OpenModule, has_expanded_weights

Batch = TypeVar("Batch", Tensor, Ragged[Tensor])  # a layer returns the kind that it gets

_OPACUS_MARK = "ft_compute_sample_grad"  # it sets this on each layer for which it has no rule


class Layer(OpenModule):
    """Comes first among a module's bases."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(first, Proxy):  # `torch.fx` keeps only torch's own layers whole
            tracer: Any = first.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        if self._has_backward_hooks() and any(
            isinstance(arg, Ragged) for arg in (*args, *kwargs.values())
        ):
            return self._call_with_backward_hooks(args, kwargs)
        return torch.nn.Module.__call__(self, *args, **kwargs)

    def _call_with_backward_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Torch hooks only bare tensors, so here the hooks get the gradients of `values`."""
        if self._is_under_opacus():
            raise RuntimeError(
                f"{type(self).__name__}: Opacus finds its samples along an axis, which a Ragged "
                "lacks. Pass a padded tensor."
            )
        hook = BackwardHook(self, *self._full_backward_hooks())
        args = _through(hook.setup_input_hook, args)
        result = self._call_without_backward_hooks(*args, **kwargs)
        if isinstance(result, tuple):
            return _through(hook.setup_output_hook, result)
        return _through(hook.setup_output_hook, (result,))[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":
            self._refuse_quantisation(value)
        if name == _OPACUS_MARK:
            self._meet_opacus()
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            f"torch.jit.script cannot compile nopad.nn.{type(self).__name__}. Use torch.export or "
            "torch.jit.trace, or call nopad.nn.to_torch(model) first."
        )

    def _meet_opacus(self) -> None:
        """Opacus will call the layer on each sample of its first argument, for a single tensor."""
        raise RuntimeError(
            f"Opacus cannot train nopad.nn.{type(self).__name__}. Freeze it, use torch.func's "
            "vmap of grad, or call nopad.nn.to_torch(model) and use Opacus's own replacement."
        )

    def _is_under_opacus(self) -> bool:
        if not (self.training and self._has_backward_hooks()):
            return False
        functions = [getattr(hook, "func", hook) for hook in self._full_backward_hooks()[0]]
        return any("opacus." in str(getattr(each, "__module__", "")) for each in functions)

    def _is_expanded(self, input: object) -> bool:
        """Whether the weights are expanded for gradients per sample, which is torch's work."""
        if not has_expanded_weights(self):
            return False
        if isinstance(input, Ragged):
            raise RuntimeError(
                f"{type(self).__name__}: expanded weights, as of Opacus, find their samples along "
                "an axis, which a Ragged lacks. Pass a padded tensor."
            )
        return True

    def _as_torch(self, kind: type[torch.nn.Module]) -> torch.nn.Module:
        """A layer of torch's class `kind` that shares all that this one holds."""
        if options := self._beyond_torch():
            raise RuntimeError(
                f"{type(self).__name__}: expanded weights need torch's layer, which lacks "
                f"{', '.join(options)}. Use torch.func's vmap of grad."
            )
        twin = object.__new__(kind)
        vars(twin).update(vars(self))
        return twin

    def _refuse_quantisation(self, qconfig: Any) -> None:
        """Torch gives every module a `qconfig`, then swaps only the exact classes that it knows.

        Asked for its own layer, it gives ours None. Only the request itself tells that apart from
        one for the layers around ours, which is fine.
        """
        requests = (frame.f_locals.get("qconfig_dict") for frame, _ in traceback.walk_stack(None))
        twins = [getattr(torch.nn, kind.__name__, None) for kind in type(self).__mro__]
        request: dict[Any, Any] = next(filter(None, requests), {})
        is_asked = qconfig is not None or any(request.get(twin) for twin in twins if twin)
        if is_asked and (remedy := self._how_to_quantize()):
            raise RuntimeError(
                f"torch's quantisation would leave nopad.nn.{type(self).__name__} as it is. "
                f"{remedy} Or name only the other layers, as in "
                "quantize_dynamic(model, {torch.nn.Linear})."
            )

    def _how_to_quantize(self) -> str | None:
        """None for a layer that nobody would expect to shrink."""
        return "To quantise it, call nopad.nn.to_torch(model) first."

    def _adopt(self) -> None:
        """`convert` has just made this out of torch's layer: add what that one does not hold."""

    def _release(self) -> None:
        """Undo `_adopt`, so that a pickle of torch's layer needs nothing of ours."""

    def _beyond_torch(self) -> dict[str, Any]:
        """The options in use that torch's layer lacks."""
        return {}


def _through(function: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Apply a function of a tuple, with each `Ragged` as its values."""
    results = function(tuple(item.values if isinstance(item, Ragged) else item for item in items))
    pairs = zip(items, results, strict=True)
    return tuple(old.with_values(new) if isinstance(old, Ragged) else new for old, new in pairs)
