"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers.decoders import DecodeStream

from .config import ModelConfig
from .model import Llama
from .parallel import Ranks
from .weights import load_weights

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = "model*.safetensors"


class DownloadError(OSError):
    """The name is not a folder, and the Hub did not deliver it."""


class Checkpoint:
    """The config is read at once and the weights only by `load`, so an unsupported model costs no large download."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self._folder = self._fetch(_SMALL_FILES)
        if not (self._folder / "config.json").is_file():
            raise ValueError(f"model {self.name!r} has no config.json")
        self.config = ModelConfig.from_hugging_face(self._read_json("config.json"))

    def load(self, dtype: torch.dtype, device: torch.device | str, ranks: Ranks | None = None) -> Llama:
        model = Llama(self.config, dtype, device, ranks)
        load_weights(model, self._tensors())
        return model

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Chat models often end a turn with a token that only their generation config lists."""
        listed = self._read_json("generation_config.json").get("eos_token_id")
        tokens = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return frozenset(token for token in tokens if token is not None)

    def encode(self, prompt: str) -> list[int]:
        """Tokenize `prompt` as a user's turn, or as text to continue if the model has no chat template."""
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer.encode(prompt))
        turn = {"role": "user", "content": prompt}
        return list(self.tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=False))

    def text_stream(self) -> Callable[[int], str]:
        """Return a function from each token of one reply to its text. Half a character waits for its other half."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.tokenizer.backend_tokenizer, token) or ""

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        files = sorted(self._fetch([_WEIGHT_FILES]).glob(_WEIGHT_FILES))
        if not files:
            raise ValueError(f"model {self.name!r} has no {_WEIGHT_FILES} files")
        for file in files:
            try:
                yield from load_file(file).items()  # mapped into memory, so a rank reads only what it copies
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged: {error}") from error

    def _read_json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}

    def _fetch(self, patterns: list[str]) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        try:
            # One worker reuses the first connection. New ones overflow on the huge HF_HUB_ETAG_TIMEOUT of some mirrors.
            return Path(snapshot_download(self.name, allow_patterns=patterns, max_workers=1))
        except Exception as error:  # the Hub's errors and its HTTP client's share no base class
            raise DownloadError(f"model {self.name!r} is not a folder and could not be downloaded: {error}") from error
