"""`data=hub` against a mock of the hub on loopback."""

import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pytest
from pyarrow import parquet

from skimlm.data.mixture import Mixture
from skimlm.data.tokenizer import ByteTokenizer
from tests.helpers import compose, metrics, prose, refusal, succeeds, train, write_corpus
from tests.test_resume import stopped

README = """---
configs:
- config_name: quiet
  data_files:
  - {split: train, path: "quiet/train-*"}
  - {split: validation, path: "quiet/validation-*"}
- config_name: loud
  data_files:
  - {split: train, path: "loud/train-*"}
---
"""


def shard(texts):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table({"text": texts, "id": range(len(texts))}), sink)
    return sink.getvalue().to_pybytes()


FILES = {"README.md": README.encode(), "quiet/validation-0.parquet": shard(["held out on the hub"])}
FILES |= {f"quiet/train-{i}.parquet": shard([prose(40, 1000 * i + j) for j in range(300)]) for i in range(8)}
FILES["loud/train-0.parquet"] = shard([prose(40, j).upper() for j in range(300)])
SHA = "a" * 40


class Hub(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "ETag": f'"{hash(body)}"',
            "X-Repo-Commit": SHA,
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        entries = [{"type": "file", "path": name, "size": len(body), "oid": SHA} for name, body in FILES.items()]
        entries += [{"type": "directory", "path": name, "oid": SHA} for name in ("quiet", "loud")]
        if "/mock/missing" in path:
            self.reply(404, X_Error_Code="RepoNotFound")
        elif "/mock/gated" in path and "/resolve/" in path:
            self.reply(401, X_Error_Code="GatedRepo")
        elif "/resolve/" in path:
            self.send_file(path.split("/resolve/")[1].partition("/")[2])
        elif "/tree/" in path:
            folder = path.split("/tree/")[1].partition("/")[2]
            below = [
                x
                for x in entries
                if x["path"].rpartition("/")[0] == folder or (not folder and "recursive=true" in self.path.lower())
            ]
            self.reply(200, below) if below else self.reply(404, X_Error_Code="EntryNotFound")
        elif "/paths-info/" in path:
            self.reply(200, [])
        else:
            self.reply(200, {"id": "mock/texts", "sha": SHA, "siblings": [{"rfilename": name} for name in FILES]})

    do_HEAD = do_POST = do_GET

    def send_file(self, name):
        if name not in FILES:
            return self.reply(404, X_Error_Code="EntryNotFound")
        if self.command == "GET":
            self.server.fetched.add(name)
            if name in self.server.drops:
                self.close_connection = True
                return None
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return self.reply(206 if "Range" in self.headers else 200, FILES[name][int(first) : int(last or 1e9) + 1])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched, server.drops, url = set(), set(), f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    for library in (huggingface_hub.constants, datasets.config):  # this hub is local, so it also serves offline
        monkeypatch.setattr(library, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    monkeypatch.setattr(datasets.config, "STREAMING_READ_MAX_RETRIES", 1)
    monkeypatch.setattr(datasets.config, "STREAMING_READ_RETRY_INTERVAL", 0)
    monkeypatch.setattr(datasets.config, "STREAMING_OPEN_MAX_RETRIES", 1)
    monkeypatch.setattr(datasets.config, "STREAMING_OPEN_RETRY_INTERVAL", 0)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr("skimlm.data.documents.BATCH_CHARS", 5000)
    yield server
    server.shutdown()
    server.server_close()


QUIET = "data=hub", "data.path=mock/texts", "data.name=quiet", "data.validation_chars=1500"


@pytest.mark.slow
def test_a_run_downloads_only_what_it_needs_and_resumes_offline(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("skimlm.data.sources.SURVEYED_SHARDS", 2)
    assert "4,801 training" in train(tmp_path / "run", *QUIET)
    assert hub.fetched == {"README.md", "quiet/train-0.parquet", "quiet/train-4.parquet"}
    hub.drops, hub.fetched = set(FILES), set()
    longer = "trainer.max_steps=12", "data.max_tokens=4801"
    assert "REPEATS" in succeeds("train", f"resume={tmp_path / 'run'}", *longer)
    assert "1,000 training" in train(tmp_path / "smaller", *QUIET, "data.max_tokens=1000")
    assert not hub.fetched and len(metrics(tmp_path / "run")) == 12


@pytest.mark.slow
def test_validation_text_comes_from_across_the_shards(hub, tmp_path):
    train(tmp_path / "run", *QUIET, "data.validation_chars=4000")
    shard_of = {prose(40, 1000 * i + j): i for i in range(8) for j in range(300)}
    assert len({shard_of[text] for text in (tmp_path / "run/validation.txt").read_text().split("\n\n")}) >= 7


@pytest.mark.slow
def test_an_extended_run_goes_on_into_fresh_text(hub, tmp_path, monkeypatch):
    seen, sample = {}, Mixture.sample

    def noting(self, seed, index):
        earlier = {i: sample(self, seed, i).tokens.tobytes() for i in range(index + 1)}
        assert all(seen.setdefault(i, tokens) == tokens for i, tokens in earlier.items())
        return sample(self, seed, index)

    monkeypatch.setattr(Mixture, "sample", noting)
    train(tmp_path / "run", *QUIET)
    stopped(9, signal.SIGTERM, f"resume={tmp_path / 'run'}", "trainer.max_steps=12")
    assert "REPEATS" not in succeeds("train", f"resume={tmp_path / 'run'}")
    succeeds("train", f"resume={tmp_path / 'run'}", "trainer.max_steps=15", "data.max_tokens=20000")
    assert len(set(seen.values())) == len(seen) == 15 * 4
    assert "data.max_tokens" in refusal(
        "train", f"resume={tmp_path / 'run'}", "trainer.max_steps=16", "data.max_tokens=9000"
    )


def test_a_local_data_set_is_known_by_its_files_and_not_its_relative_name(tmp_path, monkeypatch):
    for index, folder in enumerate(["a", "b", "b"]):
        (tmp_path / folder / "ds").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        write_corpus(Path("ds/train.jsonl"), [f"{index} {prose(40, i)}" for i in range(100)])
        assert set(
            re.findall(
                r"\d", "".join(Mixture(compose("data=hub", "data.path=ds").data, ByteTokenizer()).validation_texts)
            )
        ) == {str(index)}


@pytest.mark.slow
def test_configs_and_splits(hub, tmp_path):
    train(tmp_path / "a", *QUIET, "data.validation=validation")
    train(tmp_path / "b", *QUIET, "data.name=loud")
    assert (tmp_path / "a/validation.txt").read_text() == "held out on the hub"
    assert (tmp_path / "b/validation.txt").read_text().isupper()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.name=null", "set data.name"),
        ("data.name=other", "'quiet', 'loud'"),
        ("data.split=test", "set data.split"),
        ("data.column=body", "only ['text', 'id']"),
        ("data.path=mock/missing", "check its spelling"),
        ("data.path=mock/gated", "hf auth login"),
    ],
)
def test_what_the_hub_refuses_is_explained(hub, change, message):
    assert message in refusal("prepare", *QUIET, change)


@pytest.mark.slow
def test_a_dropped_connection_keeps_the_tokens_and_a_rerun_completes_them(hub, tmp_path, monkeypatch):
    def stored():
        return next((tmp_path / "cache").glob("stores/*/train.bin")).read_bytes()

    monkeypatch.setattr("skimlm.data.sources.SURVEYED_SHARDS", 2)
    hub.drops = {"quiet/train-3.parquet"}
    assert "run the command again" in refusal("prepare", *QUIET, "data.max_tokens=1e6")
    part, hub.drops = stored(), set()
    assert "2,400 documents" in succeeds("prepare", *QUIET, "data.max_tokens=1e6")
    whole = stored()
    (tmp_path / "cache").rename(tmp_path / "first")
    succeeds("prepare", *QUIET, "data.max_tokens=1e6")
    assert len(part) > 100_000 and whole.startswith(part) and whole == stored()
