"""One corpus, saved in the ways that people save it, gives the same tokens. A broken file is named."""

import bz2
import csv
import gzip
import io
import json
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
from skimlm.data.sources import open_corpus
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
    "utf16.txt": ("hello".encode("utf-16"), r"data\.encoding"),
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
