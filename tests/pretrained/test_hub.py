"""Finding a model's files, against a small hub on this machine."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from pretrained import cases
from small_jobs import cli, refusal

import singax
from singax.prepare.warm_start import initial_weights
from singax.pretrained.hub import Repository, name_or_folder
from singax.pretrained.model import Model
from singax.pretrained.weights import Weights

FIRST, SECOND = "1" * 40, "2" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self, send=False):
        hub = self.server
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.branches.get(revision, revision)
        path, content = hub.folder / commit / name, b""
        status, headers = 200, {"X-Repo-Commit": commit}
        if hub.down:
            status, headers = 503, {}
        elif repository == "us/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif repository != "us/model":
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif not (hub.folder / commit).is_dir():
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not path.is_file():
            status, headers = 404, {} if hub.mirror else headers | {"X-Error-Code": "EntryNotFound"}
        else:
            content = path.read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        hub.requests.append((self.command, name))
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content if send else b"")

    def do_GET(self):
        self.do_HEAD(send=True)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with `us/model`, whose first commit is GPT-2 and whose second is Llama."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.branches = tmp_path / "hub", {"main": FIRST, "next": SECOND}
    server.requests, server.down, server.mirror = [], False, False
    cases.write_model("gpt2", server.folder / FIRST)
    cases.write_model("llama", server.folder / SECOND)
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def read(name, revision=None):
    repository = Repository(name_or_folder(name), revision)
    return repository, Model.read(repository)


@pytest.mark.parametrize("mirror", [False, True])
def test_settings_come_without_weights_and_all_files_from_one_commit(hub, mirror):
    hub.mirror = mirror
    repository, model = read("hf:us/model")
    assert (repository.pinned, model.head) == (f"us/model@{FIRST}", "causal_lm")
    assert [name for method, name in hub.requests if method == "GET"] == ["config.json"]
    hub.branches["main"] = SECOND
    assert "transformer.wte.weight" in Weights(repository).shapes


def test_a_revision_is_resolved_to_its_commit_which_then_needs_no_hub(hub):
    assert read("us/model", "next")[0].pinned == read("us/model@next")[0].pinned
    hub.requests.clear()
    assert read(f"us/model@{SECOND}")[1].architecture == "LlamaForCausalLM"
    assert not hub.requests


def test_a_cached_model_works_after_one_failed_request(hub):
    Weights(read("us/model")[0])
    hub.down, hub.requests = True, []
    assert "transformer.wte.weight" in Weights(read("us/model")[0]).shapes
    assert len(hub.requests) == 1
    assert "cannot be reached" in refusal(read, "us/model@next")


def test_offline_mode_says_which_file_is_not_cached(hub, monkeypatch):
    read("us/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "model.safetensors of us/model@1111" in refusal(Weights, read("us/model")[0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf:us/gated", "gated model"),
        ("hf:us/absent", "there is no model us/absent"),
        ("hf:us/model@old", 'has no revision "old"'),
        ("hf:", "is not the name of a model"),
        ("hf:us/model/more", "is not the name of a model"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_one_error(hub, name, expected):
    result = cli("convert", name, "--out", "out")
    assert result.exit_code == 2 and expected in result.stderr
    assert not Path("out").exists()


def test_init_from_hub_takes_a_revision(hub):
    start = {"hub": "us/model@next", "map": {"embed.weight": "model.embed_tokens.weight"}}
    data = {"train": {"type": "random", "shape": [3], "vocab": 5}}
    net = [{"type": "embed", "vocab": 29, "units": 12}]
    job = singax.load_job({"data": data, "net": net, "train": {"steps": 1, "init_from": start}})
    found = initial_weights(job, singax.compile(job))["embed.weight"]
    np.testing.assert_equal(found, cases.weights("llama")["model.embed_tokens.weight"])


def index_of(shard):
    return json.dumps({"weight_map": {"wte.weight": shard}}).encode()


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": b"PK"}, "pickled weights"),
        ({"config.json": None, "adapter_config.json": b"{}"}, "is an adapter"),
        ({"config.json": None}, "model has no config.json"),
        ({"config.json": b'{\n"n_head": 2,,\n}'}, "model/config.json:2: invalid JSON"),
        ({"config.json": b"[" * 100_000}, "nested too deep"),
        ({"config.json": b"[]"}, "a JSON object"),
        ({"config.json": b"{}"}, "no model_type"),
        ({"model.safetensors": slice(-9)}, "damaged or cut off"),
        ({"model.safetensors": slice(0)}, "damaged or cut off"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({"model.safetensors": None, INDEX: index_of("../a.safetensors")}, "outside its folder"),
        ({"model.safetensors": None, INDEX: index_of("/a.safetensors")}, "outside its folder"),
        ({"model.safetensors": None, INDEX: index_of("a.safetensors")}, "has no a.safetensors"),
        ({"model.safetensors": None, INDEX: b"{}"}, "weight_map is missing"),
    ],
)
def test_a_broken_folder_is_refused(files, expected):
    folder = cases.write_model("gpt2")
    for name, change in files.items():
        if change is None:
            (folder / name).unlink()
        else:
            whole = (folder / name).read_bytes() if isinstance(change, slice) else b""
            (folder / name).write_bytes(whole[change] if whole else change)
    assert expected in refusal(lambda: Weights(read("model")[0]))


def test_a_config_with_a_byte_order_mark_and_crlf_reads_the_same():
    config = cases.write_model("gpt2") / "config.json"
    clean = read("model")[1].texts
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert read("model")[1].texts == clean
