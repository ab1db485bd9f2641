import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rewards.grading import grade, graders, sample

from surefoot.errors import InputError
from surefoot.groups import Score

KEY = "sk-stand-in"


class StandIn(BaseHTTPRequestHandler):
    """Repeats the question as its verdict, unless the question names a fault."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = body["messages"][0]["content"]
        self.server.asked[question] += 1
        self.server.seen.add((self.path, body["model"], self.headers["Authorization"]))
        if question == "hang":
            return time.sleep(1)
        if question == "together":
            self.server.barrier.wait(20)
        busy = question == "down" or (question == "busy" and self.server.asked[question] == 1)
        self.send_response(401 if question == "refuse" else 503 if busy else 200)
        self.end_headers()
        reply = {"busy": "7", "together": "10", "refuse": f"bad key {KEY}"}.get(question, question)
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.asked, server.seen, server.barrier = Counter(), set(), threading.Barrier(3)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def judge(server, **options):
    options = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m", "template": "{completion}"} | options
    return graders([{"name": "judge", "options": options}], timeout=0.2)


def test_marks_retries_and_failures(server):
    texts = ["Score: 2 {x}, no: **Score:** 8/10", "busy", "Score: 11", "fine", "down", "refuse", "hang"]
    with judge(server, concurrency=1, retries=1, backoff=0.01, timeout=0.4) as pool:
        scores = [one["judge"] for one in grade(pool, map(sample, texts))]
    assert scores[:2] == [Score(0.8), Score(0.7)]
    assert [(score.value, score.status) for score in scores[2:]] == [(None, "error")] * 4 + [(None, "timeout")]
    assert [server.asked[text] for text in texts] == [1, 2, 1, 1, 2, 1, 2]
    assert server.seen == {("/v1/chat/completions", "m", f"Bearer {KEY}")}
    assert "HTTP 401" in scores[5].detail and "bad key" in scores[5].detail and KEY not in repr(scores)


def test_requests_overlap_even_with_one_grading_process(server):
    with judge(server, concurrency=3) as pool:
        assert grade(pool, [sample("together")] * 3) == [{"judge": Score(1.0)}] * 3


def test_the_template_takes_columns(server):
    with judge(server, template="{prompt}|{completion}|{answer}|{rubric} Score: {scale}", scale=5) as pool:
        assert grade(pool, [sample("{answer}", 0, rubric="short")]) == [{"judge": Score(1.0)}]
        with pytest.raises(InputError, match=r"\{rubric\}"):
            pool.check([sample("").example])
    assert list(server.asked) == ["Q|{answer}|0|short Score: 5"]


@pytest.mark.parametrize(
    "options", [{"api_key": KEY}, {"key_env": KEY}, {"key_env": "NOT_SET"}, {"url": f"http://me:{KEY}@127.0.0.1/v1"}]
)
def test_a_key_comes_only_from_the_environment(server, options):
    with pytest.raises(InputError, match=next(iter(options))) as refusal:
        judge(server, **options)
    assert KEY not in str(refusal.value)
