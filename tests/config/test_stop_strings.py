import pytest

from surefoot.config import load_config, read_settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("####", ["####"]),
        ("Question: ", ["Question: "]),
        ("a,b", ["a,b"]),
        (r"\n\n", ["\n\n"]),
        (r'[\n,"[/INST]",42]', ["\n", "[/INST]", "42"]),
        ("null", []),
    ],
)
def test_on_the_command_line(text, expected):
    settings = read_settings(["model=m", "data=d", "rewards=math", f"rollout.stop={text}"])
    assert load_config(settings).rollout.stop == expected
