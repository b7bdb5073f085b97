"""Makes a transformers model use the installed packages' attention, norms and experts.

A package offers a part through the entry-point group `fi_core.transformers`; `parts` says what it must define.
"""

import importlib.metadata
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from fi_core.transformers.parts import Part

__all__ = ["Report", "patch", "register"]

_GROUP = "fi_core.transformers"


@dataclass(frozen=True)
class Report:
    """What `patch` did, for each part. Printing it gives a summary."""

    replaced: Mapping[str, tuple[str, ...]]
    """The names of the modules that now run our kernels."""
    kept: Mapping[str, Mapping[str, str]]
    """The names of the modules that were left as they are, each with the reason."""

    def __str__(self) -> str:
        lines = []
        for part, names in self.replaced.items():
            reasons = Counter(self.kept[part].values())
            lines.append(f"{part}: replaced {len(names)}")
            lines += [f"  kept {count}: {reason}" for reason, count in reasons.items()]
        return "\n".join(lines)


def register() -> None:
    """Let transformers accept `attn_implementation="fi"` and `experts_implementation="fi"`, as far as installed."""
    for part in _load(None).values():
        part.register()


def patch(model: torch.nn.Module, parts: Collection[str] | None = None) -> Report:
    """Make a loaded transformers model run our kernels, in place and for inference only, and say what was replaced.

    `parts` chooses among "attention", "experts" and "norms", and defaults to all that are installed. The model's
    `state_dict` keeps its keys and values. If the call raises, the model is unchanged.
    """
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}, but must be a PreTrainedModel of transformers")
    loaded = _load(parts)
    changes = {name: part.propose(model) for name, part in loaded.items()}
    for name, change in changes.items():
        loaded[name].register()
        if change.replaced:
            change.apply()
    return Report(
        {name: tuple(change.replaced) for name, change in changes.items()},
        {name: change.kept for name, change in changes.items()},
    )


def _load(names: Collection[str] | None) -> dict[str, Part]:
    installed = {entry.name: entry for entry in importlib.metadata.entry_points(group=_GROUP)}
    if isinstance(names, str):
        raise TypeError(f"parts is the string {names!r}, but must be a list of names")
    if not installed.keys() >= set(names or ()):
        raise ValueError(
            f"parts is {names}, but the installed ones are {sorted(installed)}: "
            "attention comes with fi-attention, and experts with fi-moe"
        )
    return {name: installed[name].load() for name in sorted(installed if names is None else names)}
