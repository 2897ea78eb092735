"""Time and memory of a whole train.py command, on SST and on several times as many examples.

The backbone is one random block of 32 channels with GPT-2's tokenizer. It is so cheap that any cost which grows faster
than the data would show, and ten times SST takes minutes, not hours.
"""

import argparse
import csv
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from pathlib import Path

from app.bounds import count
from app.flags import DATA_DIR_HELP
from app.report.runs import finished_results
from app.tasks.builtin import DataFolder
from bench.harness import Apart
from gpt2 import GPT2, Config
from plumbing.datasets import find_data
from plumbing.files import write_json
from plumbing.hub import find_model
from plumbing.process import command
from plumbing.tensors import write_tensors
from train import main as train


def write_small_model(folder: Path) -> None:
    files = find_model("gpt2")
    config = Config(n_layer=1, n_head=2, n_embd=32)
    write_json(folder / "config.json", asdict(config) | {"model_type": "gpt2"})
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(files.paths[name], folder / name)
    weights = GPT2(config, files.tokenizer()).state_dict()
    weights = {name: t.T.contiguous() if ".c_" in name and t.dim() == 2 else t for name, t in weights.items()}
    weights["wte.weight"] = 0.1 * weights["wte.weight"][: config.vocab_size]
    write_tensors(folder / "model.safetensors", weights, {})


def write_copies(source: DataFolder, target: DataFolder, copies: int) -> None:
    """Each copy of a sentence starts with another word, so that no two share their work."""
    for split in ("train", "test"):
        rows, path = source.read("sst", split), target.path("sst", split)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["label", "sentence"])
            for copy in range(copies):
                writer.writerows([int(row.answers[0] == "positive"), f"{copy} {row.context}"] for row in rows)


class Command:
    def run(self, argv: list[str]) -> None:
        with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            command()(train)(argv)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.scaling", description=__doc__)
    parser.add_argument("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    parser.add_argument("--copies", type=count, nargs="+", default=[1, 3, 10], help="of SST (default: 1 3 10)")
    flags = parser.parse_args(argv)
    with command(), tempfile.TemporaryDirectory() as scratch:
        write_small_model(model := Path(scratch, "model"))
        print("examples  command s  training s  scoring s  peak GB")
        for copies in flags.copies:
            data, run = Path(scratch, f"data{copies}"), Path(scratch, f"run{copies}")
            write_copies(DataFolder(find_data(flags.data_dir)), DataFolder(data), copies)
            words = ["--tasks", "sst", "--model", model, "--data-dir", data, "--out", run, "--device", "cpu"]
            with Apart(Command) as side:
                side.peak_gigabytes()  # so that starting Python is not timed
                seconds = side.timed("run", [str(word) for word in words])[1]
                peak = side.peak_gigabytes()
            entry = finished_results(run).entries["sst"]
            training, scoring = entry.times.train_seconds, entry.times.score_seconds
            print(f"{entry.trained_on.examples:8,}{seconds:11.1f}{training:12}{scoring:11}{peak:9.2f}")


if __name__ == "__main__":
    main()
