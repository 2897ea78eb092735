"""Models and data come from a server on loopback, once."""

import hashlib
import json
import shutil
import time
from dataclasses import replace
from email.utils import formatdate

import pytest
import requests
import torch
import urllib3
from helpers import CPU, results, write_tiny_model

from app.run.card import BACKBONES
from app.tasks.builtin import SAMPLE_FOLDER
from gpt2 import load_gpt2
from plumbing import download
from plumbing.datasets import PUBLISHED, download_folder
from plumbing.download import cache_home
from plumbing.errors import UserError
from plumbing.files import file_digest
from plumbing.hub import WEIGHTS_SHA256, find_model
from plumbing.pretrained import FILES
from plumbing.tensors import read_tensors, tensor_digest, write_tensors

TRAIN_FILE = "/train_binary_sent.csv"


def digest(model):
    return tensor_digest(model.state_dict())


def redirect(place):
    def reply(handler):
        handler.send_response(302)
        handler.send_header("Location", place)
        handler.end_headers()

    return reply


@pytest.fixture
def tiny_is_gpt2(tiny_folder, monkeypatch):
    sha256 = file_digest(tiny_folder / "model.safetensors")
    monkeypatch.setitem(WEIGHTS_SHA256, "openai-community/gpt2", sha256)


@pytest.fixture
def hub(server, tiny_folder, tiny_is_gpt2, monkeypatch):
    """Publishes the tiny model as GPT-2, and under a name whose checksum is not known."""
    for repository in ("openai-community/gpt2", "some/model"):
        server.files |= {f"/{repository}/resolve/main/{name}": (tiny_folder / name).read_bytes() for name in FILES}
    monkeypatch.setenv("HF_ENDPOINT", f"{server.url}/")
    return server


@pytest.fixture
def publisher(server, monkeypatch):
    """Publishes the sample's SST files as if they were the real ones."""
    files = {}
    for split, (name, _) in PUBLISHED["sst"].files.items():
        server.files[f"/{name}"] = content = (SAMPLE_FOLDER / "sst" / name).read_bytes()
        files[split] = (name, hashlib.sha256(content).hexdigest())
    monkeypatch.setitem(PUBLISHED, "sst", replace(PUBLISHED["sst"], address=f"{server.url}/", files=files))
    return server


def test_a_model_is_downloaded_once_from_hf_endpoint(hub, model):
    assert digest(load_gpt2("gpt2", CPU)) == digest(model)
    assert digest(load_gpt2("openai-community/gpt2", CPU)) == digest(model)
    assert hub.log == [f"/openai-community/gpt2/resolve/main/{name}" for name in FILES]


WEIGHTS = "/some/model/resolve/main/model.safetensors"


def breaking(content, most, ranges, etag='"{}"', heeds_if_range=True):
    """A server that knows ranges, on a line that breaks after so many bytes."""
    etag = etag.format(hashlib.sha256(content).hexdigest())

    def reply(handler):
        is_same = not heeds_if_range or handler.headers.get("If-Range", etag) == etag
        start = int(handler.headers.get("Range", "bytes=0-")[6:-1]) if is_same else 0
        ranges.append(start)
        handler.send_response(416 if start >= len(content) else 206 if start else 200)
        if etag:
            handler.send_header("ETag", etag)
        if 0 < start < len(content):
            handler.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        handler.send_header("Content-Length", str(len(content[start:])))
        handler.end_headers()
        handler.wfile.write(content[start : start + most])

    return reply


def test_a_download_that_breaks_off_goes_on_from_its_last_block_also_in_the_next_command(hub, model):
    content, ranges = hub.files[WEIGHTS], []
    hub.files[WEIGHTS] = breaking(content, most := 2 * download.BLOCK, ranges)
    with pytest.raises(UserError, match="Try again"):
        load_gpt2("some/model", CPU)
    assert not list(cache_home().rglob("model.safetensors"))
    assert digest(load_gpt2("some/model", CPU)) == digest(model)
    assert ranges == list(range(0, len(content), most)) and not list(cache_home().rglob(".model*"))


@pytest.mark.parametrize(
    "server_has",
    [{}, {"heeds_if_range": False}, {"etag": "", "heeds_if_range": False}, {"etag": 'W/"same"'}],
    ids=["If-Range", "an ETag alone", "no ETag", "a weak ETag"],
)
@pytest.mark.parametrize("positions", [1024, 8], ids=["as long", "shorter than what has come"])
def test_a_file_that_changes_between_two_tries_is_fetched_whole(hub, tmp_path, server_has, positions):
    hub.files[WEIGHTS] = breaking(hub.files[WEIGHTS], 2 * download.BLOCK, [], **server_has)
    with pytest.raises(UserError, match="Try again"):
        load_gpt2("some/model", CPU)
    new = (write_tiny_model(tmp_path / "new", seed=1, positions=positions) / "model.safetensors").read_bytes()
    hub.files[WEIGHTS] = breaking(new, len(new), [], **server_has)
    assert find_model("some/model").paths["model.safetensors"].read_bytes() == new


def test_bytes_of_no_known_version_are_not_gone_on_with(hub, model):
    hub.files[WEIGHTS] = breaking(content := hub.files[WEIGHTS], len(content), ranges := [])
    (folder := cache_home() / "models/some/model").mkdir(parents=True)
    (folder / ".model.safetensors.partial").write_bytes(content[:-8] + b"????")
    assert digest(load_gpt2("some/model", CPU)) == digest(model) and ranges == [0]


def test_the_shards_of_a_model_are_all_of_one_commit(hub, tmp_path):
    def publish(seed, shards):
        folder = write_tiny_model(tmp_path / str(seed), seed=seed)
        tensors = read_tensors(folder / "model.safetensors")[0]
        places = {name: f"{'h.0' in name}.safetensors" for name in tensors}
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), encoding="utf-8")
        for shard in sorted(set(places.values()))[:shards]:
            write_tensors(folder / shard, {name: t for name, t in tensors.items() if places[name] == shard}, {})

        def reply(handler):
            handler.send_response(302)
            handler.send_header("X-Repo-Commit", str(seed))
            handler.send_header("Location", "/" + handler.path.rpartition("/")[2])
            handler.end_headers()

        hub.files = {f"/{path.name}": path.read_bytes() for path in folder.iterdir()}
        hub.files |= {f"/some/model/resolve/main{name}": reply for name in hub.files}
        return str(folder)

    publish(1, shards=1)
    with pytest.raises(UserError, match=r"Could not download True\.safetensors"):
        load_gpt2("some/model", CPU)
    new = publish(2, shards=2)
    assert digest(load_gpt2("some/model", CPU)) == digest(load_gpt2(new, CPU))


def test_a_download_needs_nothing_that_an_old_urllib3_lacks(hub, model, monkeypatch):
    start = urllib3.HTTPResponse.__init__

    def as_in_1_26(response, *args, **keywords):
        start(response, *args, **keywords | {"enforce_content_length": False})

    monkeypatch.setattr(urllib3.HTTPResponse, "__init__", as_in_1_26)
    monkeypatch.setattr(urllib3.HTTPResponse, "read1", None, raising=False)
    hub.files[WEIGHTS] = breaking(hub.files[WEIGHTS], 5 * download.BLOCK, [])
    assert digest(load_gpt2("some/model", CPU)) == digest(model)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_another_kind_of_model_is_called_that_and_not_damaged(hub, tmp_path, kind):
    config = json.dumps({"model_type": kind, "hidden_size": 8}).encode()
    hub.files["/some/model/resolve/main/config.json"] = config
    (tmp_path / "config.json").write_bytes(config)
    for place in (str(tmp_path), "some/model"):
        with pytest.raises(UserError, match=f"is not a GPT-2, but a '{kind}'") as refusal:
            load_gpt2(place, CPU)
        assert "again" not in str(refusal.value)


@pytest.mark.parametrize(("scheme", "expected"), [("https", "Bearer secret"), ("http", None)])
def test_the_token_goes_to_the_hub_alone_and_never_in_the_clear(
    teach, hub, publisher, other_server, monkeypatch, scheme, expected
):
    send = requests.adapters.HTTPAdapter.send

    def without_tls(adapter, request, **options):  # the server on loopback has no certificate
        (plain := request.copy()).url = request.url.replace("https:", "http:")
        return send(adapter, plain, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", without_tls)
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("http", scheme))
    monkeypatch.setenv("HF_TOKEN", "secret\n")
    other_server.files["/store"], hub.files[WEIGHTS] = hub.files[WEIGHTS], redirect(f"{other_server.url}/store")
    teach("sst", "--model", "some/model", data=[])
    sent = {(path.startswith("/some/model"), token) for path, token in zip(hub.log, hub.tokens, strict=True)}
    assert sent == {(True, expected), (False, None)} and other_server.tokens == [None]


def test_offline_only_what_is_on_disk_is_used(hub, model, monkeypatch):
    load_gpt2("gpt2", CPU)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert digest(load_gpt2("gpt2", CPU)) == digest(model)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        load_gpt2("some/model", CPU)
    assert len(hub.log) == len(FILES)


def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(hub, monkeypatch, capsys):
    def busy(handler):
        hub.files[WEIGHTS] = content
        handler.send_response(429)
        handler.send_header("Retry-After", "7")
        handler.end_headers()

    content, hub.files[WEIGHTS], pauses = hub.files[WEIGHTS], busy, []
    monkeypatch.setattr(time, "sleep", pauses.append)
    load_gpt2("some/model", CPU)
    assert pauses == [7] and "Trying again in 7 s" in capsys.readouterr().err


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("is_date", [False, True])
def test_a_long_wait_is_left_to_the_user(hub, monkeypatch, status, is_date):
    def busy(handler):
        handler.send_response(status)
        handler.send_header("Retry-After", formatdate(time.time() + 605, usegmt=True) if is_date else "600")
        handler.end_headers()

    hub.files[WEIGHTS] = busy
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it slept"))
    with pytest.raises(UserError, match=rf"\({status}\)\. Try again in \d\d\d seconds"):
        load_gpt2("some/model", CPU)


def test_a_limit_on_requests_is_named_with_the_wait(hub):
    def limited(handler):
        handler.send_response(429)
        handler.send_header("RateLimit", '"resolvers";r=0;t=143')
        handler.end_headers()

    hub.files[WEIGHTS] = limited
    with pytest.raises(UserError, match=r"limits the requests from one address.* Try again in 143 seconds"):
        load_gpt2("some/model", CPU)


def test_data_comes_from_its_second_address_when_the_first_fails(teach, publisher, other_server, monkeypatch):
    assert PUBLISHED["srl"].mirror
    other_server.files, publisher.files = publisher.files, {}
    monkeypatch.setitem(PUBLISHED, "sst", replace(PUBLISHED["sst"], mirror=f"{other_server.url}/"))
    assert results(teach("sst", data=[]))["trained_on"]["sst"]["origin"] == "published"
    assert publisher.log == other_server.log


@pytest.mark.parametrize("prefix", ["_orig_mod.", "_orig_mod.transformer.", "transformer._orig_mod."])
def test_compiled_weights_with_the_output_layer_alone_are_read(model, tmp_path, prefix):
    path = write_tiny_model(tmp_path / "saved", prefix=prefix) / "model.safetensors"
    tensors = read_tensors(path)[0]
    tensors["_orig_mod.lm_head.weight"] = tensors.pop(f"{prefix}wte.weight")
    write_tensors(path, tensors, {})
    assert digest(load_gpt2(str(path.parent), CPU)) == digest(model)


def test_a_pointer_and_a_tokenizer_of_its_own_are_not_called_damaged(tmp_path):
    folder = write_tiny_model(tmp_path / "saved")
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n")
    with pytest.raises(UserError, match="git lfs pull"):
        load_gpt2(str(folder), CPU)
    vocab = json.loads((folder / "vocab.json").read_bytes())
    shifted = {spelling: (token + 1) % len(vocab) for spelling, token in vocab.items()}
    (folder / "vocab.json").write_text(json.dumps(shifted), encoding="utf-8")
    with pytest.raises(UserError, match=r"has the id 0\. .* such a tokenizer\.$"):
        load_gpt2(str(folder), CPU)


def test_weights_in_eight_bits_are_refused_since_their_scales_would_be_lost(tmp_path):
    tensors = read_tensors(path := write_tiny_model(tmp_path / "m") / "model.safetensors")[0]
    write_tensors(path, {name: tensor.to(torch.float8_e4m3fn) for name, tensor in tensors.items()}, {})
    with pytest.raises(UserError, match="weights in 8 bits"):
        load_gpt2(str(path.parent), CPU)


def test_an_index_cannot_name_a_file_elsewhere(hub):
    del hub.files[WEIGHTS]
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": {"wte.weight": "../x.safetensors"}}).encode()
    with pytest.raises(UserError, match="not a list of the safetensors files"):
        load_gpt2("some/model", CPU)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("wrong", [b"", b"<html>Please log in</html>", b'{"error": "busy"}'])
def test_a_wrong_file_of_a_model_never_enters_the_cache(hub, model, name, wrong):
    right, hub.files[f"/some/model/resolve/main/{name}"] = hub.files[f"/some/model/resolve/main/{name}"], wrong
    with pytest.raises(UserError, match=f"Could not download {name}.*what came"):
        load_gpt2("some/model", CPU)
    assert not list(cache_home().rglob(f"*{name}*"))
    hub.files[f"/some/model/resolve/main/{name}"] = right
    assert digest(load_gpt2("some/model", CPU)) == digest(model)


def test_gpt2s_weights_are_held_to_their_checksum_as_they_come_and_later(hub, tmp_path):
    other = (write_tiny_model(tmp_path / "other", seed=1) / "model.safetensors").read_bytes()
    hub.files["/openai-community/gpt2/resolve/main/model.safetensors"] = other
    with pytest.raises(UserError, match="what came does not have the published checksum"):
        load_gpt2("gpt2", CPU)
    (cache_home() / "models/openai-community/gpt2/model.safetensors").write_bytes(other)
    with pytest.raises(UserError, match=r"model\.safetensors does not have the published checksum\. Delete it"):
        load_gpt2("gpt2", CPU)


@pytest.mark.usefixtures("tiny_is_gpt2")
@pytest.mark.parametrize("name", ["models--gpt2", "models--openai-community--gpt2"])
def test_a_copy_in_the_hugging_face_cache_needs_no_network(tiny_folder, model, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    repository = tmp_path / "hf/hub" / name
    write_tiny_model(repository / "snapshots/000old", seed=1)
    shutil.copytree(tiny_folder, repository / "snapshots/abc")
    with pytest.raises(UserError, match="Could not download"):  # nothing says which revision is the main one
        load_gpt2("gpt2", CPU)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc", encoding="utf-8")
    assert digest(load_gpt2("gpt2", CPU)) == digest(model)


def test_a_model_that_cannot_be_had_names_the_ways_out():
    with pytest.raises(UserError, match=r"config\.json from https://huggingface\.co/.*HF_ENDPOINT.*--model"):
        load_gpt2("gpt2", CPU)


def test_sizes_come_from_the_config_and_tensor_names_may_have_a_prefix(tmp_path):
    assert len(load_gpt2(str(write_tiny_model(tmp_path / "m", n_layer=3, prefix="transformer.")), CPU).h) == 3


def test_a_file_of_weights_may_have_null_for_its_metadata(tmp_path, model):
    path = write_tiny_model(tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'{"format": "pt"}', b"null".ljust(16), 1))
    assert b'"__metadata__": null' in path.read_bytes() and digest(load_gpt2(str(path.parent), CPU)) == digest(model)


def test_the_published_models_are_known_by_name(real_folder):
    assert BACKBONES.get(digest(load_gpt2(str(real_folder), CPU))[:12]) == real_folder.name[:-1]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["cut", "missing"])
def test_a_damaged_model_is_refused_by_file(tmp_path, name, fault):
    path = write_tiny_model(tmp_path / "m") / name
    path.write_bytes(path.read_bytes()[:-20]) if fault == "cut" else path.unlink()
    with pytest.raises(UserError, match=name):
        load_gpt2(str(path.parent), CPU)


@pytest.mark.parametrize(
    "change", [{"n_embd": 64}, {"n_layer": 3}, {"n_layer": None}, {"n_head": 5}, {"activation_function": "relu"}]
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change):
    path = write_tiny_model(tmp_path / "m") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change), encoding="utf-8")
    with pytest.raises(UserError, match=r"config\.json|model\.safetensors"):
        load_gpt2(str(path.parent), CPU)


def test_data_is_downloaded_once(teach, publisher):
    assert results(teach("sst", data=[]))["trained_on"]["sst"]["origin"] == "published"
    teach("sst", data=[], out="second")
    assert publisher.log == [TRAIN_FILE, "/test_binary_sent.csv", "/dev_binary_sent.csv"]


@pytest.mark.parametrize(
    ("reply", "tries"),
    [
        (None, 1),
        (b"label,sentence\n1,Not the published file.\n", 1),
        (lambda handler: handler.send_error(500), 3),
        (lambda handler: handler.send(b"label,", 1000), 5),
        (lambda handler: handler.send_error(429), 3),
        (lambda handler: time.sleep(0.6), 3),
        (lambda handler: (handler.send(b"label,", 1000), time.sleep(0.6)), 5),
        (redirect(TRAIN_FILE), 31),  # requests gives up on a loop
    ],
    ids=["404", "wrong", "500", "cut", "429", "silent", "stalled", "loop"],
)
def test_a_failed_download_says_what_where_and_how_else(teach, refused, publisher, tmp_path, monkeypatch, reply, tries):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3)
    publisher.files[TRAIN_FILE] = reply
    message = refused(teach, "sst", data=[])
    for part in (publisher.url + TRAIN_FILE, str(download_folder() / "sst" / TRAIN_FILE[1:]), "--sample"):
        assert part in message
    assert publisher.log == [TRAIN_FILE] * tries
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.name[0] != "."]  # no run on other data


def test_a_download_outlasts_a_busy_server_and_follows_it_elsewhere(teach, publisher):
    replies = [lambda handler: handler.send_error(429), lambda handler: handler.send_error(500), redirect("/moved")]
    publisher.files |= {"/moved": publisher.files[TRAIN_FILE], TRAIN_FILE: lambda handler: replies.pop(0)(handler)}
    assert results(teach("sst", data=[]))["trained_on"]["sst"]["origin"] == "published"


def test_a_download_that_was_damaged_later_is_refused(teach, refused, publisher):
    teach("sst", data=[])
    with (download_folder() / "sst" / TRAIN_FILE[1:]).open("a", encoding="utf-8") as file:
        file.write("1,A stray line.\n")
    assert "published checksum" in refused(teach, "sst", data=[], out="second")
