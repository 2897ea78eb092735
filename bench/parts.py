"""What grows with the number of parts. Every stage scores every part, and nothing else should be quadratic."""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from api import learn
from app.bounds import count
from app.report.runs import finished_results
from app.run import weights
from app.tasks import own_files
from bench.scaling import write_small_model
from plumbing.files import write_json_lines
from plumbing.process import command


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.parts", description=__doc__)
    parser.add_argument("--parts", type=count, nargs="+", default=[2, 20], help="(default: 2 20)")
    parser.add_argument("--method", help="as for train.py (default: the paper's adapters)")
    parser.add_argument("--model", help="the backbone (default: one random block, so that all else shows)")
    parser.add_argument("--device", metavar="D", help="as for train.py (default: cuda if there is one, or cpu)")
    flags = parser.parse_args(argv)
    with command(), tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w", encoding="utf-8") as nowhere:
        if not flags.model:
            write_small_model(Path(scratch, "model"))
        print("parts  scores of a part  reads of adapters  files parsed  seconds")
        for n_parts in flags.parts:
            for split in ("train", "test"):  # two labels for each part
                rows = ({"text": f"{split} {n}", "label": f"kind {n % (2 * n_parts)}"} for n in range(10 * n_parts))
                write_json_lines(Path(scratch, "rows", f"{split}.jsonl"), rows)
            run = Path(scratch, str(n_parts))
            model = flags.model or Path(scratch, "model")
            started = time.monotonic()
            with (
                patch.object(weights, "load_tensors", wraps=weights.load_tensors) as reads,
                patch.object(own_files, "read_entries", wraps=own_files.read_entries) as parses,
                redirect_stdout(nowhere),
                redirect_stderr(nowhere),
            ):
                learn(
                    run,
                    Path(scratch, "rows"),
                    parts=n_parts,
                    epochs=1,
                    model=model,
                    device=flags.device,
                    method=flags.method,
                )
            seconds = time.monotonic() - started
            stages = finished_results(run).routed.stages
            scored = sum(map(len, stages))
            print(f"{n_parts:5}{scored:18}{reads.call_count:19}{parses.call_count:14}{seconds:9.1f}")


if __name__ == "__main__":
    main()
