"""MNIST, its writers, and Fashion-MNIST: float32 images in [0, 1], shaped (n, 28, 28)."""

from collections.abc import Mapping

import numpy as np

from workbench.data.datasets import sources
from workbench.data.datasets.download import Source, fetch
from workbench.data.examples import Examples
from workbench.data.federated import FederatedData, from_clients


def mnist() -> tuple[Examples, Examples]:
    """Handwritten digits: 60,000 for training and 10,000 for testing."""
    return _images(sources.MNIST, "train"), _images(sources.MNIST, "t10k")


def fashion_mnist() -> tuple[Examples, Examples]:
    """Zalando's pictures of ten kinds of clothing: 60,000 for training and 10,000 for testing."""
    return _images(sources.FASHION_MNIST, "train"), _images(sources.FASHION_MNIST, "t10k")


def mnist_writers() -> tuple[FederatedData, FederatedData]:
    """MNIST with a client for each writer: 539 for training and 297 others for testing.

    The writers are QMNIST's. This is not federated EMNIST, and results are not comparable.
    """
    return _by_writer("train", "train"), _by_writer("t10k", "test")


def _idx(source: Source, dtype: str) -> np.ndarray:
    """An IDX file: four bytes that end with the rank, the size of each axis, and the values."""
    content = fetch(source)
    shape = np.frombuffer(content, ">i4", count=content[3], offset=4)
    return np.frombuffer(content, dtype, offset=4 + shape.nbytes).reshape(shape)


def _raw(files: Mapping[str, Source], part: str) -> tuple[np.ndarray, np.ndarray]:
    pixels = _idx(files[f"{part}-images-idx3-ubyte.gz"], "u1")
    return pixels, _idx(files[f"{part}-labels-idx1-ubyte.gz"], "u1")


def _scaled(pixels: np.ndarray, labels: np.ndarray) -> Examples:
    return np.divide(pixels, 255, dtype=np.float32), labels.astype(np.int32)


def _images(files: Mapping[str, Source], part: str) -> Examples:
    return _scaled(*_raw(files, part))


def _by_writer(mnist_part: str, qmnist_part: str) -> FederatedData:
    pixels, labels = _raw(sources.MNIST, mnist_part)
    table = _idx(sources.WRITERS[f"qmnist-{qmnist_part}-labels-idx2-int.gz"], ">i4")
    writers = table[: len(labels), 2]
    rows = {writer: np.flatnonzero(writers == writer) for writer in np.unique(writers)}
    return from_clients({writer: _scaled(pixels[i], labels[i]) for writer, i in rows.items()})
