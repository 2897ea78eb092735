"""Files as people save them: every row and column is accounted for, and a refusal's advice works."""

import csv
import json
import re
from pathlib import Path

import pytest

from app.tasks.columns import parse_columns, read_entries
from app.tasks.metrics import all_marks
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from data import Example, Form, Task, detokenize, form_of, tokenize
from plumbing.errors import UserError

ROWS = [
    (f"the {plant} is {state}", care)
    for plant in ("fern", "ivy", "palm", "moss", "rose", "lily")
    for state, care in (("dry", "water"), ("pale", "feed"))
]
BODY = "".join(f"{text},{label}\n" for text, label in ROWS)
CSV = "text,label\n" + BODY


def lines(make):
    return "".join(json.dumps(make(text, label)) + "\n" for text, label in ROWS)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def read(tmp_path, monkeypatch, capsys):
    """Returns the training file's rows, what was said about it, and the task."""
    monkeypatch.chdir(tmp_path)

    def run(content, columns="", test=None):
        files = {split: split for split, text in {"train": content, "test": test}.items() if text}
        for split in files:
            Path(split).write_text(content if split == "train" else test, encoding="utf-8")
        source = OwnTask(OwnFiles(files, parse_columns(columns) if columns else {}))
        source.check("mine", "train", "test")
        return [(row.context, *row.answers) for row in source.data.as_written], capsys.readouterr().err, source

    return run


READ = {  # the file, its --columns, and the warning that it must give, if any
    "clean": (CSV, "", None),
    "prompt": (lines(lambda t, a: {"prompt": t, "completion": f" {a}"}), "", None),
    "labels": (lines(lambda t, a: {"text": t, "labels": [a]}), "", None),
    "chat": (lines(lambda t, a: {"messages": [turn("user", [{"text": t}]), turn("assistant", a)]}), "", None),
    "a chat under any key": (lines(lambda t, a: {"dialog": [turn("user", t), turn("assistant", a)]}), "", None),
    "turns under usual names": (
        lines(lambda t, a: {"output": [turn("assistant", a)], "input": [turn("user", t)]}),
        "",
        None,
    ),
    "turns and a plain answer": (lines(lambda t, a: {"prompt": [turn("user", t)], "completion": a}), "", None),
    "sharegpt": (
        lines(lambda t, a: {"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": a}]}),
        "",
        None,
    ),
    "chat beside a category": (
        lines(lambda t, a: {"prompt": t, "category": "care", "messages": [turn("user", t), turn("assistant", a)]}),
        "",
        "'category' (line 1)",
    ),
    "dotted paths": (
        lines(lambda t, a: {"in": {"text": t}, "out": [{"tags": [a]}]}),
        "context=in.text,answer=out.0.tags",
        None,
    ),
    "a dot in a name": ("a.b,c\n" + BODY, "context=a.b,answer=c", None),
    "old names first": (
        lines(lambda t, a: {"text": t, "prompt": "p", "label": a, "response": "r"}),
        "",
        "'prompt' (line 1), 'response' (line 1)",
    ),
    "a category with a reply": (lines(lambda t, a: {"text": t, "category": a, "response": "r"}), "", "'response'"),
    "a header over two lines": ('"row\nnumber",text,label\n' + BODY.replace("the ", "7,the "), "", None),
    "a note with no heading": (
        "text,label,\n" + BODY.replace("\n", ",\n").replace(",\n", ",look\n", 1),
        "",
        "'3' (line 2)",
    ),
    "a title": ("Plants, 2026\n" + CSV, "", "1 above the header, left out (first: line 1)"),
    "blank rows": (CSV.replace("feed\n", "feed\n,\n", 2), "", "2 blank, left out (first: line 4)"),
    "joined": (CSV.replace("feed\n", "feed\ntext,label\n", 1), "", "1 repeating the header, left out (first: line 4)"),
    "numbered, with a header": ("Remark,Care\n" + BODY, "context=1,answer=2", "line 1 is taken for the header"),
    "one of several texts": (
        lines(lambda t, a: {"patterns": [t, t.upper()], "tag": a}),
        "context=patterns.0,answer=tag",
        "12 with more items in 'patterns'",
    ),
    "both of a pair": (lines(lambda t, a: {"pair": [t, a]}), "context=pair.0,answer=pair.1", None),
    "numbered, without": (BODY, "context=1,answer=2", None),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read_and_what_is_left_out_is_told(read, name):
    content, columns, warning = READ[name]
    rows, said, _ = read(content, columns)
    assert rows == ROWS
    assert warning in said.partition("warning: ")[2] if warning else "warning" not in said


QUOTED = CSV.replace("the ivy is dry", '"the ivy is dry').replace("the moss is pale", 'the moss is pale"')
MENDED = CSV.replace("the ivy is dry", '"""the ivy is dry"').replace("the moss is pale", '"the moss is pale"""')
INSTRUCTIONS = lines(lambda t, a: {"instruction": "Care?", "context": t, "response": a, "category": "tips"})
REPEATS = lines(lambda t, a: {"question": t, "answer": a, "text": f"Q: {t} A: {a}"})
NESTED = lines(lambda t, a: {"data": {"text": t}, "marks": [{"tag": a}]})
VERDICTS = lines(lambda t, a: {"text": t, "accept": [a], "answer": "accept"})
ENDINGS = lines(
    lambda t, a: {"prompt": [turn("user", t)], "chosen": [turn("assistant", a)], "rejected": [turn("assistant", "no")]}
)
OTHER_NAMES = "remark,care\n" + BODY
REFUSED = {  # the file, its --columns, words of the refusal, and the file and --columns that follow its advice
    "one-hot": (lines(lambda t, a: {"text": t, "label": [a == "feed", a != "feed"]}), "", "list of numbers", CSV, ""),
    "a printed list": (CSV.replace(",water", ",['water']").replace(",feed", ",['feed']"), "", "printed list", CSV, ""),
    "one constant": (VERDICTS, "", "every row has 'accept'", VERDICTS, "answer=accept"),
    "two endings": (ENDINGS, "", "are each a chat", ENDINGS, "context=prompt,answer=chosen"),
    "category or response": (
        INSTRUCTIONS,
        "",
        "'category' or 'response'. Use --columns answer=",
        INSTRUCTIONS,
        "answer=response",
    ),
    "repeats": (
        REPEATS,
        "",
        "'text' only repeats 'question' and 'answer'.* --columns context=question",
        REPEATS,
        "context=question",
    ),
    "stray quotes": (QUOTED, "", "line 4: a quote opens here and closes on line 9", MENDED, ""),
    "stray quotes, numbered": (
        QUOTED[11:],
        "context=1,answer=2",
        "line 3: a quote opens",
        MENDED[11:],
        "context=1,answer=2",
    ),
    "stray quotes around a blank line": (QUOTED.replace("the palm", "\nthe palm", 1), "", "a quote opens", MENDED, ""),
    "backslash": (CSV.replace("the ivy is dry", r'"\"the ivy is dry"'), "", "line 4: .*backslash", MENDED, ""),
    "a header further down": (
        BODY.replace("feed\n", "feed\ntext,label\n", 1),
        "",
        "line 3 looks like the header",
        CSV,
        "",
    ),
    "fasttext": ("".join(f"__label__{a} {t}\n" for t, a in ROWS), "", "fastText", CSV, ""),
    "by column": (
        json.dumps({"text": [t for t, _ in ROWS], "label": [a for _, a in ROWS]}),
        "",
        'orient="records"',
        lines(lambda t, a: {"text": t, "label": a}),
        "",
    ),
    "nested": (NESTED, "", "nested .* 'data.text', 'marks.0.tag'", NESTED, "context=data.text,answer=marks.0.tag"),
    "other names": (
        OTHER_NAMES,
        "",
        "among 'remark', 'care'. Use --columns",
        OTHER_NAMES,
        "context=remark,answer=care",
    ),
    "no header": (BODY, "", "without a header, --columns context=NUMBER,answer=NUMBER", BODY, "context=1,answer=2"),
    "two separators": (
        BODY.replace(",", ";,"),
        "context=1,answer=2",
        "Add a header",
        "a;b\n" + BODY.replace(",", ";"),
        "context=a,answer=b",
    ),
    "a title, numbered": ("Plants\n" + BODY, "context=1,answer=2", "Remove any title", BODY, "context=1,answer=2"),
    "a loose comma": (
        CSV.replace("ivy is", "ivy, is", 1),
        "",
        "line 4: there are 3 cells",
        CSV.replace("the ivy is dry", '"the ivy is dry"'),
        "",
    ),
    "a loose comma, saved again": (
        "text,label,\n" + BODY.replace("ivy is", "ivy, is", 1),
        "",
        "line 4: there are 3 cells",
        CSV,
        "",
    ),
    "a tool's call": (
        lines(lambda t, a: {"messages": [turn("user", t), turn("assistant", a) | {"tool_calls": [{"id": 1}]}]}),
        "",
        "line 1: a turn calls a tool",
        lines(lambda t, a: {"messages": [turn("user", t), turn("assistant", a) | {"tool_calls": None}]}),
        "",
    ),
    "several texts for a label": (
        lines(lambda t, a: {"patterns": [t, t.upper()], "tag": a}),
        "",
        "'patterns' holds several items. If each is an example, give each an object of its own.$",
        lines(lambda t, a: {"patterns": t, "tag": a}),
        "context=patterns,answer=tag",
    ),
    "too many labels": (
        "text,label\n" + "".join(f"t{n},{n // 2}\n" for n in range(2002)),
        "",
        "has 1,001 labels, and a task can have 1,000",
        CSV,
        "",
    ),
    "a tool's turn": (
        lines(lambda t, a: {"messages": [turn("tool", t)]}),
        "",
        "line 1: a turn is not a text from.* tool's result",
        READ["chat"][0],
        "",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_and_following_the_advice_reads_it_whole(read, name):
    content, columns, words, *advised = REFUSED[name]
    with pytest.raises(UserError, match=words):
        read(content, columns)
    assert [(text.strip('"'), label) for text, label in read(*advised)[0]] == ROWS


@pytest.mark.parametrize("cell", ["Hello, Ann\nit wilts", "It cost 1,000\nand wilts", "Hi, you\nit wilts\nBye, Al"])
def test_line_breaks_in_an_ordinary_cell_get_no_warning(read, cell):
    rows, said, _ = read(CSV + f'"{cell}",water\n')
    assert rows[-1] == (cell, "water") and "warning" not in said


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("end", ["", ","])
@pytest.mark.parametrize("between", [0, 1, 4])
def test_an_inch_mark_that_closes_a_quote_before_a_separator_is_noticed_beside_a_rare_label(
    read, separator, between, end
):
    rows = '"the best pot,price\n' + "the oak is dry,water\n" * between + 'wheel 28",feed\n"a true\nbreak",water\n'
    with pytest.raises(UserError, match=f"line 14: a quote opens here and closes on line {15 + between}"):
        read(re.sub(r"(,\w+)\n", rf"\1{end}\n", CSV + rows).replace(",", separator))


def test_two_lines_that_could_be_two_rows_of_open_answers_get_a_warning(read):
    said = read("input,output\n" + BODY + '"one,first\ntwo",second\n')[1]
    assert "may hide another row (first: line 14)" in said


def test_a_quote_that_swallows_rows_gets_a_warning_beside_a_true_line_break(read):
    said = read("input,output\n" + BODY + '"a true\nbreak",yes\n"one,first\nmid,dle\ntwo",second\n')[1]
    assert "may hide another row (first: line 16)" in said


def test_swapped_columns_and_labels_that_differ_by_a_full_stop_are_told(read):
    assert "give --columns context=1,answer=2" in read(BODY, "context=2,answer=1")[1]
    assert "'feed' and 'feed.' count as two labels" in read(CSV + "the oak is pale,feed.\n")[1]


def test_nothing_is_cut_inside_a_character(model):
    for limit in range(5, 9):
        form = Form(None, False, limit)
        encoded = form.encode(model, Example("台灯" * 300, "", ("★★★★",)))
        assert set(model.tokenizer.decode(encoded.context + encoded.answer[:-1])) == set(" 台灯★")
        assert detokenize(model, tokenize(model, "★★★★")[:limit], is_cut=True) == "★" * ((limit - 1) // 3)


def test_spellings_that_are_merged_are_named(read):
    said = read("text,label\n" + "".join(f"t{n},{a}\n" for n, a in enumerate(["250", "250.00", "7"] * 4)))[1]
    assert "merged: '250' and '250.00'" in said


def test_earlier_turns_are_part_of_the_context(read):
    for history in ([["hi", "yes?"]], [turn("user", "hi"), turn("assistant", "yes?")]):
        rows = read(lines(lambda t, a, history=history: {"instruction": t, "output": a, "history": history}))[0]
        assert rows == [(f"hi\nyes?\n{text}", label) for text, label in ROWS]


def test_reading_leaves_the_hosts_csv_limit(read):
    before = csv.field_size_limit(12345)
    read(CSV)
    assert csv.field_size_limit(before) == 12345


def test_an_answer_may_be_a_span_of_its_context(read):
    rows, said, _ = read(lines(lambda t, a: {"context": f"{t}: {a} it", "question": "what now?", "answer": a}))
    assert len(rows) == 12 and "warning" not in said


def test_a_chats_system_turn_is_its_question_and_its_history_its_context(read):
    chat = [turn("system", "Care?"), turn("user", "hi"), turn("assistant", "yes?")]
    _, said, source = read(lines(lambda t, a: {"messages": [*chat, turn("user", t), turn("assistant", a)]}))
    assert source.data.training_file[0] == Example("hi\nyes?\nthe fern is dry", "Care?", ("water",))
    assert "12 with several turns" in said


@pytest.mark.parametrize(
    ("taught", "given", "scored"),
    [
        (["True", "False", "Unsure"], ["TRUE", "false"], ["True", "False"]),
        (["1.0", "2.0", "x"], ["1", "2.0"], ["1.0", "2.0"]),
        (["TRUE", "FALSE"], ["True", "x"], ["true", "x"]),
    ],
)
def test_the_test_files_labels_are_spelt_as_the_training_files(read, taught, given, scored):
    train, test = (
        "text,label\n" + "".join(f"t{len(some)} {n},{a}\n" for n, a in enumerate(some)) for some in (taught * 5, given)
    )
    assert [row.answers[0] for row in read(train, test=test)[2].splits["test"]] == scored


def test_what_does_not_fit_between_the_files_is_told(read):
    said = read(CSV, test="text,label\nthe oak is dry,-1\nthe fern is dry,water\n")[1]
    assert "warning: mine: 1 of 2 test examples have a label that training never saw: '-1'" in said
    assert "warning: mine: 1 test inputs are also in train" in said
    assert "'soon' can never be taught" in read(lines(lambda t, a: {"text": t, "label": [a, "soon"]}))[1]
    for unlabelled in ("id,text\n1,the oak is dry\n", "text,label\nthe oak is dry,\n"):
        with pytest.raises(UserError, match=r"test has no answers.* --tasks NAME=train,"):
            read(CSV, test=unlabelled)


def test_a_numbered_test_file_without_answers_and_a_header_that_swallows_rows_are_refused(read):
    with pytest.raises(UserError, match="test has no answers"):
        read(BODY, "context=1,answer=2", "the oak is dry\n")
    with pytest.raises(UserError, match="line 1: a quote opens here and closes on line 3"):
        read('text,label,"note\na,water,x\nb,feed,5"\n' + BODY)


def test_a_numbered_test_file_loses_its_header_and_keeps_a_rare_first_label(read):
    for header in ("", "Remark,Care\n"):
        assert len(read(BODY, "context=1,answer=2", f"{header}a,feed\nb,water\n")[2].splits["test"]) == 2


def inputs(tmp_path, content, columns=""):
    (tmp_path / "in").write_text(content, encoding="utf-8")
    return [e.context for e in read_entries(tmp_path / "in", parse_columns(columns) if columns else {}, False)[1]]


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        (
            'Hi, it is dry\n\n"Wet", she said\nOh, 5" tall\n\n',
            "",
            ["Hi, it is dry", "", '"Wet", she said', 'Oh, 5" tall'],
        ),
        ("Hi, it is dry\nOh, it is wet\nSo, what\n", "context=1", ["Hi, it is dry", "Oh, it is wet", "So, what"]),
        ("text, label\ndry, 1\n", "context=1", ["dry"]),
        ("Plants,Marks\ntext,label\ndry,1\n", "", ["dry"]),
        ("dry,1\nwet,2\n", "context=1", ["dry", "wet"]),
        ('text\ndry\n""\n\ntext\n', "", ["dry", "", "", "text"]),
        ("id,text\n1,dry\n,\n3,wet\n", "", ["dry", "", "wet"]),
        ('{"messages": [{"role": "user", "content": "dry"}]}', "", ["dry"]),
    ],
)
def test_every_row_of_inputs_is_one_input(tmp_path, content, columns, expected):
    assert inputs(tmp_path, content, columns) == expected


@pytest.mark.parametrize(
    ("content", "words", "advised", "n_rows"),
    [
        ("id,remark,by\n1,dry,text\n2,wet,mail\n", "line 2 looks like the header.* --columns", "context=remark", 2),
        ("id,remark\n1,dry\n2,wet\n", "no column for the context", "context=remark", 2),
        ("Plants\nid,remark\n1,dry\n2,wet\n", "no column for the context", "context=remark", 2),
        ("dry\ntext\nwet\n", "line 2 looks like the header", "context=1", 3),
    ],
)
def test_unclear_inputs_are_refused_and_the_advice_works(tmp_path, content, words, advised, n_rows):
    with pytest.raises(UserError, match=words):
        inputs(tmp_path, content)
    assert len(inputs(tmp_path, content, advised)) == n_rows


def test_stray_quotes_in_one_column_of_inputs_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 2: a quote opens here and closes on line 4"):
        inputs(tmp_path, 'text\n"dry\nwet\n5"\npale\n')


def outcome(path, case, model):
    """What expected.json describes, as the product finds it."""
    columns = parse_columns(case["flags"][1]) if "--columns" in case.get("flags", ()) else {}
    if case.get("command") == "ask":
        entries = read_entries(path, columns, with_answers=False)[1]
        return {"examples": len(entries), "first": {"context": entries[0].context, "answer": None}, "labels": None}
    files = {"train": str(path)} | ({"test": str(path.with_name(case["test_file"]))} if "test_file" in case else {})
    source = OwnTask(OwnFiles(files, columns))
    source.check("mine", "train", "test")
    grading, first, test = source.grading("mine"), source.data.training_file[0], source.data.splits["test"]
    prompt = detokenize(model, form_of(model, Task("mine", [first])).encode(model, first).prompt[:-1])
    taught = {" ".join(row.context.lower().split()) for row in source.splits["train"]}
    held_out = [" ".join(row.context.lower().split()) for split in ("dev", "test") for row in source.data.splits[split]]
    alone = {
        "taught_labels": sorted({row.answers[0] for row in source.splits["train"]}),
        "leaked": len(taught & {*held_out}),
    }
    parts = {"context": first.context, "question": first.question, "answer": first.answers[0]}
    marks = case.get("main_metric_marks", [])
    return {
        "examples": len(source.data.training_file),
        "first": {key: parts[key] for key in case.get("first", ())},
        "labels": sorted(grading.labels) or None,
        "test_examples": len(test),
        "test_labels": sorted({answer for row in test for answer in row.answers}),
        "main_metric_marks": [
            [p, a, all_marks([Example("", "", (a,))], [p])[0][grading.metrics[0]]] for p, a, _ in marks
        ],
        "prompt_keeps": case.get("prompt_keeps", "") in prompt and case.get("prompt_keeps"),
        "alone": {key: alone[key] for key in case.get("alone", ())},
    }


@pytest.mark.parametrize("folder", ["saved", "saved-2"])
def test_each_saved_file_has_its_right_outcome(real_cases, model, capsys, folder):
    cases = json.loads((real_cases / folder / "expected.json").read_bytes())
    assert cases
    for name, case in cases.items():
        path, advice = real_cases / folder / name, case.get("advice", {})
        try:
            found = outcome(path, case, model)
        except UserError as error:
            word = case.get("refusal") or (case | advice).get("or_refusal") or case.get("warning_or_refusal")
            assert word and re.search(word, str(error).replace(str(path), "")), name
            assert not advice or advice["says"] not in str(error), name
        else:
            said = capsys.readouterr().err.replace(name, "")
            assert "refusal" not in case and re.search(case.get("warning_or_refusal", ""), said), name
            is_warned = "or_warning" in case and re.search(f"warning: .*{case['or_warning']}", said)
            assert is_warned or all(found[key] == case[key] for key in found if key in case), name
        capsys.readouterr()


INSTANCES = lines(
    lambda text, label: {"instruction": "Help.", "instances": [{"input": text * (text != ROWS[0][0]), "output": label}]}
)


def test_a_nested_input_that_the_first_row_lacks_is_named_in_the_refusal_and_if_it_goes_unused(read):
    with pytest.raises(UserError, match=r"'instances\.0\.output', 'instances\.0\.input'"):
        read(INSTANCES)
    rows, said, _ = read(INSTANCES, "context=instances.0.input,answer=instances.0.output")
    assert rows[1:] == ROWS[1:] and "not used" not in said
    asked = INSTANCES.replace("Help.", "Help {}.").replace("Help {}.", "Help them.", 6)
    assert "not used: 'instances.0.input' (line 2)" in read(asked, "answer=instances.0.output")[1]


@pytest.mark.parametrize(
    ("content", "columns", "unused"),
    [
        (lines(lambda t, a: {"in": {"text": t, "hint": "dry"}, "label": a}), "context=in.text", "'in.hint'"),
        (lines(lambda t, a: {"text": t, "answers": [{"text": a, "why": "so"}]}), "", "'answers.0.why'"),
        (lines(lambda t, a: {"text": t, "answers": {"text": [a], "start": [3]}}), "", None),
        (lines(lambda t, a: {"messages": [turn("user", t), turn("assistant", a) | {"idea": "so"}]}), "", ".1.idea'"),
        (json.dumps({"task": "Help.", "data": [{"text": t, "label": a} for t, a in ROWS]}), "", "'task'"),
        (json.dumps({"version": "v2", "data": [{"text": t, "label": a} for t, a in ROWS]}), "", None),
    ],
    ids=["beside a path", "beside an answer", "numbers", "in a turn", "beside the rows", "a version"],
)
def test_a_nested_text_is_used_or_named(read, content, columns, unused):
    rows, said, _ = read(content, columns)
    assert rows == ROWS and (unused in said.partition("not used")[2] if unused else "not used" not in said)


@pytest.mark.parametrize("others", [{}, {"Definition": ["Help."]}, {"name": "plants"}], ids=str)
@pytest.mark.parametrize("n_first", [2, len(ROWS)])
def test_an_object_with_several_lists_is_not_called_a_table_of_columns(read, others, n_first):
    rows = [{"input": text, "output": [label]} for text, label in ROWS]
    with pytest.raises(UserError, match=rf"several lists of objects \('Hints' has {n_first}, 'Instances' has 12\)"):
        read(json.dumps(others | {"Hints": rows[:n_first], "Instances": rows}))
    assert read(json.dumps(rows))[0] == ROWS
