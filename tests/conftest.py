import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
import torch
from helpers import CPU, ROOT, main_of, write_tiny_model

import lamol
import speed
import train
from app.method.code import SCRIPTS
from app.run import folder as run_folder
from app.tasks.builtin import SAMPLE_FOLDER, DataFolder
from examples import fewshot
from gpt2 import load_gpt2
from plumbing import download, hub

# Comparisons are in float32 on every processor, also in the processes that tests start. But see test_speed.py.
os.environ["LIFELONG_PLAIN_CPU"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tiny model cannot keep two threads busy
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def sealed_off(monkeypatch, request, tmp_path):
    """No test reads or fills the user's caches or folders, or reaches beyond this machine."""
    for name in ("LIFELONG_DATA", "HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "OUT"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("cuda"):  # a GPU would be the default device, and it rounds otherwise
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")  # for the processes that a test starts
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(download.RETRY, "backoff_factor", 0)
    send = requests.adapters.HTTPAdapter.send  # which every request and every redirect goes through

    def send_on_loopback(adapter, request, **options):
        if not request.url.startswith("http://127.0.0.1:"):
            raise requests.ConnectionError("no network")
        return send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_on_loopback)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test has to outlive a real power cut
    torch.manual_seed(0)


@pytest.fixture
def edit(monkeypatch):
    """Change the digests of the code, as an edit of its files would. A test then patches in what the edit does."""

    def change(patch=monkeypatch, script="train", mark="e"):
        written = run_folder.code_digest
        patch.setattr(run_folder, "code_digest", lambda names=SCRIPTS: written(names) + mark * (script in names))

    return change


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def packing(monkeypatch):
    """oneDNN's own operators. Where they have no kernels for bfloat16, they get the rounded numbers in float32."""
    operators = torch.ops.mkldnn
    if not hasattr(operators, "_linear_pointwise"):
        pytest.skip("this torch cannot pack weights")
    if not speed.can_pack():
        reorder, linear = operators._reorder_linear_weight, operators._linear_pointwise

        def float_reorder(weight, rows):
            return reorder(weight.float(), rows)

        def float_linear(x, weight, bias, *more):
            return linear(x.float(), weight, None if bias is None else bias.float(), *more).bfloat16()

        # A TorchDispatchMode looks each operator up by its name, and expects to find the real kernel there.
        float_reorder.default, float_linear.default = reorder.default, linear.default
        monkeypatch.setattr(speed, "can_pack", lambda: True)
        monkeypatch.setattr(operators, "_reorder_linear_weight", float_reorder)
        monkeypatch.setattr(operators, "_linear_pointwise", float_linear)


@pytest.fixture
def overflowing(tmp_path):
    """A model whose weights are finite, and whose loss is not."""
    return write_tiny_model(tmp_path / "overflowing", scale=1e30)


@pytest.fixture
def model(tiny_folder):
    return load_gpt2(str(tiny_folder), CPU)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LIFELONG_DATA"):
        pytest.skip("set LIFELONG_DATA to a folder with the real data sets")
    return DataFolder(Path(os.environ["LIFELONG_DATA"]).resolve(), may_download=False)


@pytest.fixture(scope="session")
def real_cases():
    if not os.environ.get("LIFELONG_CASES"):
        pytest.skip("set LIFELONG_CASES to a folder with banking77, ag-news, e2e and xquad")
    return (ROOT / os.environ["LIFELONG_CASES"]).resolve()


@pytest.fixture(scope="session", params=["gpt2", "distilgpt2"])
def real_folder(request, tmp_path_factory):
    """A pretrained model, if it is on this machine already."""
    with pytest.MonkeyPatch.context() as patch:
        reason = f"{request.param} is not on disk: run train.py once with --model {request.param}"
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        patch.setattr(hub, "download", lambda *_: pytest.skip(reason))
        paths = hub.find_model(request.param).paths
    folder = tmp_path_factory.mktemp(request.param)
    for name, path in paths.items():
        shutil.copyfile(path, folder / name)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def data_dir(tmp_path):
    """A copy of the sample that stands for a user's own folder of data."""
    return shutil.copytree(SAMPLE_FOLDER, tmp_path / "data")


@pytest.fixture(scope="session")
def quick(tiny_folder):
    """Flags for a run of a few steps."""
    return ["--model", str(tiny_folder), "--device", "cpu", "--limit", "12", "--epochs", "2", "--widths", "4", "6"]


@pytest.fixture
def teach(quick, tmp_path):
    """Run train.py in this process, and return the run folder."""

    def run(tasks, *flags, out="run", data=("--sample",)):
        main_of(train)(["--tasks", *tasks.split(), "--out", str(tmp_path / out), *quick, *map(str, (*data, *flags))])
        return tmp_path / out

    return run


@pytest.fixture
def study(tiny_folder, tmp_path):
    """Run lamol.py in this process for a few steps, and return the run folder."""

    def run(tasks, *flags, out="run", data=("--sample",)):
        words = ["--tasks", *tasks.split(), "--out", tmp_path / out, "--model", tiny_folder, "--device", "cpu", *data]
        main_of(lamol)([str(word) for word in (*words, "--limit", 8, "--epochs", 2, *flags)])
        return tmp_path / out

    return run


@pytest.fixture
def two_tasks(tmp_path):
    """Two tasks, small enough for the tiny model to learn by heart."""
    turns = [("hi", []), ("north", [["area", "n"]])]
    beliefs = [(text, [{"act": "inform", "slots": slots}]) for text, slots in turns]
    dialogues = [[{"system_acts": [], "transcript": text, "belief_state": belief}] for text, belief in beliefs]
    woz = json.dumps([{"dialogue_idx": index, "dialogue": turns} for index, turns in enumerate(dialogues * 4)])
    for split in ("train", "test"):
        for name, text in {
            f"sst/{split}_binary_sent.csv": "label,sentence\n" + "1,good\n0,awful\n" * 4,
            f"woz/woz_{split}_en.json": woz,
        }.items():
            (tmp_path / "toy" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "toy" / name).write_text(text, encoding="utf-8")
    return "--data-dir", tmp_path / "toy"


@pytest.fixture
def refused(capsys):
    """Check that a command ends with status 2, and return its last line."""

    def check(command, *args, **kwargs):
        with pytest.raises(SystemExit) as exit_info:
            command(*args, **kwargs)
        assert exit_info.value.code == 2
        return capsys.readouterr().err.splitlines()[-1]

    return check


def serve():
    """A server on loopback. `files` maps a path to bytes or to a function; `log` lists the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.log.append(self.path)
            httpd.tokens.append(self.headers["Authorization"])
            reply = httpd.files.get(self.path)
            if reply is None:
                self.send_error(404)
            elif callable(reply):
                reply(self)
            else:
                self.send(reply, len(reply))

        def send(self, body, length):
            self.send_response(200)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.files, httpd.log, httpd.tokens, httpd.url = {}, [], [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


server = pytest.fixture(serve, name="server")
other_server = pytest.fixture(serve, name="other_server")


@pytest.fixture
def stream_publisher(server, monkeypatch, tmp_path):
    """Publishes a stream of the benchmark's shape, in which each set has its own two labels and its own signs."""
    for (task, folder), signs in zip(fewshot.SETS.items(), ("ab", "cd", "ef", "gh"), strict=True):
        for draw in fewshot.DRAWS:
            for split, numbers in {"train": range(4), "valid": [5], "test": range(6, 6 + len(task))}.items():
                lines = [f'"{sign * 9}" {n}\t{sign}\n' for sign in signs for n in numbers]
                server.files[f"/{folder}/{draw}/{split}.txt"] = "".join(lines).encode()
    sums = [f"{hashlib.sha256(raw).hexdigest()}  {name[1:]}\n" for name, raw in server.files.items()]
    (tmp_path / "fewshot.sha256").write_text("".join(sums), encoding="utf-8")
    monkeypatch.setattr(fewshot, "CHECKSUMS", tmp_path / "fewshot.sha256")
    monkeypatch.setattr(fewshot, "ADDRESS", f"{server.url}/")
    monkeypatch.chdir(tmp_path)
    return server
