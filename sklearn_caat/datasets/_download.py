"""Download public data sets to a cache directory, and read many small files as one table."""

import gzip
import http.client
import io
import os
import re
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import fetch_file
from tqdm.auto import tqdm

from sklearn_caat._persistence import write_atomically

type PathLike = str | os.PathLike[str]

_CONNECTION_COUNT = 4
_CACHE_NAME = "sklearn-caat"
_APPLE_DOUBLE_PREFIX = "._"  # of the metadata file that macOS archives beside each file


def get_data_home(data_home: PathLike | None) -> Path:
    """Return ``data_home``, else ``$SKLEARN_CAAT_DATA``, else the user's cache directory."""
    directory = data_home or os.environ.get("SKLEARN_CAAT_DATA")
    if directory:
        return Path(directory).expanduser()
    # platformdirs follows $XDG_CACHE_HOME on macOS too, and so would miss existing downloads.
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / _CACHE_NAME
    cache_home = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(cache_home or Path.home() / ".cache") / _CACHE_NAME


def fetch_and_parse[T](url: str, path: Path, parse_file: Callable[[Path], T]) -> T:
    """Parse ``path``, after downloading it if it does not exist.

    A download is stored only if ``parse_file`` accepts it, so an error page is never cached.
    """
    if path.exists():
        return parse_file(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            fetch_file(url, folder=temporary_path.parent, local_filename=temporary_path.name)
            temporary_path.chmod(path.parent.stat().st_mode & 0o666)  # fetch_file sets 0o600
            try:
                return parse_file(temporary_path)
            except (OSError, ValueError):
                raise OSError(
                    "the response is not that file; the network may require a sign-in"
                ) from None
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"Could not download {url} ({error}). Try again, or get the file yourself and save it "
            f"as {path}."
        ) from error


def fetch_directory(
    url: str,
    directory: Path,
    name_pattern: str,
    expected_count: int,
    parse_file: Callable[[Path], bytes],
) -> dict[str, bytes]:
    """Return the files that match ``name_pattern``, by stem, after downloading the missing ones.

    ``directory`` is complete if it has every file in the server's index page or, if that page is
    not cached, ``expected_count`` files.
    """

    def fetch_member(name: str) -> bytes:
        return fetch_and_parse(url + name, directory / name, parse_file)

    index_path = directory / "index.html"
    names = sorted(path.name for path in directory.glob("*"))
    names = [name for name in names if re.fullmatch(name_pattern, name)]
    try:
        if index_path.exists() or len(names) < expected_count:
            names = fetch_and_parse(url, index_path, partial(_list_linked_files, name_pattern))
        with ThreadPoolExecutor(_CONNECTION_COUNT) as pool:
            contents = tqdm(
                pool.map(fetch_member, names),
                desc=directory.name,
                total=len(names),
                unit="file",
                disable=None,
                delay=2,
            )
            return {Path(name).stem: content for name, content in zip(names, contents, strict=True)}
    except OSError as error:
        raise OSError(
            f"Could not get all of {url} ({error.__cause__ or error}). Try again to resume, or get "
            f"its {expected_count:,} files yourself and put them in {directory}."
        ) from error


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: set[str] = set()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets.add(dict(attrs).get("href") or "")


def _list_linked_files(name_pattern: str, index_path: Path) -> list[str]:
    parser = _LinkParser()
    parser.feed(index_path.read_text("utf-8", errors="replace"))
    names = sorted(target for target in parser.targets if re.fullmatch(name_pattern, target))
    if not names:
        raise OSError(f"{index_path} lists no records. Delete it.")
    return names


def read_archive(path: Path, suffix: str) -> dict[str, bytes]:
    """Return the files of a .tar.gz that end in ``suffix``, by stem, without extracting to disk."""
    contents = {}
    try:
        # tarfile alone stops before the gzip checksum, and so would miss some corruption.
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(path.read_bytes()))) as archive:
            for member in archive:
                member_path = Path(member.name)
                is_metadata = member_path.name.startswith(_APPLE_DOUBLE_PREFIX)
                if is_metadata or not member.name.endswith(suffix):
                    continue
                file = archive.extractfile(member)
                if file:
                    contents[member_path.stem] = file.read()
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise OSError(f"{path} is damaged ({error}). Delete it and fetch it again.") from error
    return contents


def concatenate_text_tables(
    contents: Iterable[bytes], source: Path
) -> tuple[bytes, NDArray[np.integer]]:
    """Return the tables under their common header, and the row count of each.

    Parsing them as one is far faster than parsing each.
    """
    partitions = [content.strip().partition(b"\n") for content in contents]
    headers = {header.strip() for header, _, _ in partitions}
    if len(headers) != 1:
        raise ValueError(
            f"{source} must hold records that all have the same columns, but has {len(headers)} "
            "different headers. Some files are missing or damaged: get them again."
        )
    bodies = [body for _, _, body in partitions]
    row_counts = np.array([body.count(b"\n") + 1 if body else 0 for body in bodies])
    return b"\n".join([*headers, *filter(None, bodies), b""]), row_counts
