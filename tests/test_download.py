"""The downloader and the published formats, against a server on loopback."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import pytest

from metaopt import MetaoptError
from metaopt.tasks import download, published
from metaopt.tasks.real import sources

CONTENT = bytes(range(256)) * 400


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """`serve(name, content, sent, then)` publishes a file; the server sends `sent`, then `then`."""
    monkeypatch.setenv("METAOPT_DATA", str(tmp_path))
    monkeypatch.setenv("METAOPT_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    replies, later = {}, {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            length, sent = replies[self.path]
            replies[self.path] = later.pop(self.path, (length, sent))
            self.send_response(200 if sent else 404)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(sent)

    def publish(name, content, sent=None, then=None):
        if then is not None:
            later[f"/{name}"] = len(content), then
        replies[f"/{name}"] = len(content), content if sent is None else sent
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return download.RemoteFile(url, f"sha256:{hashlib.sha256(content).hexdigest()}", "set")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield publish
        server.shutdown()


def test_downloads_once_and_refuses_a_changed_file(serve, tmp_path):
    remote = serve("a.bin", CONTENT, then=b"")
    assert download.read(remote) == download.read(remote) == CONTENT
    (tmp_path / "set" / "a.bin").write_bytes(b"other data")
    with pytest.raises(MetaoptError, match="fails its checksum"):
        download.read(remote)


@pytest.mark.parametrize(
    ("sent", "message"),
    [(CONTENT[:999], "999 bytes read"), (CONTENT[::-1], "checksum"), (b"", "404")],
    ids=["cut", "corrupt", "absent"],
)
def test_a_bad_reply_leaves_nothing(sent, message, serve, tmp_path):
    with pytest.raises(MetaoptError, match=f"{message}.*Save http"):
        download.read(serve("a.bin", CONTENT, sent))
    assert not list((tmp_path / "set").iterdir())


def test_a_cut_reply_is_tried_again(serve):
    assert download.read(serve("a.bin", CONTENT, CONTENT[:999], then=CONTENT)) == CONTENT


def test_offline_reads_a_system_package_and_downloads_nothing(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("METAOPT_OFFLINE", "1")
    remote = dataclasses.replace(serve("a.bin", CONTENT), system_folder=tmp_path / "system")
    with pytest.raises(MetaoptError, match="METAOPT_OFFLINE is set"):
        download.read(remote)
    (tmp_path / "system").mkdir()
    (tmp_path / "system" / "a.bin").write_bytes(CONTENT)
    assert download.read(remote) == CONTENT


def test_idx_images_are_resized_by_area(serve):
    image = np.zeros((28, 28), np.uint8)
    image[:7, :3] = 255
    images, labels = (
        gzip.compress(bytes(16) + image.tobytes() * 20),
        gzip.compress(bytes(8) + bytes(range(20))),
    )
    remotes = [serve(f"{index}.gz", part) for index, part in enumerate([images, labels] * 2)]
    data = published.idx_images("set", remotes, side=8).load()
    assert [arrays["y"].tolist() for arrays in data.values()] == [
        list(range(18)),
        [18, 19],
        list(range(20)),
    ]
    expected = np.zeros((8, 8))
    expected[:2, 0] = 3 / 3.5
    np.testing.assert_allclose(data["train"]["x"][0, ..., 0], expected, atol=1e-6)


def test_cifar_records(serve):
    archive, record = io.BytesIO(), bytes([7] + [1] * 1024 + [2] * 1024 + [3] * 1024)
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 2 * len(record)
            tar.addfile(member, io.BytesIO(2 * record))
    data = published.cifar10(serve("c.tar.gz", archive.getvalue())).load()
    assert [len(arrays["y"]) for arrays in data.values()] == [9, 1, 2]
    assert (data["train"]["x"] == [1, 2, 3]).all() and (data["train"]["y"] == 7).all()


def debian_package(files):
    """The bytes of a `.deb`: an `ar` archive whose last member is a tarball of the files."""
    tarball = io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:xz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f".{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    members = {"debian-binary": b"2.0\n", "data.tar.xz": tarball.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:<48}{len(content):<10}`\n".encode() + content for name, content in members.items()
    )


def test_debians_data_is_downloaded_unless_the_right_edition_is_there(serve, tmp_path, monkeypatch):
    system, checksum = tmp_path / "system", hashlib.sha256(b"a b").hexdigest()
    files = {f"{system}/2.gz": b" b", f"{system}/1.gz": b"a", "/elsewhere/3.gz": b"c"}
    package = debian_package({name: gzip.compress(content) for name, content in files.items()})
    sha1 = hashlib.sha1(package).hexdigest()
    monkeypatch.setattr(sources, "_DEBIAN_ARCHIVE", serve(sha1, package).url.rpartition("/")[0])
    words = sources.DebianData("words_1_all.deb", sha1, str(system))

    monkeypatch.setenv("METAOPT_OFFLINE", "1")
    with pytest.raises(MetaoptError, match=rf"Save http.*{sha1} as .*debian.words_1_all\.deb"):
        words.read_all("*.gz", checksum)
    system.mkdir()
    (system / "1.gz").write_bytes(gzip.compress(b"a b"))
    assert words.read("1.gz", checksum) == b"a b"

    monkeypatch.setenv("METAOPT_OFFLINE", "0")
    (system / "1.gz").write_bytes(gzip.compress(b"another edition"))
    assert words.read_all("*.gz", checksum) == [b"a", b" b"]
    assert (tmp_path / "debian/words_1_all.deb").read_bytes() == package

    (tmp_path / "words").mkdir()
    for content, complaint in [(gzip.compress(b"a c"), "checksum"), (b"a b", "Cannot read")]:
        (tmp_path / "words/1.gz").write_bytes(content)
        with pytest.raises(MetaoptError, match=complaint):
            words.read("1.gz", checksum)
