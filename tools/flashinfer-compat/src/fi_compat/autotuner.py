"""FlashInfer's tuning interface. Our kernels are chosen by cost models, so it times nothing and remembers nothing."""

import functools
import json
import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple


class AutoTuner:
    is_tuning_mode = False
    _dirty = False  # vLLM saves only if this is set

    def __init__(self) -> None:
        self.process_group: object = None
        # SGLang empties these by hand.
        self._lock = threading.RLock()
        self._file_configs: dict[str, object] = {}
        self._file_config_policies = self._file_config_selections = self._file_configs

    @staticmethod
    @functools.cache
    def get() -> "AutoTuner":
        return AutoTuner()

    def load_configs(self, path: str | Path) -> bool:
        """Any file of JSON is compatible, since none of it applies."""
        json.loads(Path(path).read_text())
        return True

    def save_configs(self, path: str | Path) -> None:
        """Engines read the file back to send it to other ranks. One that exists keeps FlashInfer's results."""
        if not (file := Path(path)).exists() or not file.stat().st_size:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("{}\n")

    def clear_cache(self) -> None:
        """There is nothing to clear."""


class Coverage(NamedTuple):
    """SGLang reads `misses` to tell an untuned shape from another failure."""

    misses: tuple[()] = ()


def autotune(
    tune_mode: bool = True,
    cache: str | None = None,
    tuning_buckets: tuple[int, ...] | None = None,
    round_up: bool | None = None,
    skip_ops: set[str] | None = None,
    **measurement: Any,
) -> AbstractContextManager[None]:
    return nullcontext()


def autotune_v2(
    mode: str = "tune", persistent_cache: bool = True, cache_root: str | Path | None = None, **measurement: Any
) -> AbstractContextManager[Coverage]:
    return nullcontext(Coverage())


def autotune_v2_reload() -> None:
    """There is nothing to reload."""


def set_autotune_process_group(group: object) -> None:
    AutoTuner.get().process_group = group


def get_autotune_process_group() -> object:
    return AutoTuner.get().process_group


def map_to_hybrid_bucket_uncapped(x: int) -> int:
    """Every token count is its own bucket."""
    return x


def get_hybrid_num_tokens_buckets(max_num_tokens: int, min_num_tokens: int = 1) -> tuple[int, ...]:
    """vLLM hands these to `autotune`, for which one is enough."""
    return (max_num_tokens,)
