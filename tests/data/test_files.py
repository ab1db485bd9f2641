import csv
import gzip
import io
import json
import os
import pickle
import random
import sys
from types import SimpleNamespace

import psutil
import pytest

from surefoot.config import DataSpec
from surefoot.data import load_data, read_rows, write_rows
from surefoot.data.readers import text
from surefoot.errors import InputError

ROWS = [
    {"prompt": '你好, "世界"; 再见', "completion": "第一行\n第二行"},
    {"prompt": "What is 2+2?", "completion": "007"},
    {"prompt": "tab\there", "completion": "a|b"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", rows=ROWS):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return DataSpec(name=name)

    return save


def rows_of(spec):
    return [row for _, _, row in read_rows(spec)]


TEXTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "comma.csv": table(),
    "semicolon.CSV": "sep=;\n" + table(";"),
    "title.csv": "My questions,\n\n" + table() + ",\n\n",
    "tab.tsv": table("\t"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030"])
def test_files_as_people_save_them(save, name, encoding):
    for ending in ("\n", "\r\n", "\r"):
        content = TEXTS[name].replace("\n", ending).encode(encoding)
        assert rows_of(save(name, content)) == ROWS
        assert rows_of(save(name + ".gz", gzip.compress(content))) == ROWS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "café für Zoë"),
        ("cp1252", "It’s 5 €"),
        ("cp1252", "10 °C"),
        ("cp1251", "Привет"),
        ("koi8-r", "Привет, как дела?"),
        ("cp1250", "Žluťoučký kůň"),
        ("shift_jis", "こんにちは世界"),
        ("euc-kr", "안녕하세요"),
        ("gbk", "你好，世界"),
        ("big5", "你好，世界。這是"),
    ],
)
def test_an_encoding_is_detected_and_said(save, caplog, encoding, text):
    file = save("a.jsonl", f'{{"prompt": "{text}", "completion": "yes"}}\n'.encode(encoding))
    assert rows_of(file) == [{"prompt": text, "completion": "yes"}]
    assert "is not UTF-8, and is read as" in caplog.text


def test_a_given_encoding_wins(save, caplog):
    file = save("a.txt", "café".encode("cp1252"))
    assert rows_of(DataSpec(name=file.name, encoding="cp1251")) == [{"text": "cafй"}]
    assert not caplog.text
    with pytest.raises(ValueError, match="knows no such encoding"):
        DataSpec(name=file.name, encoding="base64")


@pytest.mark.parametrize("seed", range(20))
def test_any_rows_read_back_wherever_the_pieces_end(save, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(text, "PIECE_BYTES", rng.randint(24, 90))

    def words():
        return "x" + "".join(rng.choices('ab ,;\t\n"\\{}[]é中😀\u2028', k=rng.randint(0, 60)))

    rows = [{"prompt": words(), "completion": words()} for _ in range(25)]
    for name in ("out.jsonl", "out.jsonl.gz"):
        write_rows(name, rows)
        assert list(read_rows(DataSpec(name=name))) == [(name, n, row) for n, row in enumerate(rows, 1)]
    assert rows_of(save("a.json", json.dumps(rows, indent=rng.choice([None, 1])))) == rows
    assert rows_of(save("a.csv", table(rng.choice(",;\t"), rows))) == rows


def test_lines_are_those_of_the_file(save):
    assert [line for _, line, _ in read_rows(save("a.csv", "Title\n\n" + table()))] == [4, 6, 7]
    assert [line for _, line, _ in read_rows(save("a.json", json.dumps(ROWS, indent=1)))] == [2, 6, 10]


def test_tables_without_header_or_quotes_and_plain_lines(save):
    spec = save("a.txt", '1\t2.5\t"Good" film\n2\t-1\ttext\n3\t0\t"Dull\n')
    examples = load_data(spec, "prompts", {"prompt": "3"}, 0).examples
    assert [example.prompt for example in examples] == ['"Good" film', "text", '"Dull']
    assert rows_of(save("b.txt", "One, two.\n\nThree\n")) == [{"text": "One, two."}, {"text": "Three"}]
    assert rows_of(save("c.csv", 'q, a\nWhy, "So, there"\n')) == [{"q": "Why", "a": "So, there"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL[:-5], "a.jsonl:3: the JSON is cut off"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b",\n{"text": "c"}\n', "a.jsonl:2: not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "a.json:1: the JSON is cut off"),
        ("a.jsonl", '{"a": ' * 100_000, "a.jsonl:1: RecursionError"),
        ("a.jsonl", JSONL.encode() + b'{"text": "\xff"}\n', "a.jsonl:4: not utf-8"),
        ("a.jsonl", "", "a.jsonl holds no rows"),
        ("a.csv", "prompt,completion\n", "a.csv holds no rows"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "a.csv:3: 3 cells, but the table has 2"),
        ("a.csv", 'prompt,completion\na,b\nc,"d', "a.csv:3: a quoted cell is cut off"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nb"\nc\t"d', "a.tsv:[34]: .* cut off"),
        ("a.csv", "prompt,completion\na,b\nc", "a.csv:3: the last row is cut off"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "gzip file is cut off"),
        ("a.parquet", b"PAR1 and no more", "cut off or is not parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.pkl", pickle.dumps(ROWS)[:-9], "Cannot read a.pkl"),
        ("a.pkl", pickle.dumps(ROWS[0]), "a.pkl holds a dict"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_damaged_files_are_refused_by_line(save, name, content, message):
    with pytest.raises(InputError, match=message):
        rows_of(save(name, content))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.csv", "text\n"), ("a.txt", "a\n")]
)
def test_a_huge_row_is_refused_without_reading_it_all(save, name, start):
    megabyte = gzip.compress(b"x" * 2**20)
    with pytest.raises(InputError, match=r":2: the row is over the limit of 64 MB"):
        rows_of(save(name + ".gz", gzip.compress(start.encode()) + megabyte * 2000))


def test_pickles_hold_plain_data_only(save, tmp_path, monkeypatch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for protocol in range(6):
        assert rows_of(save("a.pkl", pickle.dumps(ROWS, protocol))) == ROWS
    with pytest.raises(InputError, match=r"would import \w+\.mkdir"):
        rows_of(save("a.pkl", pickle.dumps([MakesFolder()])))
    assert not (tmp_path / "made").exists()
    monkeypatch.setattr(text, "ROW_LIMIT", 1000)
    endless = {}
    endless["text"] = endless
    with pytest.raises(InputError, match=r"a\.pkl:1: the row is over"):
        rows_of(save("a.pkl", pickle.dumps([endless])))


def test_a_pickle_that_is_too_large_is_refused_before_it_is_loaded(save, monkeypatch):
    claims_a_gigabyte = b"\x80\x04X" + (2**30).to_bytes(4, "little") + b"x"
    with pytest.raises(InputError, match="a row is over the limit of 64 MB"):
        rows_of(save("a.pkl", claims_a_gigabyte))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    assert rows_of(save("a.pkl.gz", gzip.compress(pickle.dumps(ROWS)))) == ROWS
    content = pickle.dumps([{"text": str(number)} for number in range(10**5)])
    for name, stored in (("a.pkl", content), ("a.pkl.gz", gzip.compress(content))):
        with pytest.raises(InputError, match="half of the free memory"):
            rows_of(save(name, stored))


def test_a_sample_of_the_rows(save, caplog):
    save("a.txt", "".join(f"{number}\n" for number in range(100)))
    numbers = [int(row["text"]) for row in rows_of(DataSpec(name="a.txt", sample=10))]
    assert numbers == sorted(set(numbers)) and len(numbers) == 10 and max(numbers) > 50
    assert len(rows_of(DataSpec(name="a.txt", sample=500))) == 100 and "fewer than its sample" in caplog.text


def test_a_parquet_row_reads_as_it_would_alone(tmp_path):
    import pyarrow.parquet

    def row(arguments, gold):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        turns = [{"role": "user", "content": "Go"}, call, {"role": "tool", "content": "ok"}]
        return {"prompt": turns, "reward_model": {"ground_truth": gold}}

    rows = [row({"city": "Oslo"}, {"inputs": ["1"], "outputs": ["2"]}), row({"n": 0}, {"assert_case": ["assert f()"]})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    examples = load_data(DataSpec(name=str(tmp_path / "a.parquet")), "prompts", {}, 0).examples
    assert [example.gold for example in examples] == [row["reward_model"]["ground_truth"] for row in rows]
    assert [e.prompt[1]["tool_calls"][0]["function"]["arguments"] for e in examples] == [{"city": "Oslo"}, {"n": 0}]


def test_folders_and_globs(save):
    for name in ("set/train-1.jsonl", "set/train-0.jsonl", "set/test.jsonl", "set/README.md"):
        save(name, json.dumps({"text": name}))
    train = [{"text": "set/train-0.jsonl"}, {"text": "set/train-1.jsonl"}]
    assert rows_of(DataSpec(name="set", split="train")) == rows_of(DataSpec(name="set/train*")) == train
    with pytest.raises(InputError, match="has the splits test, train"):
        rows_of(DataSpec(name="set"))


def test_only_hub_names_go_to_the_hub(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    save("set/train.jsonl", JSONL)
    for name in ("set/trian.jsonl", "set/train", "sets/train.jsonl"):
        with pytest.raises(InputError, match=r"Did you mean set/train\.jsonl\?"):
            rows_of(DataSpec(name=name))
    with pytest.raises(InputError, match=r"\.\[hub\]"):
        rows_of(DataSpec(name="owner/name"))


def test_hub_data_sets_and_python_objects(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(test=dataset.select([0]), train=dataset)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, subset, split, revision: splits[split] if split else splits
    )
    assert rows_of(DataSpec(name="owner/name")) == ROWS
    assert rows_of(DataSpec(name="owner/name", split="test")) == ROWS[:1]
    dataset.save_to_disk(tmp_path / "saved")
    assert rows_of(DataSpec(name=str(tmp_path / "saved"))) == ROWS
    for rows in (ROWS, iter(ROWS), dataset, splits, dataset.to_pandas(), dataset.to_dict(), dataset.data.table):
        assert rows_of(DataSpec(name="<python>", rows=rows)) == ROWS
    features = datasets.Features(prompt=datasets.Value("string"), images=[datasets.Image()])
    pictures = datasets.Dataset.from_list([{"prompt": "?", "images": [{"bytes": b"raw", "path": None}]}], features)
    assert load_data(DataSpec(name="<python>", rows=pictures), "prompts", {}, 0).examples[0].images == (b"raw",)
