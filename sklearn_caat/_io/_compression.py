"""Decompress files and zip archives, with a size limit against decompression bombs."""

import io
import re
from pathlib import Path
from zipfile import ZipFile

import pyarrow as pa

_CODECS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
COMPRESSED_SUFFIXES = (*_CODECS_BY_SUFFIX, ".zip")
_ZIP_CONTAINER_SUFFIXES = (".zip", ".xlsx", ".xlsm", ".ods")
_IGNORED_MEMBER_PATTERN = r"/$|(^|/)(\.|__MACOSX)"  # directories and hidden files
# A file may expand to the larger of these two limits.
_SIZE_LIMIT_BYTES = 2**28
_COMPRESSION_RATIO_LIMIT = 100
_CHUNK_BYTES = 2**20


def read_decompressed(path: Path) -> tuple[bytes, str]:
    """Return the content and the lower-case suffix of the file that ``path`` is or contains."""
    max_bytes = max(_SIZE_LIMIT_BYTES, _COMPRESSION_RATIO_LIMIT * path.stat().st_size)
    return _decompress_recursively(path, path.read_bytes(), max_bytes)


def _decompress_recursively(path: Path, content: bytes, max_bytes: int) -> tuple[bytes, str]:
    suffix = path.suffix.lower()
    _check_expanded_size(content, suffix, max_bytes)
    if suffix in _CODECS_BY_SUFFIX:
        stream = pa.input_stream(pa.py_buffer(content), _CODECS_BY_SUFFIX[suffix])
        # Read just past the limit, so that the next size check fails if there is more.
        chunk_count = max_bytes // _CHUNK_BYTES + 1
        content = b"".join(stream.read(_CHUNK_BYTES) for _ in range(chunk_count))
        return _decompress_recursively(path.with_suffix(""), content, max_bytes)
    if suffix == ".zip":
        member_name, content = _extract_only_member(content)
        return _decompress_recursively(Path(member_name), content, max_bytes)
    return content, suffix


def _check_expanded_size(content: bytes, suffix: str, max_bytes: int) -> None:
    byte_count = len(content)
    if suffix in _ZIP_CONTAINER_SUFFIXES:
        members = ZipFile(io.BytesIO(content)).infolist()
        byte_count = max(byte_count, sum(member.file_size for member in members))
    if byte_count > max_bytes:
        raise ValueError(f"It expands to over {max_bytes:,} bytes. Pass an uncompressed table.")


def _extract_only_member(content: bytes) -> tuple[str, bytes]:
    """Return the name and the content of the single file in a zip archive."""
    archive = ZipFile(io.BytesIO(content))
    names = [name for name in archive.namelist() if not re.search(_IGNORED_MEMBER_PATTERN, name)]
    if len(names) != 1:
        raise ValueError(f"It holds {len(names)} files. Extract the one to read.")
    return names[0], archive.read(names[0])
