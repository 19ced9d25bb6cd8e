"""One corpus, saved in the ways that people save it, gives the same tokens. A broken file is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from skimlm.data import documents
from skimlm.data.config import Source
from skimlm.data.sources import open_corpora
from skimlm.errors import UserError

TEXTS = [
    'She said "hi", twice; then\nleft.',
    "NA",
    "007",
    "null",
    "2024-01-02",
    "naïve 漢字 🙂",
    "<|endoftext|>",
    "a\tb|c",
]
DEFAULTS = dict(source="files", name=None, split="train", column="text", format=None, encoding="utf-8", quoted=True)
DEFAULTS |= dict(min_document_chars=0, validation=None, validation_chars=1000)


def source(path, **settings):
    return Source(**DEFAULTS | {"path": str(path)} | settings)


def open_corpus(source):
    return open_corpora(source)[0]


def read(path, counts=None, **settings):
    found = documents.documents(open_corpus(source(path, **settings)).texts(), 0, counts or documents.Counts())
    return [first + "".join(rest) for first, rest in found]


def jsonl(texts=TEXTS, key="text", **options):
    return "".join(json.dumps({"id": i, key: text}, **options) + "\n" for i, text in enumerate(texts))


def table(header=("id", "text"), texts=TEXTS, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | options).writerows(
        [header, *([i, x][-len(header) :] for i, x in enumerate(texts))]
    )
    return out.getvalue()


def arrow(write):
    sink = pa.BufferOutputStream()
    write(pa.table({"id": range(len(TEXTS) + 1), "Text": [*TEXTS, None]}), sink)
    return sink.getvalue().to_pybytes()


def arrow_stream(data, sink):
    with pa.ipc.new_stream(sink, data.schema) as writer:
        writer.write(data)


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


FRAME = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS})
GAPS = [None, *TEXTS[:3], "", "  \n", *TEXTS[3:]]
SAVED = {
    "plain.jsonl": jsonl(),
    "unescaped.ndjson": jsonl(ensure_ascii=False),
    "bom crlf.jsonl": "\ufeff" + jsonl().replace("\n", "\r\n"),
    "blank rows.jsonl": "\n" + jsonl().replace("\n", "\n \n"),
    "no last newline.jsonl": jsonl().rstrip(),
    "gaps.jsonl": jsonl(GAPS),
    "crlf inside.jsonl": jsonl([text.replace("\n", "\r\n") for text in TEXTS]),
    "late key.jsonl": '{"id": 1}\n' + jsonl() + '{"other": [1], "text": NaN}\n',
    "bare strings.jsonl": "".join(json.dumps(text) + "\n" for text in TEXTS),
    "CAPITAL [1] (copy).JSONL": jsonl(key="Text"),
    "lines.json": jsonl(),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "columns.json": json.dumps({"text": TEXTS}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("records", "index", "split", "table")},
    "pandas.json": FRAME.to_json(),
    "zipped.jsonl.gz": gzip.compress(jsonl().encode()),
    "two members.json.GZ": gzip.compress(jsonl(TEXTS[:3]).encode()) + gzip.compress(jsonl(TEXTS[3:]).encode()),
    "zipped.jsonl.zst": zstd(jsonl()),
    "zipped.csv.bz2": bz2.compress(table().encode()),
    "zipped.jsonl.xz": lzma.compress(jsonl().encode()),
    "zipped.parquet.xz": lzma.compress(arrow(parquet.write_table)),
    "powershell.jsonl": jsonl(ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "big-endian.csv.gz": gzip.compress(("\ufeff" + table()).encode("utf-16-be")),
    "plain.csv": table(),
    "excel.CSV": "\ufeff" + table(("ID", "Text"), delimiter=";").replace("\n", "\r\n"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "My corpus\nExported 2024-01-02,\n\n" + table(),
    "gaps.csv": "\n,\n" + table(texts=GAPS) + ",\n\n",
    "all quoted.csv": table(("id", " text "), quoting=csv.QUOTE_ALL),
    "one column.csv": table(("text",)),
    "one column, semicolons.csv": table(("text",), delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "pandas.csv": FRAME.to_csv(),
    "plain.tsv": table(delimiter="\t"),
    "plain.parquet": arrow(parquet.write_table),
    "[2] zipped.parquet.gz": gzip.compress(arrow(parquet.write_table)),
    "file.feather": arrow(feather.write_feather),
    "stream.arrow": arrow(arrow_stream),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name):
    assert read(save(tmp_path / "in [a] folder" / name, SAVED[name])) == TEXTS


def test_a_folder_a_pattern_and_a_list_of_text_files(tmp_path):
    folder = tmp_path / "books [2024]"
    for i, (text, suffix) in enumerate(
        zip(TEXTS, [".txt", ".MD", ".py", "", ".rst", ".txt.gz", ".c", ".txt"], strict=True)
    ):
        content = ("\ufeff" + text.replace("\n", "\r\n")).encode()
        save(folder / f"part {i // 4}" / f"{i}{suffix}", gzip.compress(content) if suffix.endswith("gz") else content)
    for junk in (".DS_Store", ".git/config", "__pycache__/a.pyc", "cover.png"):
        save(folder / junk, b"\0\xff")
    (folder / "part 0" / "loop").symlink_to(folder)
    assert read(folder) == read(folder / "part*") == TEXTS
    assert open_corpus(source(folder)).notes[0].startswith("skipped files of unknown kinds (1 .png)")
    listed = Source(**DEFAULTS | {"path": [str(folder / "part 1"), str(folder / "part 0" / "*.txt")]})
    assert len(list(open_corpus(listed).texts())) == 5


@pytest.mark.parametrize("with_splits", [False, True])
def test_save_to_disk(tmp_path, with_splits):
    import datasets

    data = datasets.Dataset.from_dict({"Text": GAPS})
    (datasets.DatasetDict(test=data.select([1]), train=data) if with_splits else data).save_to_disk(tmp_path / "x")
    assert read((tmp_path / "x").rename(tmp_path / "saved [1]")) == TEXTS
    if with_splits:
        with pytest.raises(UserError, match=r"no split 'dev', only \['test', 'train'\]: set data.split"):
            read(tmp_path / "saved [1]", split="dev")


def test_settings_that_read_other_files(tmp_path):
    assert read(save(tmp_path / "a.txt", "café".encode("cp1252")), encoding="cp1252") == ["café"]
    assert read(save(tmp_path / "a.csv", table().encode("utf-16")), encoding="utf-16") == TEXTS
    assert read(save(tmp_path / "a.dat", jsonl(key="body")), format="jsonl", column="body") == TEXTS
    assert read(save(tmp_path / "a.tsv", 'id\ttext\n1\t"Hi," she said\n'), quoted=False) == ['"Hi," she said']
    assert read(save(tmp_path / "a.jsonl", '{"text": 1.50}\n')) == ["1.50"]
    assert read(save(tmp_path / "long.csv", table(texts=["x" * 200_000]))) == ["x" * 200_000]


def test_empty_documents_are_counted(tmp_path):
    read(save(tmp_path / "a.jsonl", jsonl(GAPS)), counts := documents.Counts())
    assert (counts.documents, counts.empty) == (11, 3)


TITLED = json.dumps({"text": "An export", "data": [{"text": text} for text in TEXTS]})
NESTED = "".join(json.dumps({"doc": {"text": text, "id": 1}}) + "\n" for text in TEXTS)
NOISE = random.Random(0).randbytes(20_000).hex()
BROKEN = {
    "other column.jsonl": (jsonl(key="body"), r"no column 'text', only \['id', 'body'\].*data\.column"),
    "other column.csv": (table(("id", "body"), delimiter=";"), r"only \['id', 'body'\].*data\.column"),
    "text as a value.csv": ("kind,body\ntext,hello\ntext,again\n", r"only \['kind', 'body'\]"),
    "twice.csv": ("text,text\na,b\n", "several columns"),
    "nested.jsonl": ('{"text": ["a"]}\n', "line 1, holds a list"),
    "bad line.jsonl": ('{"text": "a"}\n\n{"text": "b\n', "line 3, is not JSON"),
    "cut.json": ('[\n{"text": "a"},\n{"te', "line 3, is not JSON"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}\n', "line 1, escapes half"),
    "extra field.csv": ("id,text\n1,a\n2,b,c\n", "line 3, .*3 fields under a header of 2"),
    "open quote.csv": ('id,text\n1,"a\n2,b\n', "line 2, .*data.quoted"),
    "latin.txt": ("café au lait".encode("cp1252"), r"not utf-8 .*data\.encoding"),
    "cut.txt.xz": (lzma.compress(NOISE.encode())[:-900], "cut short"),
    "no xz.jsonl.xz": (jsonl(), "misnamed"),
    "part-00000": (jsonl(), r"starts like JSON Lines.*data\.format"),
    "part.dat": (jsonl(), r"starts like JSON Lines.*data\.format"),
    "titled.json": (TITLED, r"data\.column=data\.text"),
    "text inside.jsonl": (NESTED, r"only \['doc.text', 'doc.id'\]"),
    "corpus.zip": (b"PK\3\4\0\xff", "unpack it"),
    "corpus.tar.gz": (gzip.compress(bytes(1024)), "unpack it"),
    "utf16 without a bom.txt": ("hello".encode("utf-16-le"), r"NUL bytes.*data\.encoding"),
    "cut.txt.gz": (gzip.compress(NOISE.encode())[:-900], "cut short"),
    "cut.jsonl.zst": (zstd(jsonl([NOISE]))[:-900], "cut short"),
    "cut.parquet": (SAVED["plain.parquet"][:-20], "cut short"),
    "cut.arrow": (SAVED["stream.arrow"][:-60], "cut short"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=message) as caught:
        read(save(tmp_path / name, content))
    assert name in str(caught.value)


def test_the_advice_for_an_ambiguous_file_reads_it(tmp_path):
    assert read(save(tmp_path / "a.json", TITLED), column="data.text") == TEXTS
    assert read(save(tmp_path / "part-00000", jsonl()), format="jsonl") == TEXTS
    assert read(tmp_path / "part-00000", format="text") == [jsonl()]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.feather", "saved"])
def test_a_nested_column(tmp_path, name):
    import datasets

    records, path = [{"doc": {"text": text, "id": "1"}} for text in TEXTS], tmp_path / name
    {
        "a.jsonl": lambda: save(path, NESTED),
        "a.json": lambda: save(path, json.dumps(records)),
        "a.parquet": lambda: parquet.write_table(pa.Table.from_pylist([*records, {"doc": None}]), path),
        "a.feather": lambda: feather.write_feather(pa.Table.from_pylist(records), path),
        "saved": lambda: datasets.Dataset.from_list(records).save_to_disk(path),
    }[name]()
    assert read(path, column="doc.text") == TEXTS
    with pytest.raises(UserError, match=r"no column 'doc.body'.*'doc.text'"):
        read(path, column="doc.body")
    with pytest.raises(UserError, match=r"as in data\.column=doc\.text"):
        read(path, column="doc")


def test_a_source_tree_skips_its_binaries_and_reads_its_json_as_text(tmp_path):
    texts = {
        "a.js": "let a;",
        "package.json": '{"name": "x", "contributors": [{"name": "y"}]}',
        "tsconfig.json": "// a",
    }
    for name, content in (texts | {"bin/tool": b"\x7fELF\0\0", "clip.ts": b"G@\0\x10"}).items():
        save(tmp_path / name, content)
    save(tmp_path / "z.ps1", "dir é".encode("utf-16"))
    for path, settings in ((tmp_path, {}), (tmp_path / "**", {}), (tmp_path, {"format": "text"})):
        assert read(path, **settings) == [*texts.values(), "dir é"]
        assert open_corpus(source(path, **settings)).notes == ["skipped binary files (2, such as tool)"]


def test_one_file_in_another_encoding_gets_advice_that_spares_the_others(tmp_path):
    save(tmp_path / "a.py", "é"), save(tmp_path / "old.c", "é".encode("latin-1"))
    with pytest.raises(UserError, match=r"old\.c is not utf-8 .*save it as utf-8, or leave it out\. Only if every"):
        read(tmp_path)


def test_a_folder_of_archives_says_to_unpack_them(tmp_path):
    with pytest.raises(UserError, match=r"a\.zip are not read: unpack them$"):
        read(save(tmp_path / "a.zip", b"PK").parent)


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/dev-00000-of-00001.jsonl", "data/eval-00000-of-00001.jsonl"),
        ("training/test_of_time.jsonl", "val/a.jsonl", "testing/a.jsonl"),
        ("wiki.train.jsonl", "wiki.valid.jsonl", "wiki.test.jsonl"),
    ],
)
def test_files_that_are_named_for_splits_are_those_splits(tmp_path, names):
    for name, text in zip(names, "abc", strict=True):
        save(tmp_path / name, jsonl([text]))
    save(tmp_path / "README.md", "About")
    for path in (tmp_path, tmp_path / "**/*.jsonl"):
        assert [list(corpus.texts()) for corpus in open_corpora(source(path))] == [["a"], ["b"]]
    assert list(open_corpora(source(tmp_path, validation=str(tmp_path / names[2])))[1].texts()) == ["c"]
    assert read(tmp_path, split="test") == ["c"] and open_corpora(source(tmp_path, split="validation"))[1] is None
    save(tmp_path / "contest.jsonl", jsonl(["d"]))
    assert sorted(read(tmp_path)) == ["About", *"abcd"]


def test_a_pipe_in_a_folder_is_not_read(tmp_path):
    os.mkfifo(save(tmp_path / "a.txt", "a").with_name("pipe"))
    assert read(tmp_path) == ["a"]


@given(st.text("ab 漢\n", max_size=400), st.integers(1, 90))
def test_pieces_depend_on_the_text_alone(text, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PIECE_CHARS", 64)
        whole = list(documents._pieces([text]))
        assert whole == list(documents._pieces(text[i : i + step] for i in range(0, len(text), step)))
    assert "".join(whole) == text and all(0 < len(piece) <= 64 for piece in whole)
