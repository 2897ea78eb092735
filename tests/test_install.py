"""The wheel holds the flat scripts under one name, and they do from any folder what they do in a checkout."""

import re
import shutil
import tarfile
import zipfile
from importlib.metadata import PathDistribution, requires

import pytest
from forked import output_of
from helpers import ROOT, stored_bytes

wheels = pytest.importorskip("hatchling.builders.wheel", reason="the builder, hatchling, is not installed")
SdistBuilder = pytest.importorskip("hatchling.builders.sdist").SdistBuilder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that the wheel is unpacked into."""
    [wheel] = wheels.WheelBuilder(str(ROOT)).build(directory=tmp_path_factory.mktemp("dist"), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("site"))
    return folder


def test_the_wheel_has_one_package_with_every_script_and_the_requirements(site):
    package, about = sorted(site.iterdir(), key=lambda path: len(path.name))
    assert package.name == "lifelong_gpt"
    scripts = {path.name for path in ROOT.glob("*.py")} - {"api.py"} | {"__init__.py", "__main__.py"}
    assert {path.name for path in package.glob("*.py")} == scripts
    installed = PathDistribution(about)
    assert [(point.name, point.module) for point in installed.entry_points] == [
        ("lifelong-gpt", "lifelong_gpt.__main__")
    ]
    brought = tuple(
        re.match(r"[\w-]+", line)[0]
        for name in ("torch", "tiktoken", "requests")
        for line in requires(name)
        if "extra" not in line
    )
    needed = [
        line
        for line in installed.requires
        if "extra" not in line and not line.replace("-", "_").startswith(brought) and not line.startswith(brought)
    ] + ["pytest>=8"]
    listed = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    assert set(needed) == {re.split("[,;]", line)[0] for line in listed}  # a cap would downgrade users' torch


def test_the_sdist_takes_no_file_of_a_users_and_builds_the_same_wheel(site, tmp_path):
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "runs"))
    for name in ("mine.csv", "mine.py", "sample/mine.csv", "plumbing/mine.json"):
        (copy / name).touch()
    [sdist] = SdistBuilder(str(copy)).build(directory=tmp_path)
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "mine" in name]
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "source")
    [source] = (tmp_path / "source").iterdir()
    [wheel] = wheels.WheelBuilder(str(source)).build(directory=tmp_path, versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        assert all((site / name).exists() for name in archive.namelist())
        assert len(archive.namelist()) == sum(p.is_file() and p.suffix != ".pyc" for p in site.rglob("*"))


def test_the_command_and_the_import_work_beside_a_users_own_data_py(site, teach, quick, tmp_path):
    for name in ("data", "train", "evaluate", "speed", "plumbing", "app"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')", encoding="utf-8")

    def python(*words):
        return output_of(*words, cwd=tmp_path, PYTHONPATH=str(site))

    said = python("-m", "lifelong_gpt", "train", "--tasks", "sst", "--sample", "--out", "installed", *quick)
    assert "lifelong-gpt ask installed --task sst" in said
    assert not (site / "lifelong_gpt/examples").exists()
    assert stored_bytes(tmp_path / "installed") == stored_bytes(teach("sst"))
    imports = "from lifelong_gpt import answer, load_run, lamol; from lifelong_gpt.train import lifelong"
    method = (ROOT / "examples/lora.py").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(
        re.sub(r"from (data|evaluate|gpt2|train) ", r"from lifelong_gpt.\1 ", method), "utf-8"
    )
    python("-m", "lifelong_gpt", "train", "--tasks", "sst", "--sample", "--out", "mine", "--method", "mine.py", *quick)
    assert python("-m", "lifelong_gpt", "ask", "mine", "--method", "mine.py", "--context", "Dull.", "--device", "cpu")
    assert python("-c", f"{imports}; print(answer(load_run('run'), ['Dull.'])[0].task)") == "sst\n"
