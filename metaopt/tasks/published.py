"""Published data sets, which come from the data folder or a download."""

import functools
import io
import tarfile

import numpy as np

from metaopt.tasks import download
from metaopt.tasks.datasets import Arrays, Dataset, Splits, ascii_text
from metaopt.tasks.download import RemoteFile

_IDX_FILES = (
    *("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    *("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
)
_FASHION_HOME = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
)
# These cover the unpacked content, because Debian compresses these files anew.
_FASHION_CHECKSUMS = (
    "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
)
FASHION_FILES = [
    RemoteFile(
        f"{_FASHION_HOME}/{name}",
        f"sha256:{checksum}",
        "fashion-mnist",
        checksum_unpacked=True,
        system_folder="/usr/share/datasets/fashion-mnist",
        system_package="dataset-fashion-mnist",
    )
    for name, checksum in zip(_IDX_FILES, _FASHION_CHECKSUMS, strict=True)
]
MNIST_FILES = [
    RemoteFile(f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}", f"md5:{checksum}", "mnist")
    for name, checksum in zip(
        _IDX_FILES,
        (
            *("f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432"),
            *("9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"),
        ),
        strict=True,
    )
]
# This is the binary edition, because the Python edition is pickled.
CIFAR10_FILE = RemoteFile(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "md5:c32a1d4ab5d03f1284b67883e8d87530",
    "cifar-10",
)
SHAKESPEARE_FILE = RemoteFile(
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "sha256:86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    "tiny-shakespeare",
)


def _with_validation(train: Arrays, test: Arrays) -> Splits:
    """The last tenth of the published training set becomes the validation set."""
    cut = len(train["y"]) * 9 // 10
    return {
        "train": {key: array[:cut] for key, array in train.items()},
        "valid": {key: array[cut:] for key, array in train.items()},
        "test": test,
    }


def _area_weights(source: int, target: int) -> np.ndarray:
    """The share that each source pixel has in each target pixel."""
    fine = np.repeat(np.eye(source, dtype=np.float32), target, axis=0)
    return fine.reshape(target, source, source).mean(1)


def idx_images(name: str, remotes: list[RemoteFile], side: int = 28) -> Dataset:
    """MNIST or Fashion-MNIST in [0, 1], resized by averaging over areas."""

    def read(images: RemoteFile, labels: RemoteFile) -> Arrays:
        x = np.frombuffer(download.read(images), np.uint8, offset=16)
        y = np.frombuffer(download.read(labels), np.uint8, offset=8)
        weights = _area_weights(28, side)
        blocks = np.array_split(x.reshape(-1, 28, 28), 256)  # a float copy fits the cache
        x = np.concatenate([weights @ block @ (weights.T / 255) for block in blocks])
        return {"x": x[..., None], "y": y.astype(np.int32)}

    def load() -> Splits:
        return _with_validation(read(*remotes[:2]), read(*remotes[2:]))

    return Dataset(name, functools.cache(load), (side, side, 1), 10)


def cifar10(remote: RemoteFile = CIFAR10_FILE) -> Dataset:
    """Pixels stay bytes, a quarter of the memory; a batch is scaled to [0, 1] when drawn."""

    def arrays(content: bytes) -> Arrays:
        records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        x = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return {"x": np.ascontiguousarray(x), "y": records[:, 0].astype(np.int32)}

    def load() -> Splits:
        with tarfile.open(fileobj=io.BytesIO(download.read(remote))) as archive:
            contents = {
                member.name.rpartition("/")[2]: file.read()
                for member in archive
                if member.name.endswith(".bin") and (file := archive.extractfile(member))
            }
        train = b"".join(contents[f"data_batch_{number}.bin"] for number in range(1, 6))
        return _with_validation(arrays(train), arrays(contents["test_batch.bin"]))

    return Dataset("cifar10", functools.cache(load), (32, 32, 3), 10)


def shakespeare(length: int) -> Dataset:
    """Tiny Shakespeare, in rows of `length` characters."""
    return ascii_text("shakespeare", lambda: download.read(SHAKESPEARE_FILE).decode(), length)


FASHION8 = idx_images("fashion_mnist", FASHION_FILES, side=8)
FASHION = idx_images("fashion_mnist", FASHION_FILES)
MNIST = idx_images("mnist", MNIST_FILES)
CIFAR10 = cifar10()
