"""Loaders of the training benchmarks' data: MNIST-1D, Fashion-MNIST and Python's documentation.

MNIST-1D is generated locally by the `mnist1d` package. The others are read from Debian packages.
"""

import gzip
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

type Examples = tuple[Tensor, Tensor]  # inputs and labels

PYTHON_DOCS_DIRECTORY = Path("/usr/share/doc/python3/html/_sources")  # from python3-doc
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # from dataset-fashion-mnist

MNIST1D_FEATURE_COUNT = 40
MNIST1D_CLASS_COUNT = 10
IDX_IMAGE_HEADER_BYTES = 16
IDX_LABEL_HEADER_BYTES = 8


class Splits(NamedTuple):
    """The three disjoint parts of a data set."""

    train: Examples
    validation: Examples
    test: Examples


def split_off_validation(examples: Examples, train_count: int, test: Examples) -> Splits:
    """Return `examples` split into `train_count` training examples and validation, with `test`."""
    inputs, labels = examples
    train = inputs[:train_count], labels[:train_count]
    validation = inputs[train_count:], labels[train_count:]
    return Splits(train, validation, test)


@cache
def load_mnist1d() -> Splits:
    """Return MNIST-1D with 14,000 training, 2,000 validation and 4,000 test examples."""
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples = 20_000
    dataset = make_dataset(arguments)
    examples = torch.tensor(dataset["x"]).float(), torch.tensor(dataset["y"])
    test = torch.tensor(dataset["x_test"]).float(), torch.tensor(dataset["y_test"])
    return split_off_validation(examples, 14_000, test)


def read_idx_file(name: str, header_bytes: int) -> Tensor:
    """Return the bytes that follow the first `header_bytes` of the Fashion-MNIST file `name`."""
    content = gzip.decompress((FASHION_MNIST_DIRECTORY / f"{name}-ubyte.gz").read_bytes())
    return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))


def read_fashion_mnist_examples(prefix: str) -> Examples:
    images = read_idx_file(f"{prefix}-images-idx3", IDX_IMAGE_HEADER_BYTES)
    labels = read_idx_file(f"{prefix}-labels-idx1", IDX_LABEL_HEADER_BYTES)
    return images.view(-1, 1, 28, 28), labels.long()


@cache
def load_fashion_mnist() -> Splits:
    """Return Fashion-MNIST as uint8 images, with 50,000 of its training examples for training."""
    examples = read_fashion_mnist_examples("train")
    return split_off_validation(examples, 50_000, read_fashion_mnist_examples("t10k"))


def read_python_docs(subdirectory: str = "") -> str:
    """Return the text of Python's documentation under `subdirectory`, with single spaces.

    Whitespace is collapsed, since predicting indentation would be much of a language model's task.
    """
    directory = PYTHON_DOCS_DIRECTORY / subdirectory
    paths = sorted(directory.rglob("*.txt"))
    if not paths:
        raise FileNotFoundError(
            f"expected .txt files in {directory}, found none. Install Debian's python3-doc package."
        )
    return " ".join(word for path in paths for word in path.read_text("utf-8").split())
