"""The jobs' tasks: language modeling on Python's documentation, copying, and Fashion-MNIST.

A task is a function of a split, a batch size and a generator. It returns the model's keyword
arguments and the labels of its logits.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache

import numpy as np
import torch
from torch import Tensor

from benchmarks.datasets import load_fashion_mnist, read_python_docs


class Split(IntEnum):
    """An index into a tuple of training, validation and test data."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


type LabeledBatch = tuple[dict[str, Tensor], Tensor]
type BatchSampler = Callable[[Split, int, torch.Generator], LabeledBatch]

VOCABULARY_SIZES = {"characters": 96, "subwords": 1024, "words": 2048}
SPECIAL_TOKEN_ID = 0  # an unknown word, or the start of a decoder's input
IGNORE_INDEX = -100  # the label that cross_entropy skips
SEQUENCE_LENGTH = 64
PASSAGE_LENGTH = 4096  # consecutive tokens that are assigned to the same split
MIN_PERIOD = 12
MAX_PERIOD = 29
IMAGE_PADDING = 2  # from 28 x 28 to 32 x 32
PIXEL_MEAN = 0.22  # after padding
PIXEL_STD = 0.33


@cache
def load_text() -> str:
    """Return Python's documentation in printable ASCII, without table and heading rules."""
    return re.sub(r"[^ -~]|([-=+*^~])\1{3,}", "", read_python_docs())


def tokenize_characters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8) - ord(" ") + 1


def tokenize_subwords(text: str) -> list[int]:
    """Return the token ids of `text` under a BPE tokenizer that is trained on `text`."""
    from tokenizers import SentencePieceBPETokenizer

    words = text.split()
    tokenizer = SentencePieceBPETokenizer()
    tokenizer.train_from_iterator(words, VOCABULARY_SIZES["subwords"], show_progress=False)
    ids_by_word = {word: tokenizer.encode(word).ids for word in set(words)}
    return [token_id for word in words for token_id in ids_by_word[word]]


def tokenize_words(text: str) -> list[int]:
    """Return one token id per word of `text`. Rare words get `SPECIAL_TOKEN_ID`."""
    words = re.findall(r"\w+|\S", text.lower())
    frequent_words = Counter(words).most_common(VOCABULARY_SIZES["words"] - 1)
    token_ids = {word: index for index, (word, _) in enumerate(frequent_words, start=1)}
    return [token_ids.get(word, SPECIAL_TOKEN_ID) for word in words]


TOKENIZERS: dict[str, Callable[[str], Sequence[int] | np.ndarray]] = {
    "characters": tokenize_characters,
    "subwords": tokenize_subwords,
    "words": tokenize_words,
}


@cache
def load_passages(tokenizer_name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the token ids from `tokenizer_name`, one passage per row, split 8 : 1 : 1."""
    token_ids = torch.tensor(np.asarray(TOKENIZERS[tokenizer_name](load_text()), np.int64))
    passages = token_ids.unfold(0, PASSAGE_LENGTH, PASSAGE_LENGTH)
    fold = torch.arange(len(passages)) % 10
    return passages[fold >= 2], passages[fold == 0], passages[fold == 1]


def sample_windows(
    tokenizer_name: str, length: int, split: Split, batch_size: int, generator: torch.Generator
) -> Tensor:
    """Return `batch_size` random windows of `length` consecutive token ids from `split`.

    `tokenizer_name` selects the tokenization, and `generator` samples the positions.
    """
    passages = load_passages(tokenizer_name)[split]
    rows = torch.randint(len(passages), (batch_size, 1), generator=generator)
    starts = torch.randint(PASSAGE_LENGTH - length, (batch_size, 1), generator=generator)
    return passages[rows, starts + torch.arange(length)]


def sample_next_token_batch(
    tokenizer_name: str,
    split: Split,
    batch_size: int,
    generator: torch.Generator,
    length: int = SEQUENCE_LENGTH,
) -> LabeledBatch:
    windows = sample_windows(tokenizer_name, length + 1, split, batch_size, generator)
    return {"input_ids": windows[:, :-1]}, windows[:, 1:]


def sample_periodic_batch(
    _split: Split, batch_size: int, generator: torch.Generator
) -> LabeledBatch:
    """Sample `batch_size` token sequences with random periods from `generator`.

    Only the tokens that repeat an earlier period are labeled.
    """
    indices = torch.arange(SEQUENCE_LENGTH + 1)
    shape = (batch_size, len(indices))
    token_ids = torch.randint(1, VOCABULARY_SIZES["characters"], shape, generator=generator)
    periods = torch.randint(MIN_PERIOD, MAX_PERIOD + 1, (batch_size, 1), generator=generator)
    token_ids = token_ids.gather(1, indices % periods)
    labels = token_ids.masked_fill(indices <= periods, IGNORE_INDEX)
    return {"input_ids": token_ids[:, :-1]}, labels[:, 1:]


def sample_continuation_batch(
    split: Split, batch_size: int, generator: torch.Generator
) -> LabeledBatch:
    """Sample `batch_size` windows of `split` with `generator`.

    Each has 32 characters for the encoder, and the next 32 as labels.
    """
    windows = sample_windows("characters", SEQUENCE_LENGTH, split, batch_size, generator)
    source, target = windows.chunk(2, dim=1)
    decoder_input_ids = torch.nn.functional.pad(target[:, :-1], (1, 0), value=SPECIAL_TOKEN_ID)
    return {"input_ids": source, "decoder_input_ids": decoder_input_ids}, target


def sample_image_batch(split: Split, batch_size: int, generator: torch.Generator) -> LabeledBatch:
    """Sample `batch_size` padded, normalized Fashion-MNIST images of `split` with `generator`."""
    images, labels = load_fashion_mnist()[split]
    indices = torch.randint(len(images), (batch_size,), generator=generator)
    pixels = torch.nn.functional.pad(images[indices], [IMAGE_PADDING] * 4) / 255
    return {"pixel_values": (pixels - PIXEL_MEAN) / PIXEL_STD}, labels[indices]
