"""Users' files, however they were saved, give the same examples; what is broken or unclear is refused by its place."""

import csv
import io
import json
import random

import pytest

from app.tasks import formats, tables
from app.tasks.columns import parse_columns, read_entries
from app.tasks.own_files import OwnFiles
from plumbing.errors import BadFile
from plumbing.files import read_text

ROWS = [("Café, “open”; 5 €", "yes"), ('He said "no"', "no"), ("two\nlines", "yes"), ("007", "no")]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def table(rows, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


CSV = table([("text", "label"), *ROWS])
SAME_FILES = {
    "csv": CSV,
    "semicolons": table([("text", "label"), *ROWS], ";"),
    "tsv": table([("label", "text"), *(row[::-1] for row in ROWS)], "\t"),
    "pipes": table([("input", "output"), *ROWS], "|"),
    "all quoted": table([("Sentence", "CATEGORY"), *ROWS], quoting=csv.QUOTE_ALL),
    "padded header": CSV.replace("text,label", " Text\u00a0, Label "),
    "titles": 'sep=,\n"Tickets, 2026\n\nText\n' + CSV,
    "blank rows": "\n" + CSV.replace("\n007", "\n\n,\n  \n007") + ",\n\n",
    "no last line end": CSV.rstrip(),
    "an index and empty columns": table([("", "text", "label", "", ""), *((1, *row, "", "") for row in ROWS)]),
    "joined files": table([("text", "label"), *ROWS[:2], ("\ufefftext", "label"), *ROWS[2:]]),
    "json": json.dumps(OBJECTS, ensure_ascii=False),
    "wrapped json": json.dumps({"version": 1, "rows": OBJECTS}, indent=2),
    "json lines": "\n\n".join(json.dumps(item, ensure_ascii=False) for item in OBJECTS),
    "keys in any case": json.dumps([{"TEXT ": ROWS[0][0], "Label": "yes"}, *OBJECTS[1:]]),
}


@pytest.fixture
def read(tmp_path):
    def entries(content, columns="", **options):
        path = tmp_path / "file.dat"  # the extension says nothing
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        found = read_entries(path, parse_columns(columns) if columns else {}, **options)[1]
        return [(entry.context, *filter(None, [entry.question]), *entry.answers) for entry in found]

    return entries


@pytest.mark.parametrize("name", SAME_FILES)
def test_a_file_gives_the_same_examples_however_it_is_saved(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for line_end in ("\n", "\r\n", "\r"):
            assert read(SAME_FILES[name].replace("\n", line_end).encode(encoding, errors="ignore")) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_the_csv_module_writes_comes_back(read, delimiter):
    rng = random.Random(0)
    for _ in range(100):
        texts = ["".join(rng.choices('ab ,;|"\n\u2028é', k=rng.randint(0, 6))) for _ in range(8)]
        rows = [(f"{a}x".strip(), f"y{b}".strip()) for a, b in zip(texts[::2], texts[1::2], strict=True)]
        assert read(table([("text", "label"), *rows], delimiter)) == rows


def test_no_damage_to_a_file_gives_anything_but_examples_or_a_refusal(read):
    rng, outcomes = random.Random(0), set()
    for _ in range(600):
        raw = bytearray(rng.choice(list(SAME_FILES.values())).encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(raw) + 1)
            raw[start : start + rng.choice([0, 1, 5, 500])] = rng.choices(b'",\t\n\r{}[]\0\xff ', k=rng.randint(0, 2))
        try:
            outcomes.add(type(read(bytes(raw), rng.choice(["", "", "context=1,answer=2", "context=1"]))))
        except BadFile as error:
            assert "file.dat, " in str(error)
            outcomes.add(BadFile)
    assert outcomes == {list, BadFile}


@pytest.mark.parametrize("text", ["café", "Die Größe „paßt“ nicht", "Não recebi a devolução"])
def test_a_file_that_is_read_as_windows_1252_is_said_to_be(read, capsys, text):
    assert read(f"text,label\n{text},a".encode("cp1252")) == [(text, "a")]
    assert "file.dat is not valid UTF-8, so it was read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize("n_plain", [1, 5000])
@pytest.mark.parametrize(
    "raw",
    ["a £5 café or ".encode() + b"caf\xe9", "台灯用了三天就坏了".encode("gb18030"), "Лампа не горит".encode("cp1251")],
    ids=["a stray byte", "gb18030", "cp1251"],
)
def test_what_windows_1252_would_garble_is_refused_by_its_line(read, raw, n_plain):
    plain = b"a plain row,a\n" * n_plain
    with pytest.raises(BadFile, match=f"line {n_plain + 2}: this is not"):
        read(b"text,label\n" + plain + raw + b",b\n" + plain)


def test_valid_utf_8_is_never_taken_for_anything_else(tmp_path, capsys):
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*"é€¿½ü\\字\x01", "word ", "charset=cp1252 "], k=rng.randint(0, 12)))
        (tmp_path / "file").write_text(text, encoding=rng.choice(["utf-8", "utf-8-sig"]))
        assert read_text(tmp_path / "file") == text
    assert not capsys.readouterr().err


def test_stray_quotes_in_a_tsv_are_text(read):
    rows = [('"Opens a quote', "a"), ("plain", "b"), ('closes it"', "a"), ('"Whole"', "b"), ('5" nail', "a")]
    assert read("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)) == rows


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ('[{"text": "a", "label": 0}, {"text": "b", "label": 1.0}]', ["0", "1"]),
        ("text,label\na,0.0\nb,1.0\n", ["0", "1"]),
        ("text,label\na,007\nb,3.10\n", ["007", "3.10"]),
        ("text,label\na,5.000\nb,6.000\n", ["5.000", "6.000"]),
        ("text,label\na,2.0\nb,2.5\n", ["2.0", "2.5"]),
        ("text,label\na,2.0\nb,2.5\nc,2\n", ["2", "2.5", "2"]),
        ("input,output\na,5.00\nb,6.0\n", ["5.00", "6.0"]),
        ("text,label\na,caf\xe9\nb,cafe\u0301\nc,tea\n", ["caf\xe9", "caf\xe9", "tea"]),
        ("text,label\na,1.0\nb,beta\n", ["1.0", "beta"]),
        ('{"text": "a", "label": false}\n{"text": "b", "label": true}', ["false", "true"]),
        ("text,label\na,FALSE\nb,True\n", ["false", "true"]),
        ("text,label\na,None\nb,NA\n", ["None", "NA"]),
    ],
)
def test_numbers_and_truth_values_are_labels(tmp_path, content, labels):
    (tmp_path / "file").write_text(content, encoding="utf-8")
    assert [row.answers[0] for row in OwnFiles({"train": str(tmp_path / "file")}, {}).as_written] == labels


def test_squad_in_its_three_shapes(read):
    qas = [
        {"id": "1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}, {"text": "she"}]},
        {"question": "Why?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "no"}]},
    ]  # fmt: skip
    paragraph, expected = (
        {"context": "Ann ran.", "qas": qas},
        [("Ann ran.", "Who?", "Ann", "she"), ("Ann ran.", "Why?", "unanswerable")],
    )
    assert read(json.dumps({"version": "v2.0", "data": [{"title": "T", "paragraphs": [paragraph]}]})) == expected
    assert read(json.dumps({"data": [{"paragraphs": [paragraph]}]})) == read(json.dumps(paragraph)) == expected
    flat = {"context": "Ann ran.", "question": "Who?", "answers": {"text": ["Ann", "she"], "answer_start": [0, 0]}}
    assert read(json.dumps([flat, flat | {"question": "Why?", "answers": {"text": []}}])) == expected


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("mr,ref\na,b\n", "context=MR, answer=ref", [("a", "b")]),
        ('"in, full",text,label\na,b,c\n', "context=in, full", [("a", "c")]),
        ("text,label,category\na,b,c\n", "answer=category", [("a", "c")]),
        ("text,question,label\na,b,c\n", "question=", [("a", "c")]),
        ("question,answer\na,b\n", "", [("", "a", "b")]),
        ("instruction,input,output\na,,b\nc,d,e\n", "", [("", "a", "b"), ("d", "c", "e")]),
        ("yes;a, b\nno;c\n", "context=2,answer=1", [("a, b", "yes"), ("c", "no")]),
        ("a, b\tyes\nc, d\tno\n", "context=1,answer=2", [("a, b", "yes"), ("c, d", "no")]),
        ("text,label\na,b\n", "context=1,answer=2", [("a", "b")]),
        ("text,label\na,\nb\n,c\n", "", [("a",), ("b",), ("", "c")]),
        ('[{"text": "a", "label": NaN}, {"text": "b"}]', "", [("a",), ("b",)]),
    ],
)
def test_columns_are_found_or_named(read, content, columns, expected):
    assert read(content, columns) == expected


def test_inputs_alone_need_no_answers_and_no_separator(read):
    assert read('Text\na, b\n"c\nd"\n', with_answers=False) == [("a, b",), ("c\nd",)]
    assert read("a\nb\n", "context=1", with_answers=False) == [("a",), ("b",)]
    assert read('{"text": "a", "spans": [{"at": 1}], "label": 1, "output": 2}', with_answers=False) == [("a",)]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("\n \n", "", "line 1: the file is empty"),
        ("text,label\n", "", "no examples follow"),
        ("Title\nmr,ref\na,b\n", "", "line 2: found no column for the context or the answer among 'mr', 'ref'. Use"),
        ("text,label\na,b\n", "question=q", "no column for the question"),
        ("text,input,label\na,b,c\n", "", "the context could be 'text' or 'input'. Use --columns"),
        ("text,label,Label\na,b,c\n", "", "line 2: 2 columns are called"),
        ("text,label,label\na,b,c\n", "", "line 2: 2 columns are called"),
        ('text,label\n"a\nb",c\nd, e,f\n', "", "line 4: there are 3 cells for 2 columns. Put double quotes"),
        ('text,label\na,b\n"c,d\ne,f\n', "", "line 3: a quote is not closed"),
        ("label,text\nyes,one\nline more\n", "", "line 3: the input is missing"),
        ("a,b;c\nd,e;f\n", "context=1,answer=2", "the separator could be ',' or ';'"),
        ("a,b\n", "context=1,answer=3", "expected 3 columns"),
        ('{"text": "a", "label": "b"}\n{"text": "c",\n', "", "line 3: not valid JSON"),
        ('{"text": "a", "label": "b"}\n{"text": "c", "text": "d"}', "", "line 2 on: .* the key 'text' twice"),
        ('// exported\n[{"text": "a", "label": "b"}]', "", "line 1: not valid JSON"),
        ('[{"text": "a", "label": "b"}, 3]', "", "item 2: expected an object"),
        ('{"text": {"0": "a"}, "label": "b"}', "", 'the context is {"0": "a"}, not a text'),
        (b"PK\x03\x04\x14\x00", "", "this is not text .* Save it as CSV"),
        (b"text,label\na,b\nc\0,d\n", "", "line 3: this is not text .* zero byte"),
        (b"text,label\n\x81,a\n", "", "this is not text"),
        ("text,label\na,b\nc,d".encode("utf-16")[:-1], "", "this is not text"),
        pytest.param("[" * 100_000, "", "nested more than 32 deep", id="very deep"),
        pytest.param("[" * 40 + "]" * 40, "", "nested more than 32 deep", id="deep"),
        pytest.param(f"text,label\n{'x' * 1_000_001},a", "", "line 2: a field has more than 1,000,000", id="long cell"),
        pytest.param(json.dumps([{"text": "x" * 1_000_001}]), "", "a field has more than 1,000,000", id="long string"),
    ],
)  # fmt: skip
def test_what_is_unclear_or_broken_is_refused(read, content, columns, message):
    with pytest.raises(BadFile, match=rf"file\.dat, .*{message}"):
        read(content, columns)


def test_a_file_that_is_too_large_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 10)
    monkeypatch.setattr(formats, "read_text", lambda _: pytest.fail("it was read"))
    with pytest.raises(BadFile, match="is larger than"):
        read(CSV)


@pytest.mark.parametrize("text", ["mr", "colour=a", "context=a,context=b", "context=a,answer=A", "context=0", ""])
def test_senseless_columns_are_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_columns(text)


def test_the_work_on_a_header_grows_only_with_its_width(read, monkeypatch):
    class Counted(str):
        def strip(self):
            return self

        def __eq__(self, other):
            comparisons.append(1)
            return str.__eq__(self, other)

        __hash__ = str.__hash__

    def counted_rows(*args):
        return (row._replace(cells=list(map(Counted, row.cells))) for row in split_rows(*args))

    comparisons, split_rows = [], tables.split_rows
    monkeypatch.setattr(tables, "split_rows", counted_rows)
    assert read(table([("text", "label", *map("c{}".format, range(500))), ("a", "b", *["1"] * 500)])) == [("a", "b")]
    assert len(comparisons) < 5000


def test_a_large_file_is_announced_before_it_is_read(read, monkeypatch, capsys):
    monkeypatch.setattr(formats, "MEGABYTE", 10)
    read(CSV)
    assert "Reading file.dat" in capsys.readouterr().err
