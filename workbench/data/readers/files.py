"""What every reader does with a file: find it, weigh it, recognise it and decode it."""

import codecs
import os
import re
from collections.abc import Collection
from pathlib import Path

PathLike = str | os.PathLike[str]
HDF5, SQLITE = b"\x89HDF\r\n\x1a\n", b"SQLite format 3\x00"
_FOREIGN = {
    b"PK\x03\x04": "an Excel workbook or a zip archive; save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"\x5d\x00\x00": "compressed with LZMA; unpack it first (xz -d)",
    b"BZh91AY": "compressed with bzip2; unpack it first",
    b"PAR1\x15": "a Parquet file; use from_dataframe(pd.read_parquet(path), ...)",
    b"%PDF-": "a PDF document; export the data as CSV",
    b"\x93NUMPY": "a NumPy file; load it and use from_clients",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
    HDF5: "an HDF5 file; use from_tff",
    SQLITE: "an SQLite database; use from_tff",
}
_BOMS = {  # UTF-32's mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def existing(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of a file or folder, not a {type(path).__name__}.")
    found = Path(path).expanduser()
    if not (found.is_file() or found.is_dir()):
        raise FileNotFoundError(f"There is no file or folder {str(found.absolute())!r}.")
    return found


def files_in(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or a folder's data files in order of name."""
    if path.is_file():
        return [path]
    entries = [p for p in sorted(path.iterdir()) if not p.name.startswith((".", "~$"))]
    notes = ("readme", "license", "licence")
    files = [p for p in entries if p.is_file() and p.stem.lower() not in notes]
    found = [p for p in files if p.suffix.lower() in suffixes]
    if not found:
        folders = [p.name for p in entries if p.is_dir()]
        hint = f" Name one of its folders: {', '.join(folders[:8])}." if folders else ""
        raise FileNotFoundError(f"The folder {path} holds no {' or '.join(suffixes)} file.{hint}")
    for file in files:  # Passing over a packed file or a workbook could lose a client unseen.
        if file not in found and file.suffix.lower() in (".gz", ".xls", ".xlsx", ".ods"):
            raise ValueError(
                f"{file} lies among the data files but cannot be read. "
                f"Save it as {next(iter(suffixes))}, or move it out of the folder."
            )
    return found


def check_size(what: object, size: int, limit: int, cure: str) -> None:
    if size > limit:
        raise ValueError(
            f"{what} takes {size / 2**20:,.0f} MiB, above the limit of {limit / 2**20:,.0f} MiB. "
            f"{cure}"
        )


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(100)


def refuse_foreign(path: Path) -> None:
    """Names the format of a file that is empty or is plainly something else."""
    head = first_bytes(path)
    if not head:
        raise ValueError(f"{path.name} is empty.")
    for magic, description in _FOREIGN.items():
        if head.startswith(magic):
            raise ValueError(f"{path.name} is {description}.")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text, with "\\n" for every kind of line end."""
    refuse_foreign(path)
    raw = path.read_bytes()
    chosen = encoding or _encoding_of(raw)
    try:
        text = raw.decode(chosen).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path.name} is not {chosen} text at line {line}: it is cut short, mixes encodings "
            "or has another one. Save it as UTF-8, or for a table pass encoding=."
        ) from None
    if "\x00" in text:
        raise ValueError(f"{path.name} holds zero bytes, so it is damaged or is not a text file.")
    return re.sub(r"\r+\n?", "\n", text)


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in _BOMS.items():
        if raw.startswith(mark):
            return encoding
    even, odd = raw[0:400:2], raw[1:400:2]
    if max(even.count(0), odd.count(0)) > len(even) / 2:
        return "utf-16-be" if even.count(0) > odd.count(0) else "utf-16-le"
    # Windows-1252 text hardly ever holds a valid UTF-8 sequence beyond ASCII.
    return "cp1252" if not raw.isascii() and raw.decode(errors="ignore").isascii() else "utf-8"
