"""File reading: decompression, size limits, refusal of unsupported formats, and text decoding."""

import math
import os
import re
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from kgrl.data.limits import check_size
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError, format_suggestion

FilePath = str | os.PathLike[str]

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DOCUMENT_SUFFIXES = {".parquet", ".xlsx", ".xls", ".ods", ".json", ".jsonld", ".ttl", ".n3", ".trig"}
_DOCUMENT_SUFFIXES |= {".rdf", ".owl", ".xml"}
"""The formats in which a line is not a record, so that neither the number nor the length of lines is limited."""
_RECORD_ENDS = (b".\n", b"}\n", b"]\n", b"},", b"],")  # In Turtle and JSON.
_CHUNK_BYTES = 16_000_000
_MAX_BUFFERED_BYTES = 256_000_000
_EXPORT_HINT = "which kgrl does not read. Export its edges as CSV, with the columns head, relation and tail"
_UNSUPPORTED_SIGNATURES = {
    rb"\x1f\x8b": "is compressed with gzip, but its name does not say so. Add .gz to the name",
    rb"BZh\d1AY&SY": "is compressed with bzip2, but its name does not say so. Add .bz2 to the name",
    rb"\xfd7zXZ": "is compressed with xz, but its name does not say so. Add .xz to the name",
    rb"\x28\xb5\x2f\xfd": "is compressed with Zstandard, but its name does not say so. Add .zst to the name",
    rb".{257}ustar *\0|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "is a tar, 7z, RAR or LZ4 archive. Extract it",
    rb"SQLite format 3\0": f"is an SQLite database, {_EXPORT_HINT}",
    rb"ARROW1\0|Obj\x01|\x89HDF|\x93NUMPY|\x80[\2-\5]": f"is Arrow, Avro, HDF5, NumPy or pickle data, {_EXPORT_HINT}",
    rb"[^\w<]*(<[?!].*?)?<(graphml|gexf)[\s>]": f"is GraphML or GEXF, {_EXPORT_HINT}",
    rb'(Creator ".*?)?graph\s+\[\s|\*[Vv]ertices \d': f"is GML or Pajek, {_EXPORT_HINT}",
    rb'(strict )?(di)?graph [\w" ]*\{': f"is DOT, {_EXPORT_HINT}",
    rb"(?i)\s*<(!doctype html|html[ >])": "is a web page. Download the data file itself",
}


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` that precedes any compression suffix."""
    return Path(path.stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.name).suffix.lower()


def decode_text(source: InputFile, content: bytes) -> str:
    """Decode `content` as UTF-8, UTF-16 or Windows-1252, and convert CRLF and CR line endings to LF."""
    # charset_normalizer's scores are designed for prose. On ids they reject valid files and rank Windows-1252 above
    # valid UTF-8, so they are disabled and the order of _ENCODINGS decides.
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = next((m for encoding in _ENCODINGS for m in matches if encoding in m.could_be_from_charset), None)
    if match is None:
        raise KgrlError(f"{source.name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    text = str(match)
    if (offset := text.find("\0")) >= 0:
        hint = "Remove it or, if the file is binary or UTF-16 without a byte order mark, save it as UTF-8 text."
        raise source.make_error(f"it contains a NUL character. {hint}", text.count("\n", 0, offset) + 1)
    if match.encoding == "cp1252":
        source.warn_inferred("it is not UTF-8, and is read as Windows-1252. If characters are wrong, save it as UTF-8.")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Concatenated files keep their byte order marks.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n") if "\ufeff" in text else text


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed as its suffix says. The size limits apply before and after."""
    try:
        check_size(str(path), "bytes", path.stat().st_size)
        with _open_file(path) as stream:
            content = _read_within_limits(path, stream)
    except FileNotFoundError:
        sibling_names = [sibling.name for sibling in path.parent.glob("*")]
        raise KgrlError(f'No file or directory "{path}".{format_suggestion(path.name, sibling_names)}') from None
    except IsADirectoryError:
        raise KgrlError(f"{path} is a directory, but a file is required. Pass a file in it.") from None
    except KgrlError, MemoryError:
        raise
    except Exception as error:  # Each codec has its own exception types.
        if isinstance(error, OSError) and error.strerror:
            raise KgrlError(f"Cannot read {path}: {error.strerror}.") from None
        cause = f"{path} is a corrupt or incomplete {path.suffix} file ({error})."
        raise KgrlError(f"{cause} Download it again or, if it is not compressed, remove that suffix.") from None
    for signature, message in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, content[:1000], re.DOTALL):
            raise KgrlError(f"{path} {message}.")
    return content


def _open_file(path: Path) -> IO[bytes]:
    if path.suffix.lower() not in COMPRESSION_SUFFIXES:
        return path.open("rb")
    from fsspec.implementations.local import LocalFileSystem  # Unlike `fsspec.open`, it never treats a name as a URL.

    return LocalFileSystem().open(path.absolute(), "rb", compression="infer")


def _read_within_limits(path: Path, stream: IO[bytes]) -> bytes:
    """Return the content of `stream`. A large one is measured first, so that refusing it takes little memory."""
    has_record_lines = get_suffix(path) not in _DOCUMENT_SUFFIXES
    chunks = []
    byte_count = 0
    line_count = 0
    record_count = 0
    while chunk := stream.read(_CHUNK_BYTES):
        byte_count += len(chunk)
        check_size(str(path), "bytes", byte_count)
        if has_record_lines:
            chunk_line_count = chunk.count(b"\n") or chunk.count(b"\r")
            if not chunk_line_count and len(chunk) == _CHUNK_BYTES:
                cause = f"{path}, line {line_count + 1}: this line has more than {_CHUNK_BYTES:,} bytes."
                raise KgrlError(f"{cause} Give one fact per line.")
            line_count += chunk_line_count
            check_size(str(path), "lines", line_count)
        else:
            record_count += sum(map(chunk.count, _RECORD_ENDS))
            check_size(str(path), "facts", record_count)
        if byte_count <= _MAX_BUFFERED_BYTES or not path.is_file():  # A pipe cannot be read twice.
            chunks.append(chunk)
    if sum(map(len, chunks)) == byte_count:
        return b"".join(chunks)
    chunks.clear()
    stream.seek(0)
    return stream.read()
