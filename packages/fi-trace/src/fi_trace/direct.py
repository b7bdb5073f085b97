"""The definition of one call, which is never run."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fi_core.api import full_name
from fi_core.observers import list_calls
from fi_trace.definition import definition_of
from fi_trace.description import describe
from fi_trace.dumping import save_definition
from fi_trace.files import Folder
from fi_trace.schema import Json


def fi_trace(
    fn: Callable[..., Any],
    /,
    save_dir: str | os.PathLike[str] | None = None,
    name: str | None = None,
    **call_kwargs: Any,
) -> Json:
    """Return the definition of `fn(**call_kwargs)`, and write it to any `save_dir`. Nothing is launched or changed.

    Tensors may be on any device, `meta` included. For a wrapper, pass the bound `wrapper.run` after `plan`.
    """
    if not hasattr(fn, "fi_trace"):
        raise ValueError(f"{fn!r} has no template; give it one with @flashinfer_api(trace=...)")
    if not isinstance(save_dir, (str, os.PathLike, type(None))):
        raise TypeError(f"save_dir is a {type(save_dir).__name__}, but must be a path; give the arguments by keyword")
    if "self" in inspect.signature(fn).parameters and "self" not in call_kwargs:
        raise TypeError(f"{fn.__qualname__} is a method, so describe it with fi_trace(instance.{fn.__name__}, ...)")
    if function := getattr(fn, "fi_function", None):
        call = function.bind((fn.__self__,) if inspect.ismethod(fn) else (), call_kwargs)
        descriptions = [describe(call)]
        if callable(function.template) and descriptions == [None]:
            return {}
    else:
        # On meta tensors, the code around the operators allocates nothing, draws no random number and writes nowhere.
        with list_calls() as calls:
            fn(**tree_map_only(torch.Tensor, _on_meta, call_kwargs))
        descriptions = list(map(describe, calls))
    if not any(descriptions):
        raise ValueError(f"{full_name(fn)} has no template: it is an index helper, or runs no operator")
    # Of several operators, the one with the most inputs is the main one.
    main = max(filter(None, descriptions), key=lambda description: len(description.inputs))
    definition = definition_of(main, full_name(fn)) | ({"name": name} if name else {})
    if save_dir is not None:
        save_definition(Folder(save_dir), definition)
    return definition


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
