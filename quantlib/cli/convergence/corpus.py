"""Real text that needs no download: the source of the installed Python packages."""

import hashlib
import itertools
import random
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from quantlib.cli.arguments import UsageError

_LARGEST_FILE = 2**19  # Larger ones are mostly generated tables.
_FILES_FOR_TOKENIZER, _FILES_AT_A_TIME = 2000, 256
_END = "<end>"


class Corpus(NamedTuple):
    """Windows of tokens, (count, context). No file is in both, and no token in two windows."""

    training: np.ndarray
    held_out: np.ndarray
    files: int


def _folders() -> set[Path]:
    installed = {*site.getsitepackages(), sysconfig.get_path("stdlib")}
    return {*map(Path, installed), Path(torch.__file__).parents[1]}


def _texts() -> Iterator[str]:
    """Each distinct file once, in a fixed random order."""
    paths, seen = sorted({path for folder in _folders() for path in folder.rglob("*.py")}), set()
    random.Random(0).shuffle(paths)
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8") if path.stat().st_size <= _LARGEST_FILE else ""
        except (OSError, UnicodeError):
            continue
        if text.strip() and (digest := hashlib.sha256(text.encode()).digest()) not in seen:
            seen.add(digest)
            yield text


def _tokenizer(texts: list[str], vocabulary: int) -> Any:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocabulary, special_tokens=[_END], show_progress=False)
    return tokenizer


def _encoded(tokenizer: Any, texts: Iterator[str]) -> Iterator[np.ndarray]:
    while batch := [text + _END for text in itertools.islice(texts, _FILES_AT_A_TIME)]:
        yield from (np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch(batch))


def _take(files: Iterator[np.ndarray], tokens: int) -> list[np.ndarray]:
    taken = []
    while tokens > 0 and (file := next(files, None)) is not None:
        taken.append(file)
        tokens -= len(file)
    return taken


def build(tokens: int, held_out_tokens: int, context: int, vocabulary: int) -> Corpus:
    """The tokenizer is a byte-level BPE, learnt from the first of the training files."""
    texts = _texts()
    first = list(itertools.islice(texts, _FILES_FOR_TOKENIZER))
    files = _encoded(_tokenizer(first, vocabulary), itertools.chain(first, texts))
    training, held_out = _take(files, tokens), _take(files, held_out_tokens)
    if sum(map(len, held_out)) < held_out_tokens:
        found = max(sum(map(len, training + held_out)) - held_out_tokens, 0)
        raise UsageError(
            f"the installed packages hold {found:,} tokens to train on, not {tokens:,}, and none may repeat. Lower "
            "--tokens, or install more packages, such as scipy and pandas."
        )

    def windows(parts: list[np.ndarray], count: int) -> np.ndarray:
        return np.concatenate(parts)[: count // context * context].reshape(-1, context)

    return Corpus(windows(training, tokens), windows(held_out, held_out_tokens), len(training))
