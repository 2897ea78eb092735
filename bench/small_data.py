"""The defaults for a user's own labels, on five small sets, beside logistic regression on TF-IDF and on MiniLM."""

import argparse
import random
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from api import learn
from app.bounds import count
from app.flags import DATA_DIR_HELP
from app.report.runs import finished_results
from app.run.envelope import build
from app.run.texts import predictions_name
from app.tasks.builtin import DataFolder
from app.tasks.names import files_at
from app.tasks.own_files import OwnFiles
from data import Example
from plumbing.datasets import find_data
from plumbing.errors import UserError
from plumbing.files import read_json_lines, write_json_lines
from plumbing.process import command

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SETS = ("banking11", "banking77", "amazon", "dbpedia", "yahoo")


def rows_of(name: str, cases: Path, data_dir: Path) -> dict[str, list[Example]]:
    """The dev rows are those of the training file that are not trained on."""
    if name == "amazon":
        rows, test = (DataFolder(data_dir).read(name, split) for split in ("train", "test"))
    else:
        files = OwnFiles(files_at(str(cases / name.replace("11", "77"))), {})
        rows = files.as_written
        test = files.read_file(Path(files.files["test"]))
    if not name.startswith("banking"):
        return {"train": rows[:200], "dev": rows[200:], "test": test}
    labels = list(dict.fromkeys(row.answers for row in rows))[: int(name[-2:])]
    seen = Counter[tuple[str, ...]]()
    splits = {"train": [], "dev": [], "test": [r for r in test if r.answers in labels]}
    for row in random.Random(0).sample(rows, len(rows)):
        seen[row.answers] += 1
        if row.answers in labels:
            splits["train" if seen[row.answers] <= 10 else "dev"].append(row)
    return splits


def best_regression(x: Any, unseen: Any, train: Sequence[Example], scored: Sequence[Example]) -> float:
    """The best of three strengths of the penalty, on the scored rows themselves."""
    from sklearn.linear_model import LogisticRegression

    taught, right = ([example.answers[0] for example in some] for some in (train, scored))
    return max(100 * LogisticRegression(C=c, max_iter=1000).fit(x, taught).score(unseen, right) for c in (1, 10, 100))


def tf_idf(train: Sequence[Example], scored: Sequence[Example]) -> float:
    """The best of words, pairs of words and characters."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    scores = []
    for analyzer, sizes in (("word", (1, 1)), ("word", (1, 2)), ("char_wb", (2, 5))):
        vectorizer = TfidfVectorizer(analyzer=analyzer, ngram_range=sizes, sublinear_tf=True)
        x = vectorizer.fit_transform(example.context for example in train)
        scores.append(best_regression(x, vectorizer.transform(example.context for example in scored), train, scored))
    return max(scores)


@torch.inference_mode()
def sentence_encoder(name: str, train: Sequence[Example], scored: Sequence[Example]) -> float:
    """A text's vector is the mean state of its first 256 tokens, at length 1, as MiniLM's makers define it."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, encoder = (kind.from_pretrained(name) for kind in (AutoTokenizer, AutoModel))

    def vector(example: Example) -> Tensor:
        tokens = tokenizer(example.context, truncation=True, max_length=256, return_tensors="pt")
        return F.normalize(encoder(**tokens).last_hidden_state.mean(1))

    x, unseen = (torch.cat(list(map(vector, some))).numpy() for some in (train, scored))
    return best_regression(x, unseen, train, scored)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.small_data", description=__doc__)
    add = parser.add_argument
    add("cases", type=Path, metavar="DIR", help="a folder with banking77/, dbpedia/ and yahoo/")
    add("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    add("--sets", nargs="+", choices=SETS, default=SETS, help="(default: all)")
    add("--split", choices=("dev", "test"), default="test", help="the split to score (default: test)")
    add("--scored", type=count, default=500, metavar="N", help="rows to score of each set (default: 500)")
    add("--model", help="the backbone (default: gpt2)")
    add("--encoder", default=MINILM, help=f"the peer's, by name or folder (default: {MINILM})")
    add("--out", type=Path, default="runs/small-data", metavar="DIR", help="for the runs (default: runs/small-data)")
    flags = parser.parse_args(argv)
    with command():
        if not find_spec("sklearn") or not find_spec("transformers"):
            raise UserError("The peers are not installed. Run: pip install -r requirements-dev.txt")
        table = {}
        for name in flags.sets:
            splits = rows_of(name, flags.cases, find_data(flags.data_dir))
            paths = []
            for split, rows in splits.items():
                if split != "train":
                    splits[split] = random.Random(0).sample(rows, min(len(rows), flags.scored))
                paths.append(flags.out / f"{name}-{split}.jsonl")
                write_json_lines(paths[-1], ({"text": row.context, "label": row.answers[0]} for row in splits[split]))
            learn(flags.out / name, f"mine={','.join(map(str, paths))}", split=flags.split, model=flags.model)
            score = finished_results(flags.out / name).named.scores["mine"]
            answered = read_json_lines(
                flags.out / name / "predictions" / predictions_name("mine", score.way)
            )  # those that were scored
            scored = [build(Example, row) for row in answered]
            table[name] = [
                score.main,
                score.adapters_alone or 0,
                score.router_alone or 0,
                tf_idf(splits["train"], scored),
                sentence_encoder(flags.encoder, splits["train"], scored),
            ]
        table["mean"] = [mean(column) for column in zip(*table.values(), strict=True)]
        print("\n| Set | Ours | Adapters alone | Router alone | TF-IDF | MiniLM |\n|---|---|---|---|---|---|")
        for name, row in table.items():
            print(f"| {name} | {' | '.join(f'{percent:.1f}' for percent in row)} |")


if __name__ == "__main__":
    main()
