import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.batch.tasks import Task, load_tasks, loader
from orchestrator.errors import InputError


@pytest.fixture
def load(tmp_path):
    (tmp_path / "ws").mkdir()
    (tmp_path / "ws" / "seen.py").touch()
    (tmp_path / "hidden.py").touch()
    (tmp_path / "seen.py").touch()

    def load(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(tmp_path / name)

    return load


@pytest.fixture
def refusal(load):
    def refusal(name, content):
        with pytest.raises(InputError) as caught:
            load(name, content)
        return str(caught.value)

    return refusal


def line(**fields):
    return json.dumps({"id": "a", "description": "d", **fields}) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", line(workspace="ws", setup="s", check="c", check_files=["hidden.py"], timeout=90, tags=["x", "y"])),
        ("t.csv", 'id,description,workspace,setup,check,check_files,timeout,tags\na,d,ws,s,c,hidden.py,90,"x, y"'),
        (
            "t.tsv",
            "ID\tDescription\tWorkspace\tSet-up\tCheck\tCheck Files\tTimeout\tTags\n"
            "a\td\tws/\ts\tc\t['hidden.py']\t1.5m\tx;y",
        ),
    ],
)
def test_every_field_is_read(load, tmp_path, name, content):
    expected = Task("a", "d", tmp_path / "ws", "s", "c", (tmp_path / "hidden.py",), 90, ("x", "y"))
    assert load(name, content) == [expected]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", '\ufeff{"id":"007","description":"x"}\r\n\r\n// note\r\n\ufeff{"id":1.10,"description":"y"}'),
        ("t.json", '// note\n[\n{"id":"007","description":"x","check":null},\n{"id":1.10,"description":"y"},\n]'),
        ("t.json", '{\n "id": "007",\n "description": "x"\n}\n{\n "id": 1.10,\n "description": "y"\n}'),
        ("tasks", '[{"id":"007","description":"x"},{"id":"1.10","description":"y"}]'),
        ("t.csv", "\ufeffsep=;\r\nMy tasks;;\r\n\r\nID;Description;Check\r\n007;x;N/A\r\n;;\r\n1.10;y\r\n"),
        ("t.CSV", 'id, description\r007, "x"\r1.10, y\r'),
        ("t.csv", "id,description\n007,x,\n1.10,y,\n"),
        ("t.csv", ",id,description\n0,007,x\n1,1.10,y\n"),
        ("t.csv", "id,description\n007,x\nid,description\n1.10,y\n"),
        ("t.txt", "description\tid\tnotes\nx\t007\thello\ny\t1.10\t\n"),
    ],
)
def test_files_as_people_save_them(load, name, content):
    assert load(name, content) == [Task("007", "x"), Task("1.10", "y")]


def test_ids_stay_as_written(load):
    ids = ["1e3", "1000", "1.0", "1.10", "1.1", "-0", "9" * 30]
    tasks = load("t.jsonl", "\n".join(f'{{"id": {id}, "description": "d"}}' for id in ids))
    assert [task.id for task in tasks] == ids
    assert [task.id for task in load("t.csv", "id,description\nNA,d\n../x,d\nnull,d")] == ["NA", "../x", "null"]


def test_every_fault_is_listed_with_its_line(refusal):
    message = refusal(
        "t.jsonl",
        line() + "{oops\n\n" + line(timeout="soon", workspace="gone") + '{"id": "b"}\n{"id": "c"}\n3\n',
    )
    assert message.splitlines()[1:] == [
        "  line 2: not valid JSON at column 2: Expecting property name enclosed in double quotes",
        "  line 4: 'timeout' must be a time such as 90, 90s, 15m or 2h, not 'soon'",
        "  line 4: 'workspace' 'gone' does not exist (paths are relative to the task file)",
        "  line 4: the id 'a' is already used on line 1",
        "  lines 5-6: 'description' is missing or empty",
        '  line 7: a task must be an object, such as {"id": "a", "description": "..."}',
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.json", '[\n{"id": "a",\n"description": "d"},\n\n{"id": "b"}]', "line 5: 'description' is missing"),
        ("t.json", '[\n{"id": "a", "description": "d"},\n', "line 2: not valid JSON at column 33: the array is never"),
        ("t.json", f"[{line()}]\n[{line(id='b')}]", "line 3: not valid JSON at column 1: text follows"),
        ("t.csv", 'id,description\na,"two\nlines"\nb,\n', "line 4: 'description' is missing"),
        ("t.csv", 'id,description\na,"open\nb,d\n', 'line 2: a cell that starts with "'),
        ("t.csv", "id,description,check\na,one, two,c\n", "line 2: there are more cells"),
        ("t.csv", "id,description,check\na,d,\nb,one, two,\n", "line 3: there are more cells"),
        ("t.csv", "id,description,\na,d,pytest\n", "line 2: there are more cells"),
        ("t.csv", "id,description,check,Check\na,d,c,\n", "line 2: 'check' is given twice"),
        ("t.csv", "id;description;timeout\na;d;1.800\n", "fraction or thousands"),
        ("t.csv", "a,d\n", "header with the columns"),
        ("t.csv", "id,description\n", "holds no tasks"),
        ("t.csv", "id,description\na,café".encode("cp1252"), "line 2: not UTF-8"),
        ("t.tsv", "id\tdescription".encode("utf-16"), "line 1: not UTF-8"),
        ("t.jsonl", '{"id": "a", "description": "d", "check": "c", "check": ""}', "'check' is given twice"),
        ("t.jsonl", line(check=True), "'check' must be text"),
        ("t.jsonl", line(check=1), "'check' must be a shell command"),
        ("t.jsonl", line(id="\ud800"), "half of a surrogate pair"),
        ("t.jsonl", line(timeout=0), "above 0"),
        ("t.jsonl", line(timeout=float("inf")), "must be a time"),
        ("t.jsonl", line(workspace="hidden.py"), "is not a folder"),
        ("t.jsonl", line(check_files="hidden.py"), "no 'check'"),
        ("t.jsonl", line(check="c", check_files=["x", "y"]), "'y' does not exist"),
        ("t.jsonl", line(check="c", check_files=["seen.py", "ws/seen.py"]), "two entries of one name"),
        ("t.jsonl", line(id="x" * 1001), "limit of 1,000 bytes"),
        ("t.jsonl", '{"_a":' + "[" * 101 + "]" * 101 + "}", "nested more than 100 deep"),
        ("t.json", "[" * 100_000, "nested more than 100 deep"),
        ("t.jsonl", "x\n" * 5000, "1,000 faults or more"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_faults(refusal, name, content, expected):
    assert expected in refusal(name, content)


@pytest.mark.parametrize("name", ["chek", "chekc", "checks", "check_cmd", "Check command", "test", "verify"])
def test_a_misspelt_check_is_refused(refusal, name):
    assert "did you mean 'check'?" in refusal("t.jsonl", line(**{name: "pytest"}))
    assert "did you mean 'check'?" in refusal("t.csv", f"id,description,{name}\na,d,pytest")


def test_an_unknown_field_in_place_of_a_check_is_refused(refusal):
    assert "line 2: unknown field 'oracle'" in refusal("t.jsonl", line(check="c") + line(id="b", oracle="c"))


def test_other_fields_are_ignored_with_a_warning_unless_marked_as_notes(load, caplog):
    assert load("t.jsonl", line(owner="me", _check="off", notes="n")) == [Task("a", "d")]
    assert caplog.messages == ["t.jsonl: ignoring the unknown fields 'owner'"]


def test_messages_hold_no_terminal_escapes(refusal):
    assert "\x1b" not in refusal("t.jsonl", line(id="\x1b[2J", timeout="\x1b[2J") * 2)


@pytest.mark.parametrize("limit", ["MAX_CHARACTERS", "MAX_LINES", "MAX_TASKS"])
def test_size_limits(refusal, monkeypatch, limit):
    monkeypatch.setattr(loader, limit, 2)
    assert "the limit of" in refusal("t.jsonl", line() + line(id="b") + line(id="c"))


@pytest.mark.parametrize(("suffix", "packer"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), ("", gzip)])
def test_w16_a_packed_file_is_read(load, refusal, monkeypatch, suffix, packer):
    assert load(f"t.jsonl{suffix}", packer.compress(f"// note\n{line()}".encode())) == [Task("a", "d")]
    assert load(f"t.csv{suffix}", packer.compress(b"[Sheet 1]\nid,description\na,d")) == [Task("a", "d")]
    assert "damaged or cut short" in refusal(f"t.jsonl{suffix}", packer.compress(line().encode())[:-6])
    monkeypatch.setattr(loader, "MAX_CHARACTERS", 1000)
    assert "past the limit" in refusal(f"t.jsonl{suffix}", packer.compress(b" " * 100_000))


def test_w16_a_file_of_another_kind_is_named(refusal):
    assert "Parquet" in refusal("t.parquet", b"PAR1\0\xff")
    assert "spreadsheet" in refusal("t.xlsx", b"PK\x03\x04\0")
    assert "git lfs pull" in refusal("t.jsonl", "version https://git-lfs.github.com/spec/v1\n")
    assert "tar archive" in refusal("t.tar.gz", gzip.compress(tarfile.TarInfo("t.jsonl").tobuf()))


def test_s23_a_word_for_nothing_may_be_meant(load, tmp_path):
    row, table = (
        line(workspace="NA", check="c", check_files="None", tags="NA"),
        "id,description,workspace,tags\na,d,NA,NA",
    )
    assert load("t.jsonl", row) == [Task("a", "d", check="c", tags=("NA",))]
    assert load("t.csv", table) == [Task("a", "d")]
    (tmp_path / "NA").mkdir()
    (tmp_path / "None").touch()
    assert load("t.jsonl", row) == [Task("a", "d", tmp_path / "NA", "", "c", (tmp_path / "None",), tags=("NA",))]
    assert load("t.csv", table) == [Task("a", "d", tmp_path / "NA")]


def test_editable_is_read_from_every_format(load, refusal):
    expected = [Task("a", "d", editable=("conftest.py", "tests/*.ini"))]
    assert load("t.jsonl", line(editable=["./conftest.py", "tests/*.ini"], table="users")) == expected
    assert load("t.csv", "id,description,Editable\na,d,conftest.py; tests/*.ini") == expected
    assert "not a path inside" in refusal("t.jsonl", line(editable="../x"))
    assert "did you mean 'editable'" in refusal("t.jsonl", line(editables="x"))


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_tasks(tmp_path / "gone.csv")


texts = st.text(st.sampled_from("ab0 ,;|\t\n\"'\\{[#é\u2028"), min_size=1).map(str.strip).filter(bool)


@given(st.dictionaries(texts, texts, min_size=1, max_size=5))
def test_all_formats_agree(tmp_path_factory, descriptions):
    rows = [{"id": id, "description": text} for id, text in descriptions.items()]
    files = {
        "t.json": json.dumps(rows, indent=1),
        "t.jsonl": "\n".join(json.dumps(r, ensure_ascii=False) for r in rows),
    }
    for name, separator in (("t.csv", ","), ("t.tsv", "\t")):
        out = io.StringIO()
        csv.writer(out, delimiter=separator).writerows([("id", "description"), *descriptions.items()])
        files[name] = out.getvalue()
    for name, content in files.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content.encode())
        assert load_tasks(path) == [Task(**row) for row in rows]


@given(st.sampled_from(["id,description,tags,timeout,workspace\n", '{"id":"a","description":"d","tags":', "["]), texts)
def test_any_text_gives_tasks_or_an_input_error(tmp_path_factory, start, rest):
    path = tmp_path_factory.getbasetemp() / "noise"
    path.write_bytes((start + rest).encode())
    try:
        assert all(task.id and task.description for task in load_tasks(path))
    except InputError as error:
        assert "noise" in str(error)


def test_a_check_file_keeps_its_place_inside_the_workspace(load):
    (task,) = load("t.jsonl", line(workspace=".", check="c", check_files=["ws/../seen.py", "ws/seen.py"]))
    assert [task.place_of(path) for path in task.check_files] == ["seen.py", "ws/seen.py"]


def test_a_short_row_gets_a_warning(load, caplog):
    load("t.csv", "id,description,check\na,d,c\nb,cut\nin two,c\n")
    assert "line 3 of the task file has fewer cells" in caplog.text
