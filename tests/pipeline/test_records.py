"""Files as people save them, through a pipeline that changes nothing."""

import csv
import datetime
import decimal
import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llamaloom.errors import InputError
from tests.pipeline import KEEP, read_jsonl, run, write_jsonl, write_pipeline

CLEAN = 'id,text,price\n007,"Café, ""good""\nand €5",1.50\n8,plain; fine,-2\n'
RECORDS = [
    {"id": "007", "text": 'Café, "good"\nand €5', "price": "1.50"},
    {"id": "8", "text": "plain; fine", "price": "-2"},
]


@pytest.fixture
def passed(tmp_path):
    pipeline = write_pipeline(tmp_path, KEEP)

    def through(data, name="in.csv", output="out.jsonl", **options):
        if data is not None:
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        run(pipeline, tmp_path / name, tmp_path / output, restart=True, **options)
        return read_jsonl(tmp_path / output) if output == "out.jsonl" else tmp_path / output

    return through


def table(records, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), records[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(one) for one in ["utf-8-sig", "utf-16", "utf-32"]),
        *(CLEAN.replace("\n", ending) for ending in ("\n", "\r\n", "\r")),
        *(table(RECORDS, delimiter) for delimiter in ";\t|"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        "sep=;\n" + table(RECORDS, ";"),
        CLEAN.replace("\n8", "\n\ufeffid,text,price\n8"),
        "\n\n" + CLEAN.replace("\n8", "\n\n,,\n \n8") + ",,\n",
        CLEAN.replace("id,text,price", " id , text ,price,,"),
        CLEAN.replace("\n8", "\nid,text,price\n8").rstrip(),
        'id, text, price\n007, "Café, ""good""\nand €5", 1.50\n8, plain; fine, -2\n',
    ],
    ids=lambda data: repr(data)[:20],
)
@pytest.mark.parametrize("name", ["in.csv", "in.txt"])
def test_a_table_reads_as_the_clean_one(passed, data, name):
    assert passed(data, name) == RECORDS


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("in.csv", "ID,TEXT \n1,a\n", [{"ID": "1", "TEXT": "a"}]),
        ("in.csv", 'text\na, b; c\n"d, e"\n', [{"text": "a, b; c"}, {"text": "d, e"}]),
        ("in.csv", ",text\n0, a \n", [{"column_1": "0", "text": " a "}]),
        ("in.tsv", 'n\ttext\n1\t"Fine" he said\n', [{"n": "1", "text": '"Fine" he said'}]),
        ("in.csv", "Reviews, as of May\n\n" + CLEAN, RECORDS),
        ("in.csv", "Text;;\n;;\n" + table(RECORDS, ";"), RECORDS),
        ("in.csv", "Reviews\n\ntext\na", [{"text": "a"}]),
        ("in.txt", "a\ntext\nb", [{"text": "a"}, {"text": "text"}, {"text": "b"}]),
        ("in.csv", "id,text\n", []),
        ("in.csv", "", []),
        ("in.json", " [ ] ", []),
        ("in.json", '\ufeff[\r\n {"text": "]"},\r\n "b", 7\n]', [{"text": "]"}, {"text": "b"}]),
        ("in.txt", '[\n {"text": 1}]', [{"text": 1}]),
        ("in.txt", "[INFO] a", [{"text": "[INFO] a"}]),
        ("in.json", '{\n "text": "a"\n}', [{"text": "a"}]),
        ("in.json", '{"count": 1, "data": [{"text": "a"}]}', [{"text": "a"}]),
        ("in.txt", "a, b\r\n\r\n c\u2028d", [{"text": "a, b"}, {"text": " c\u2028d"}]),
        ("in.json", '\ufeff{"text": "a"}\r\n\r\n{"text": 1}', [{"text": "a"}, {"text": 1}]),
    ],
)
def test_other_shapes(passed, name, data, expected):
    assert passed(data, name) == expected


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("in.csv", "text\né\n".encode() + b"\xe9\n", "line 3 is not UTF-8.*--encoding"),
        ("in.csv", "text\nŁódź\n".encode("cp1250"), "line 2 is not UTF-8.*--encoding"),
        ("in.csv", "text\nab".encode("utf-16-le"), "line 1 has NUL bytes.*--encoding"),
        ("in.csv", "text\nab".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        ("in.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is opened"),
        ("in.csv", "text,text\na,b\n", "Two columns are named 'text'"),
        ("in.csv", "Text,TEXT\na,b\n", "could be the field 'Text' or 'TEXT'"),
        ("in.csv", "id,kind\n1,text\n2,image\n", "line 1 or line 2.*--header-line"),
        ("in.csv", "a,b;c\n1,2;3\n", "--delimiter"),
        ("in.csv", "Review\nGreat\nText\nBad\n", "line 1 or line 3"),
        ("in.txt", "Fine\nHello, text\nBad, very\n", "lines of text, or a table"),
        ("in.tsv", 'id\ttext\n1\t"Big\n2\tok\n3\t55"\n', "line 2.*--no-quotes"),
        ("in.xlsx", b"PK\3\4", "spreadsheet"),
        ("in.jsonl", '[{"text": "a"}]', "one JSON document"),
        ("in.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3, column 1: It is no JSON"),
        ("in.json", '[{"text": "a"},', "line 1.*no JSON"),
        ("in.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2.*More follows"),
        ("in.json", '{"a": [{"text": 1}], "b": [{}]}', "may be 'a' or 'b'"),
        ("in.jsonl", "id,text\n", "No record"),
        ("in.parquet", "PAR1", "cannot be read as Parquet"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_named(passed, tmp_path, name, data, said):
    with pytest.raises(InputError, match=said):
        passed(data, name)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_byte_that_is_no_text_is_found_in_any_line(passed, ending):
    for line in random.Random(0).sample(range(2, 4000), 5):
        lines = ["text", *["żółw".ljust(9)] * 4000]
        lines[line - 1] = "caf\udce9"
        with pytest.raises(InputError, match=f"line {line} is not UTF-8"):
            passed(ending.join(lines).encode(errors="surrogateescape"))


def test_options_settle_it(passed, tmp_path):
    assert passed("text\nŁódź".encode("cp1250"), encoding="cp1250") == [{"text": "Łódź"}]
    assert passed(CLEAN.encode("utf-16-le"), encoding="utf-16-le") == RECORDS
    assert passed("text\nПривет".encode("cp1251"), encoding="cp1251") == [{"text": "Привет"}]
    pipeline, source, output = (tmp_path / name for name in ("job.toml", "in.csv", "out.jsonl"))
    run(pipeline, source, output, encoding="latin-1")
    assert read_jsonl(output) == [{"text": "Ïðèâåò"}]
    assert passed("by,me\nn,text\n1,a", header_line=2) == [{"n": "1", "text": "a"}]
    assert passed("n:text\n1:a,b", delimiter=":") == [{"n": "1", "text": "a,b"}]
    assert passed('n,text\n1,"a\n2,b', quotes=False)[0] == {"n": "1", "text": '"a'}
    with pytest.raises(InputError, match="delimiter has no effect"):
        passed("{}", "in.jsonl", delimiter=";")


def test_a_bad_row_fails_alone_with_its_line(passed, tmp_path):
    assert len(passed('id,text\n1,"a\nb"\n2,c,d\n3,e\n', said=(said := []))) == 2
    assert "line 4: It has 3 cells" in said[-1]
    deep = '{"text": ' + "[" * 100 + "]" * 100 + "}"
    lines = ['{"text": 1}', '{"text": ', "7", '{"text": 1, "text": 2}', deep, "[" * 10**5]
    assert passed("\n".join(lines), "in.jsonl") == [{"text": 1}]
    failures = read_jsonl(tmp_path / "out.jsonl.failed.jsonl")
    assert [(one["line"], one["record"]["line"]) for one in failures] == [
        (number, line.strip()) for number, line in enumerate(lines, 1) if number > 1
    ]


def test_json_is_written_as_it_was_typed(passed):
    line = r'{"text": "007", "a": [1.10, 1e400, 0.5, -0.0], "b": 12345678901234567890123, "c": '
    line += r'{"é": null, "d": true}, "e": "\ud800\n"}' + "\n"
    assert passed(line, "in.jsonl", "again.jsonl").read_text() == line
    array = f"[\n{line.strip()},\n{line}]\n"
    assert passed(array, "in.json", "again.json").read_text() == array
    assert passed("", "in.jsonl", "none.json").read_text() == "[]\n"


def test_no_cell_is_a_formula(passed, tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", " =1"]
    safe = ["-2", "+1.5", "007", "a;=1", "", "a=b"]
    write_jsonl(tmp_path / "in.jsonl", [{"text": text, "=n": -1} for text in risky + safe])
    text = passed(None, "in.jsonl", "out.csv").read_text()
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["text", "'=n"] and '"a;=1"' in text
    assert rows == [[cell, "-1"] for cell in ["'" + one for one in risky] + safe]


def test_random_tables_come_back_whole(passed):
    chance = random.Random(0)

    def cell():
        return "x" + "".join(chance.choices("ab é€,;|\t\n\"'{}", k=chance.randint(0, 8)))

    for _ in range(40):
        names = [*chance.sample(["id", "note", "a b"], chance.randint(0, 3)), "text"]
        records = [{name: cell() for name in names} for _ in range(chance.randint(1, 8))]
        text = table(records, chance.choice(",;\t"))
        data = text.encode(chance.choice(["utf-8", "utf-16", "utf-8-sig"]))
        assert passed(data) == records, text
        with passed(data, output="out.csv").open(newline="") as file:
            assert list(csv.DictReader(file)) == records


def test_parquet_keeps_its_types(passed, tmp_path):
    columns = {
        "text": ["a", "007"],
        "small": pa.array([1, None], pa.int8()),
        "when": pa.array([1, 10**18 + 1], pa.timestamp("ns", "UTC")),
        "time": pa.array([1, 1000], pa.time64("ns")),
        "day": [datetime.date(2020, 1, 2), None],
        "price": [decimal.Decimal("1.50"), decimal.Decimal("2.00")],
        "blob": [b"\0\xff", b""],
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "parts": [{"a": [1.5]}, None],
        "table": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    again = pq.read_table(passed(None, "in.parquet", "out.parquet"))
    assert again.equals(pq.read_table(tmp_path / "in.parquet"))
    first = passed(None, "in.parquet")[0]
    assert (first["day"], first["price"], first["blob"]) == ("2020-01-02", 1.5, "AP8=")


def test_a_parquet_column_fits_all_its_values(passed, tmp_path):
    records = [{"text": "a", "n": 1, "mixed": 1, "late": None, "none": {}, "b": [1.5, True]}] * 1500
    records.append({"text": "b", "n": 1.5, "mixed": "x", "late": {"a": 1}, "new": [1]})
    write_jsonl(tmp_path / "in.jsonl", records)
    first, *_, last = pq.read_table(passed(None, "in.jsonl", "out.parquet")).to_pylist()
    assert first == records[0] | {"mixed": "1", "none": "{}", "new": None, "b": "[1.5, true]"}
    assert last == records[-1] | {"none": None, "b": None}
