from tiny import write_jsonl

import surefoot


def test_a_run_opens_from_its_path_as_text(tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 0.5}])
    run = surefoot.Run(str(tmp_path))
    assert run == surefoot.Run(path=tmp_path)
    assert run.metrics == [{"step": 1, "loss": 0.5}]
    assert run.final == tmp_path / "final"
