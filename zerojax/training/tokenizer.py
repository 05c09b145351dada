"""Text to ids, by a model's `tokenizer.json` or byte by byte."""

import dataclasses
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zerojax.errors import ConfigError
from zerojax.extras import optional
from zerojax.training import hub
from zerojax.training.text import Piece


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """By default, one token for each byte of UTF-8.

    Attributes:
      size: One more than the largest id.
      end: The token that follows each document.
      rules: The text of its `tokenizer.json`.
    """

    size: int = 256
    end: int = 0
    rules: str = ""
    folder: Path | None = None
    backend: Any = None

    @classmethod
    def of(cls, folder: Path) -> "Tokenizer":
        path, library = folder / "tokenizer.json", optional("tokenizers", "train")
        contents: Any = hub.read_json(path) | {"truncation": None, "padding": None}
        rules = json.dumps(contents)
        try:
            backend = library.Tokenizer.from_str(rules)
            # From version 1, which `transformers` does not take yet, only this form encodes.
            backend = backend.compile() if hasattr(backend, "compile") else backend
        except Exception as error:  # the library raises the base class
            raise ConfigError(f"{path} is not a tokenizer: {error}") from None
        ids = contents["model"]["vocab"]
        ids = ids if isinstance(ids, dict) else {token: i for i, (token, _) in enumerate(ids)}
        ids |= {token["content"]: token["id"] for token in contents.get("added_tokens", ())}
        return cls(max(ids.values()) + 1, _end_token(folder, ids), rules, folder, backend)

    def encode(self, group: Sequence[Piece]) -> Iterator[Any]:
        """The ids of the pieces, in runs."""
        if self.backend is None:
            encoded = (np.frombuffer(piece.text.encode(), np.uint8) for piece in group)
        else:
            results = {}
            for first in (False, True):  # only a document's start gets the opening token
                texts = [piece.text for piece in group if piece.first == first]
                results[first] = iter(self.backend.encode_batch(texts, add_special_tokens=first))
            encoded = (next(results[piece.first]).ids for piece in group)
        for piece, ids in zip(group, encoded):
            yield ids
            if piece.last and not (len(ids) and ids[-1] == self.end):
                yield [self.end]

    def save(self, folder: Path) -> None:
        """Writes the files that `transformers.AutoTokenizer` reads."""
        if self.folder:
            for name in hub.TOKENIZER_FILES:
                if (self.folder / name).is_file():
                    shutil.copyfile(self.folder / name, folder / name)
            return
        # GPT-2's spelling of bytes: the visible ones as themselves, the others from U+0100 on.
        hidden = [*range(33), *range(127, 161), 173]
        vocabulary = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        rules = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": as_bytes,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
            "decoder": as_bytes,
        }
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer.json").write_text(json.dumps(rules))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _end_token(folder: Path, ids: dict[str, int]) -> int:
    token = hub.read_json(folder / "tokenizer_config.json", required=False).get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    if isinstance(token, str) and token in ids:
        return ids[token]
    end = hub.read_json(folder / "config.json", required=False).get("eos_token_id")
    end = end[0] if isinstance(end, list) and end else end
    if type(end) is not int or not 0 <= end <= max(ids.values()):
        raise ConfigError(
            f"{folder} names no end-of-text token. Set eos_token in tokenizer_config.json."
        )
    return end
