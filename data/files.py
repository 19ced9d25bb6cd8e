"""Which files a path, a folder or a pattern stands for."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from skimlm.data.config import Source
from skimlm.data.formats import format_of, is_archive, is_binary
from skimlm.errors import UserError
from skimlm.system.run_files import is_run_output

NOT_CONTENT = {"__pycache__", "__MACOSX"}
# The words and the separators around them are those of `datasets`.
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
ABOUT_A_DATA_SET = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|config\.json", re.IGNORECASE)


@dataclass
class Found:
    files: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)  # that are named for that split
    notes: list[str] = field(default_factory=list)  # on what was left out


def find_files(patterns: list[str], source: Source, setting: str, split: str) -> Found:
    """A file that is named is always read. Among those that a folder or a pattern brings, some are left out."""
    found = Found()
    for pattern in patterns:
        root, matches = expand(pattern, setting)
        if root.is_file():
            found.files.append(root)
            continue
        files, notes = _sift(root, matches, source)
        by_split = _by_split(root, files)
        if by_split and split not in by_split:
            raise UserError(f"{setting}={pattern} has no split {split!r}, only {list(by_split)}: name its files")
        if by_split:
            files = by_split.pop(split)
            found.validation += by_split.get("validation", [])
            notes.append(f"the files are named for splits, so only {split} is read here, not {' or '.join(by_split)}")
        found.files += files
        found.notes += notes
    if not found.files:
        raise UserError("; ".join([f"{setting}={','.join(patterns)} holds no text files", *found.notes]))
    found.files = list(dict.fromkeys(found.files))
    return found


def expand(pattern: str, setting: str) -> tuple[Path, list[Path]]:
    """The part of a pattern that exists, and its matches. Brackets in a name that exists are not a pattern."""
    root = next(folder for folder in (Path(pattern), *Path(pattern).parents) if folder.exists())
    names = ["."] if root == Path(pattern) else glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    if not names:
        raise UserError(f"{setting}={pattern} matches no file: check its spelling")
    return root, sorted(root / name for name in names)


def _sift(root: Path, matches: list[Path], source: Source) -> tuple[list[Path], list[str]]:
    # With whether it is a match itself, which is read whatever its suffix.
    candidates = {file: False for match in matches if match.is_dir() for file in walk(match, NOT_CONTENT)}
    candidates |= {match: True for match in matches if not match.is_dir()}
    files = []
    unknown = list[Path]()
    binaries = list[Path]()
    outputs = 0
    for file in sorted(candidates):
        if is_run_output(file, root):
            outputs += 1
        elif is_saved_dataset(file):
            files.append(file)
        elif not (candidates[file] or source.format or format_of(file)):
            unknown.append(file)
        elif is_binary(file, source):
            binaries.append(file)
        else:
            files.append(file)
    notes = []
    if archives := [file for file in (*unknown, *binaries) if is_archive(file)]:
        notes.append(f"archives such as {archives[0].name} are not read: unpack them")
    if suffixes := Counter(file.suffix for file in unknown if not is_archive(file)):
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in suffixes.most_common())
        notes.append(f"skipped files of unknown kinds ({kinds}): a pattern or data.format=text reads them")
    if binaries:
        notes.append(f"skipped binary files ({len(binaries)}, such as {binaries[0].name})")
    if outputs:
        notes.append(f"skipped files that runs wrote ({outputs})")
    return files, notes


def _by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Empty unless every data file is named for a split, and there are several splits."""
    by_split: dict[str, list[Path]] = {}
    for file in (file for file in files if not ABOUT_A_DATA_SET.fullmatch(file.name)):
        named = (
            split
            for part in file.relative_to(root).parts
            for split, words in SPLIT_WORDS.items()
            if re.search(rf"(^|[-._ \d])({words})([-._ \d]|$)", part, re.IGNORECASE)
        )
        if (split := next(named, None)) is None:
            return {}
        by_split.setdefault(split, []).append(file)
    return by_split if len(by_split) > 1 else {}


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def walk(folder: Path, ignored: set[str]) -> Iterator[Path]:
    """Files, and folders that `save_to_disk` wrote, in name order. Hidden ones are not content."""
    if is_saved_dataset(folder):
        yield folder
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name in ignored:
            continue
        if entry.is_file() or not entry.exists():  # a broken link is reported when it is read
            yield entry
        elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):  # or a link to a parent loops
            yield from walk(entry, ignored)
