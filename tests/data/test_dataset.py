import os

import pytest

from surefoot.config import DataSpec
from surefoot.data import describe, load_data, write_rows
from surefoot.errors import InputError


def load(rows, purpose="prompts"):
    return load_data(DataSpec(name="<python>", rows=rows), purpose, {}, 0)


def test_skipped_rows_are_reported_once_and_too_many_stop_the_run(tmp_path, caplog):
    path = tmp_path / "sums.jsonl"
    write_rows(path, [{"prompt": "Q"}] * 8 + [{"promt": "Q"}, {"prompt": " "}])
    with pytest.raises(InputError, match=r"2 of 10 rows.*limits.skipped=0.1.*sums.jsonl:9"):
        load_data(DataSpec(name=str(path)), "prompts", {}, 0.1)
    caplog.clear()
    dataset = load_data(DataSpec(name=str(path), weight=2), "prompts", {}, 0.2)
    assert (dataset.name, dataset.weight, dataset.skipped) == ("sums", 2, {"no prompt": 2})
    dataset.skip(dataset.examples.pop(0), "too long")
    dataset.report(0.3)
    assert caplog.messages == [
        f"sums: skipped 2 of 10 rows: no prompt ({path}:9, {path}:10)",
        f"sums: skipped 1 of 10 rows: too long ({path}:1)",
    ]
    dataset.examples = []
    with pytest.raises(InputError, match="no row is left"):
        dataset.report(1)


def test_describe():
    example = load([{"question": "Q", "answer": 0, "image": {"bytes": b"abc"}}], None).examples[0]
    assert describe(example) == {
        "where": "<python>:1",
        "source": "data",
        "prompt": "Q",
        "replies": [{"content": "0", "score": 0}],
        "gold": 0,
        "images": ["<3 bytes>"],
    }


@pytest.mark.parametrize(
    ("name", "purpose", "count", "gold"),
    [
        ("gsm8k/train.jsonl", "prompts", 7473, "72"),
        ("gsm8k/test.jsonl", "demonstrations", 1319, "18"),
        ("math500/test.jsonl", "prompts", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("aime/aime24.parquet", "prompts", 30, "204"),
        ("mbpp/mbpp.jsonl", "prompts", 974, {"assert_case", "setup"}),
        ("code_contests/test.json", "prompts", 165, {"inputs", "outputs"}),
        ("oasst_zh/oaast_rm_zh.json", "preferences", 772, None),  # Three more rank a reply against itself.
        ("oasst_zh/oaast_sft_zh.json", "demonstrations", 689, None),
        ("llama_factory/dpo_en_demo.json", "preferences", 300, None),
        ("llama_factory/glaive_toolcall_en_demo.json", "demonstrations", 300, None),
        ("llama_factory/mllm_demo.json", "demonstrations", 6, None),
        ("puzzlevqa/color_grid.json", "prompts", 100, "orange"),
    ],
)
def test_public_files_need_no_mapping(public_data, name, purpose, count, gold):
    examples = load_data(DataSpec(name=str(public_data / name)), purpose, {}, 0.01).examples
    assert len(examples) == count
    assert (set(examples[0].gold) if isinstance(gold, set) else examples[0].gold) == gold
    assert all(os.path.isfile(image) for example in examples for image in example.images)
    assert bool(examples[0].images) == ("mllm" in name or "puzzle" in name)


def test_public_table_without_a_header(public_data):
    spec = DataSpec(name=str(public_data / "movie_reviews/movieReviewSnippets_GroundTruth.txt"))
    examples = load_data(spec, "demonstrations", {"text": "3"}, 0).examples
    assert (len(examples), examples[2].replies[0].content) == (10605, "Effective but too tepid biopic")
