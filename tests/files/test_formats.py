import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockq.producer.tables.read import records
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.read.text import json_events, json_reader
from blockq.protocol.errors import SetupError
from tests.files.reading import prompts, read

FIRST, SECOND = "Café, s\u2019il vous plaît", 'Say "hi"'
OBJECTS = [{"id": 1, "prompt": FIRST, "temperature": 0.5}, {"id": 2, "prompt": SECOND}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = f'id,prompt,temperature\n1,"{FIRST}",0.5\n2,"Say ""hi""",\n'
CLEAN = {
    "a.jsonl": JSONL,
    "a.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "a.csv": CSV,
    "a.tsv": f"id\tprompt\ttemperature\n1\t{FIRST}\t0.5\n2\t{SECOND}\t\n",
}
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16"), mtime=0),
}


def assert_clean(rows):
    found = [(row.id, row.request.prompt, row.request.temperature) for row in rows]
    assert found == [("1", FIRST, 0.5), ("2", SECOND, None)]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_file_reads_the_same_however_it_was_saved(tmp_path, name, saved):
    assert_clean(read(tmp_path, name, SAVED[saved](CLEAN[name])))


@pytest.mark.parametrize("name", CLEAN)
def test_format_is_known_from_the_content_alone(tmp_path, name):
    assert_clean(read(tmp_path, "no-suffix", CLEAN[name]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f'id;prompt;temperature\n1;{FIRST};0,5\n2;"Say ""hi""";\n'),
        ("a.csv", CSV.replace("id,prompt,temperature", "ID, Prompt ,TEMPERATURE")),
        ("a.csv", "Prompts for May, second try\n\n" + CSV),
        ("a.csv", "Prompt\n,,\n" + CSV + ",,\n"),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", '"A wrapped\nname",' + CSV.replace("\n", "\n,")),
        ("a.csv", CSV.replace("temperature", 'temperature,"A wrapped\nname"')),
        ("a.csv", CSV.replace("\n", ",\n")),
        ("a.csv", f'"id", "prompt", "temperature"\n1, "{FIRST}", 0.5\n2, "Say ""hi""",\n'),
        ("a.CSV.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.txt", CLEAN["a.tsv"].encode("utf-16")),
        ("a.jsonl", CLEAN["a.json"]),
        ("a.jsonl", f"```json\n// two rows\n{JSONL}```\n"),
        ("a.jsonl", JSONL.replace('"prompt"', '"Prompt"').replace("0.5", '"0.5"')),
        ("a.json", JSONL),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
        ("a.json", json.dumps(OBJECTS)[:-1] + ",]"),
    ],
)
def test_untidy_file_reads_like_a_clean_one(tmp_path, name, content):
    assert_clean(read(tmp_path, name, content))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Größe und Übermaß"),
        ("cp1251", "Какая столица Франции? Ответь одним словом, пожалуйста, и не объясняй почему."),
        ("cp1250", "Dziękuję za pomoc"),
        ("cp1250", "Köszönöm szépen, holnap előtt küldöm a fűtés számláját."),
        ("cp1257", "Kāda ir Francijas galvaspilsēta? Lūdzu, atbildi ar vienu vārdu."),
        ("koi8-r", "Где находится ближайшая библиотека?"),
        ("mac-roman", "Le musée était déjà fermé, à côté de la bibliothèque."),
        ("cp932", "フランスの首都はどこですか。一言で答えてください。"),
        ("cp949", "프랑스의 수도는 어디입니까? 한 단어로 대답해 주세요."),
        ("gbk", "法国的首都是哪里。请用一个词回答。不要解释原因。谢谢你的帮助。"),
    ],
)
def test_code_page_is_detected_and_named(tmp_path, caplog, encoding, text):
    assert prompts(read(tmp_path, "a.txt", f"{text}\r\n{text}\r\n".encode(encoding))) == [text] * 2
    assert "not UTF-8 (line 1)" in caplog.text
    assert text in caplog.text


def decoded(content, encoding=None):
    with Source(content, encoding) as source, source.open() as file:
        return file.read()


@pytest.mark.parametrize("before", [300, 5_000, 500_000])
def test_first_accent_that_comes_late_is_never_misread(before):
    text = "hello\n" * before + "Где библиотека?\n"
    with pytest.raises(SetupError, match=r"not valid utf-8 where it reads .*--encoding"):
        decoded(text.encode("cp1251"))
    assert decoded(text.encode("cp1251"), "cp1251") == decoded(text.encode()) == text


@pytest.mark.parametrize(
    "text",
    [
        "a +ZeVnLIqe- b",
        "\x1b[1mbold\x1b[0m" + " text" * 300 + "é",
        '<meta charset="iso-8859-1">' + " text" * 300 + "é",
        *("a" * before + "😀 and so on" for before in range(1021, 1025)),
    ],
    ids=len,
)
def test_utf8_is_never_taken_for_something_else(text):
    assert decoded(text.encode()) == decoded(text.encode("utf-8-sig")) == text


def test_damaged_line_far_into_a_utf8_file_costs_only_its_row(tmp_path):
    rows = read(tmp_path, "a.txt", f"{FIRST}\n".encode() * 300 + b"cut \xc3\nlast")
    assert prompts(rows)[-3:] == [FIRST, "malformed", "last"]


def test_array_holds_what_python_writes_as_json(tmp_path):
    rows = [
        {"prompt": text, "n": 1, "score": float("nan")} for text in ("😀", "\0a", "\ud83d", "NaN")
    ]
    found = read(tmp_path, "a.json", json.dumps(rows, indent=1))
    assert prompts(found) == ["😀", "\0a", "malformed", "NaN"]
    assert [row.line for row in found] == [2, 7, 12, 17]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_unicode_line_separators_do_not_end_a_row(tmp_path, name):
    text = "one\u2028two\x85three\x0cfour"
    row = f'{{"prompt": "{text}"}}'
    content = {"a.jsonl": row, "a.json": f"[{row}]", "a.csv": f"prompt\n{text}", "a.txt": text}
    assert prompts(read(tmp_path, name, content[name])) == [text]


def test_commas_and_quotes_are_text_in_a_single_column(tmp_path):
    rows = read(tmp_path, "a.csv", 'prompt\nWell, yes\n"a, b"\n"Hi" she said\n')
    assert prompts(rows) == ["Well, yes", "a, b", '"Hi" she said']


def test_plain_text_that_mentions_a_prompt_is_no_table(tmp_path):
    lines = ["prompt, please", "[1] is a note", "{x} is a set"]
    assert prompts(read(tmp_path, "a.txt", "\n".join(lines))) == lines
    assert prompts(read(tmp_path, "no-suffix", "\n".join(lines[::-1]))) == lines[::-1]


@pytest.mark.parametrize(
    "bad",
    [
        b'{"prompt": "cut',
        b"[1, 2]",
        b'{"prompt": "\xff\xfe"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "note": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b'{"prompt": "a", "id": {}}',
        b'{"prompt": "a", "Prompt": "b"}',
        b'{"note": ' + b"[" * 100_000,
        b"{}",
    ],
    ids=lambda bad: ascii(bad[:30]),
)
@pytest.mark.parametrize("place", [0, 1])
def test_bad_json_row_leaves_its_neighbours_alone(tmp_path, bad, place):
    lines = [b'{"prompt": "good"}'] * 2
    lines.insert(place, bad)
    rows = read(tmp_path, "a.jsonl", b"\n".join(lines), encoding="utf-8")
    failed = rows.pop(place)
    assert (failed.line, failed.result.status) == (place + 1, "error")
    assert prompts(rows) == ["good", "good"]


def test_open_quote_does_not_swallow_the_rows_after_it(tmp_path):
    rows = read(tmp_path, "a.csv", 'id,prompt\n1,"open\n2,two\n3,"two\nlines"\n4,too,many\n5,five')
    assert prompts(rows) == ["malformed", "two", "two\nlines", "malformed", "five"]
    assert [row.line for row in rows] == [2, 3, 4, 6, 7]


def test_overlong_line_is_an_error_row(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "RECORD_CHARACTERS", 100)
    assert prompts(read(tmp_path, "a.txt", f"a\n{'x' * 999}\nb")) == ["a", "too_large", "b"]


def test_cell_may_be_larger_than_the_csv_modules_default(tmp_path):
    assert prompts(read(tmp_path, "a.csv", f'id,prompt\n1,"{"x" * 200_000}"')) == ["x" * 200_000]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question\n1,why", r"no 'prompt' column: line 1 has 'id', 'question'"),
        ("a.csv", "id,promt\n1,why", "did you mean 'prompt'"),
        ("a.csv", "prompt,Prompt\na,b", "line 1: two columns"),
        ("a.csv", "id,prompt\n", "no rows"),
        ("a.jsonl", "", "no rows"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "a"},', "no closing"),
        pytest.param("a.json", f'[{{"seed": {"9" * 5000}}}]', "not valid JSON", id="long number"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "damaged or cut gzip"),
        ("a.xlsx", b"PK\x03\x04....", "cannot be read as a workbook"),
        ("a.pdf", b"%PDF-1.7", "save it as CSV"),
        ("a.txt", "ab\ncd".encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_unreadable_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, name, content)


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1)


@given(st.lists(TEXTS, min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    assert prompts(read(tmp_path_factory.getbasetemp(), "a.csv", content.getvalue())) == texts


@given(st.lists(TEXTS, max_size=6), st.integers(1, 9), st.sampled_from([None, 1]))
def test_array_reads_the_same_wherever_its_chunks_end(texts, chunk, indent):
    content = "// note\n" + json.dumps([{"prompt": text} for text in texts], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_events, "_CHUNK", chunk)
        found = json_reader.read_json(io.StringIO(content), "prompt", "a.json")
        assert [record.values["prompt"] for record in found] == texts


JOINED = 'prompt\tnote\n"Wait, he said\ta\nmiddle\tb\nIt is 3 by 5"\tc\n'


def test_tsv_whose_quotes_read_in_two_ways_is_refused_until_told(tmp_path):
    with pytest.raises(SetupError, match=r"lines 2 to 4.*--quotes cells or --quotes text"):
        read(tmp_path, "a.tsv", JOINED)
    assert prompts(read(tmp_path, "a.tsv", quotes="text")) == [
        '"Wait, he said',
        "middle",
        'It is 3 by 5"',
    ]
    assert len(read(tmp_path, "a.tsv", quotes="cells")) == 1


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (
            JOINED + 'a 5" nail\td\n"Hi"\te',
            ['"Wait, he said', "middle", 'It is 3 by 5"', 'a 5" nail', '"Hi"'],
        ),
        (JOINED + '"a 5"" nail"\td', ["Wait, he said\ta\nmiddle\tb\nIt is 3 by 5", 'a 5" nail']),
        ('id\tprompt\n1\t"if x:\n\ty"\n2\t"a, b"', ["if x:\n\ty", "a, b"]),
        ('id\tprompt\tnote\n1\t"two\nlines"\ta', ["two\nlines"]),
        ('prompt\n"Wait\nmiddle\n3 by 5"\nsay "hi"', ['"Wait', "middle", '3 by 5"', 'say "hi"']),
    ],
)
def test_other_rows_show_what_the_quotes_of_a_tsv_are(tmp_path, content, wanted):
    assert prompts(read(tmp_path, "a.tsv", content)) == wanted


def test_two_short_polish_lines_are_not_taken_for_western(tmp_path):
    lines = ["Dziękuję za list", "Proszę o krótką notatkę"]
    content = "\n".join(["prompt", *lines]).encode("cp1250")
    assert prompts(read(tmp_path, "a.csv", content)) == lines


def test_single_column_whose_quotes_read_in_two_ways_is_refused_too(tmp_path):
    with pytest.raises(SetupError, match=r"lines 2 to 3.*--quotes"):
        read(tmp_path, "a.tsv", 'prompt\n"It is wide\nIt measures 27"\nIt is short\n')


PAIRS = [["ham", "At six, then"], ["spam", "You won, yes"]]
HEADLESS = {
    "a.tsv": "\n".join(map("\t".join, PAIRS)),
    "a.txt": "\n".join(map("\t".join, PAIRS)),
    "a.csv": "\n".join(map(";".join, PAIRS)),
    "hinted.csv": "sep=|\n" + "\n".join(map("|".join, PAIRS)),
    "a.json": json.dumps(PAIRS, indent=1),
    "keyed.json": json.dumps({"version": 1, "train": PAIRS}),
    "a.jsonl": "\n".join(map(json.dumps, PAIRS)),
    "named.json": json.dumps([["Label", "Text"], *PAIRS]),
}


@pytest.mark.parametrize("name", HEADLESS)
def test_columns_without_names_get_them_from_header(tmp_path, name):
    with pytest.raises(SetupError, match="--header A,B"):
        read(tmp_path, name, HEADLESS[name], template="{label} {text}")
    rows = read(tmp_path, name, template="{text}", header="label, text")
    assert [[row.columns["label"], row.request.prompt] for row in rows] == PAIRS


def test_header_must_fit_the_rows(tmp_path):
    with pytest.raises(SetupError, match=r"line 1 of .* has 2 cells"):
        read(tmp_path, "a.tsv", HEADLESS["a.tsv"], header="a,b,prompt")
    with pytest.raises(SetupError, match="a name for each column"):
        read(tmp_path, "a.tsv", header="prompt,Prompt")
    assert prompts(read(tmp_path, "a.json", '[[1, "a"], [2]]', header="n,prompt")) == [
        *("a", "malformed")
    ]
    assert prompts(read(tmp_path, "a.csv", '1, a\n2, "b, c"', header="n,prompt")) == ["a", "b, c"]
    assert prompts(read(tmp_path, "a.csv", "Prompt\na, b", header="prompt")) == ["a, b"]
