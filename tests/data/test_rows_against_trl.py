"""Seeded rows of every shape that TRL takes, tokenised by TRL's own trainers and by us under the real templates.

The tokens are the same, except for these deliberate differences. Each is applied to TRL's side, exactly:

1. A reply ends at the token at which the model stops. What follows is not trained: white space, and Phi's second end
   token. A template that closes no turn gets the token that opens the next.
2. Each assistant turn of a conversation is trained as TRL trains a prompt and completion that end with that turn.
3. A reply always follows the generation prompt. Where the template's finished turn does not continue that prompt, TRL
   drops the prompt's end, and only our prompt is compared here. `test_real_templates.py` holds those replies.
4. A prompt that is a string is a user's turn. With `template='{prompt}{response}'` it is bare text, as in TRL.
5. The two texts of a pair without a prompt part between words, and TRL's inside one. What they share cancels out.
6. A reward model reads no end token that its template does not write.
7. Results are put in the order of their calls, and a template that takes one call a turn gets them one at a time.
8. A template that drops or refuses a system message gets its text in the first one, or else in the user's first turn.
9. DeepSeek's templates get arguments as JSON text, and the tools, which they leave out, in the system message.
   Templates that have no tools at all get no rows with tools here.
10. We train the reasoning that Gemma 4's template drops from an answer, and DeepSeek's from one that follows a result.
11. Text that spells a control token stays text. `test_rows_keep_their_meaning.py` holds that.
"""

import json
import os
import random
from dataclasses import dataclass
from itertools import groupby

import pytest
from real_templates import NAMES, WITH_OWN_TOOLS, real_tokenizer, tokenizer_for
from tiny import load_plain, make_tokenizer

from surefoot.data.encode import Encoder
from surefoot.data.rows.shapes import PURPOSES, parse_row
from surefoot.data.template import Template
from surefoot.data.template.from_text import PLAIN

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

ROUNDS = 60 if os.environ.get("SUREFOOT_TEST_ALL") else 4
WORDS = ["plum", "Oslo", "42", "3.5", "naïve", "e\u0301", "你好", "Привет", "مرحبا", "🙂", "👩\u200d🔬"]
WORDS += ["<b>", "{x}", "{{ y }}", "\\n", '"q"', "it's", "[1]", "a,b", "null", "%s"]
GAPS = [" "] * 6 + ["", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u2028", "\u3000"]
SWITCHES = [{"enable_thinking": True}, {"enable_thinking": False}, {"reasoning_effort": "high"}, {"unread": 1}]
ONE_CALL_A_TURN = ("gptoss", "llama3_1", "llama3_2")
QWEN3_5 = ("qwen3_5_nothink", "qwen3_5_think", "qwen3_6")
ONE_SYSTEM_MESSAGE = ("deepseek_r1_distill", "gemma3", "gptoss", "mistral", "mistral_v3", *QWEN3_5)
NO_LATER_SYSTEM_MESSAGE = (*ONE_SYSTEM_MESSAGE, "deepseekv3", "mistral_medium_3_5")


class Rows(random.Random):
    def text(self):
        words = "".join(self.choice(WORDS) + self.choice(GAPS) for _ in range(self.randint(0, 4)))
        before, after = (self.choice(GAPS) * (self.random() < 0.25) for _ in range(2))
        return f"{before}{words}w{self.randrange(10**6)}{after}"

    def turn(self, role):
        turn = {"role": role, "content": self.text()}
        if role == "assistant" and self.random() < 0.3:
            turn["reasoning_content"] = turn["thinking"] = turn["reasoning"] = self.text().strip()
        return turn

    def value(self, depth=0):
        makers = [self.text, lambda: self.randint(-9, 99), self.random, lambda: True, lambda: None]
        if depth < 2:
            makers += [lambda: [self.value(depth + 1)], lambda: {"k": self.value(depth + 1)}]
        return self.choice(makers)()

    def tool_turns(self, tools):
        calls = []
        for tool in self.sample(tools, self.randint(1, len(tools))):
            function = {"name": tool["function"]["name"], "arguments": {"p": self.value(), "q": self.value()}}
            calls.append({"id": f"{self.randrange(10**9):09d}", "type": "function", "function": function})
        results = []
        for call in calls:
            results.append(self.turn("tool") | {"name": call["function"]["name"], "tool_call_id": call["id"]})
        self.shuffle(results)
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    def tools(self):
        properties = {name: {"type": "string", "description": self.text()} for name in "pq"}
        parameters = {"type": "object", "properties": properties, "required": ["p"]}
        functions = [{"name": name, "description": self.text(), "parameters": parameters} for name in ("f", "g", "h")]
        return [{"type": "function", "function": function} for function in functions]

    def prompt(self, with_tools):
        """Returns the turns before a reply, and the row's other columns."""
        columns = {}
        if with_tools and self.random() < 0.5:
            columns["tools"] = self.tools()
        if self.random() < 0.3:
            columns["chat_template_kwargs"] = self.choice(SWITCHES)
        messages = [self.turn("system") for _ in range(self.choice([0, 0, 1, 1, 2]))]
        for exchange in range(self.randint(1, 3)):
            if exchange:
                messages += [self.turn("assistant")] + [self.turn("system")] * (self.random() < 0.15)
            messages.append(self.turn("user"))
            if "tools" in columns and self.random() < 0.7:
                messages += self.tool_turns(columns["tools"])
        return messages, columns


def for_template(messages, name):
    """Differences 7 to 9."""
    arranged = []
    for message in messages:
        calls = message.get("tool_calls", [])
        results = [each for call in calls for each in messages if each.get("tool_call_id") == call["id"]]
        if name.startswith("deepseek"):
            calls = [call | {"function": with_text_arguments(call["function"])} for call in calls]
        if results and name in ONE_CALL_A_TURN:
            for call, result in zip(calls, results, strict=True):
                arranged += [message | {"tool_calls": [call]}, result]
        elif calls:
            arranged += [message | {"tool_calls": calls}, *results]
        elif message["role"] != "tool":
            arranged.append(message)
    return arranged


def with_text_arguments(function):
    if isinstance(function["arguments"], str):
        return function
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def with_system_merged(messages, name, columns):
    if name.startswith("deepseek") and "tools" in columns:
        offer = f"<tools>\n{json.dumps(columns['tools'], ensure_ascii=False)}\n</tools>"
        if messages[0]["role"] == "system":
            messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{offer}"}, *messages[1:]]
        else:
            messages = [{"role": "system", "content": offer}, *messages]
    roles = [message["role"] for message in messages]
    has_later = "system" in roles[roles.index("user") :]
    if "system" in roles and name in (NO_LATER_SYSTEM_MESSAGE if has_later else ONE_SYSTEM_MESSAGE):
        text = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        first, *others = [message for message in messages if message["role"] != "system"]
        if name == "mistral_v3":
            return [first | {"content": f"{text}\n\n{first['content']}"}, *others]
        return [{"role": "system", "content": text}, first, *others]
    return messages


@pytest.fixture(scope="module")
def prepared(llama, models, tmp_path_factory):
    """Gives the rows that one of TRL's trainers makes of a row."""
    pair = {"prompt": "c", "chosen": "d", "rejected": "e"}
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
    settings["output_dir"] = tmp_path_factory.mktemp("trl")

    def trainer(kind, model, row, **own):
        config = getattr(trl, f"{kind}Config")(**settings, **own)
        rows = datasets.Dataset.from_list([row] * 2)
        return getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=rows, processing_class=make_tokenizer())

    trainers = {
        "sft": trainer("SFT", load_plain(llama), {"prompt": "c", "completion": "d"}),
        "dpo": trainer("DPO", llama, pair),
        "kto": trainer("KTO", llama, pair, loss_type="apo_zero_unpaired"),
        "reward": trainer("Reward", models("llama-scorer"), pair),
    }

    def prepare(kind, row, tokenizer):
        own = trainers[kind]
        own._tokenizer = tokenizer
        options = [False, None] if kind == "sft" else []
        # Unlike a table, this adds no nulls to the row.
        rows = datasets.IterableDataset(datasets.iterable_dataset.ExamplesIterable(lambda: [(0, dict(row))], {}))
        return list(own._prepare_dataset(rows, tokenizer, own.args, *options, "eval"))

    return prepare


def our_turns(encoder, row, kind):
    """By reply: the tokens before each run of trained tokens, and that run."""
    group = encoder.encode(parse_row(row, "rows.jsonl", 1, {}, PURPOSES[kind], "rows"), kind)
    replies = []
    for trajectory in group.trajectories:
        turns = {}
        for path in trajectory.paths():
            seen = group.prompt.tolist()
            for is_trained, run in groupby(path, trajectory.loss_mask.__getitem__):
                places = list(run)
                tokens = trajectory.tokens[places].tolist()
                if is_trained:
                    turns.setdefault(places[0], (list(seen), tokens))
                seen += tokens
        replies.append([turns[place] for place in sorted(turns)])
    return replies


def split_at_labels(row):
    start = row["labels"].count(-100)
    return row["input_ids"][:start], row["input_ids"][start:]


@dataclass
class Comparison:
    name: str
    prepared: object
    encoder: Encoder

    def __post_init__(self):
        self.tokenizer = self.encoder.template.tokenizer
        source = self.tokenizer.chat_template
        self.theirs = tokenizer_for(source)
        if self.name == "deepseek_r1_distill":  # It writes calls only where content is None, which transformers drops.
            source = source.replace("['content'] is none", "['content'] == ''")
            self.theirs.chat_template = source.replace("['content'] is not none", "['content'] != ''")

    def of_trl(self, kind, row, prompt):
        """`row` has `prompt` in its column of that name, or at the start of its other turns."""
        arranged = with_system_merged(for_template(prompt, self.name), self.name, row)
        if "prompt" in row:
            return self.prepared(kind, row | {"prompt": arranged}, self.theirs), arranged
        sides = {key: arranged + row[key][len(prompt) :] for key in ("messages", "chosen", "rejected") if key in row}
        return self.prepared(kind, row | sides, self.theirs), arranged

    def check_turn(self, ours, theirs, prompt, reply, columns):
        """Differences 1, 3 and 10."""
        decode = self.tokenizer.decode
        options = {"tools": columns.get("tools"), **columns.get("chat_template_kwargs", {})}
        asked = self.theirs.apply_chat_template(prompt, add_generation_prompt=True, **options)["input_ids"]
        assert decode(ours[0]) == decode(asked) and ours[0] == asked
        if theirs[0] != asked:
            assert reply["content"].strip() in decode(ours[1])
            return
        written = decode(theirs[1])
        stop = decode(ours[1][-1:])
        assert ours[1][-1] in self.encoder.template.stop_ids(None)
        if self.name.startswith("glm"):
            written += stop
        if self.name == "phi4_mini":
            written = written.removesuffix("</s>")
        if self.name.startswith("deepseek") and "reasoning" in reply and prompt[-1]["role"] == "tool":
            written = f"<think>\n{reply['reasoning']}\n</think>\n\n{written.lstrip(chr(10))}"
        if self.name == "gemma4" and "reasoning" in reply:
            written = f"<|channel>thought\n{reply['reasoning']}\n<channel|>{written}"
        assert decode(ours[1]) == written.rstrip() and ours[1] == self.tokenizer.encode(written.rstrip())


@pytest.fixture(params=NAMES)
def compared(request, public_data, prepared):
    tokenizer = real_tokenizer(public_data, request.param)
    return Comparison(request.param, prepared, Encoder(Template(tokenizer), len(tokenizer)))


def samples(name, shape):
    for seed in range(ROUNDS):
        rows = Rows(f"{name} {shape} {seed}")
        yield rows, *rows.prompt(with_tools=name in WITH_OWN_TOOLS)


def test_conversations(compared):
    for rows, prompt, columns in samples(compared.name, "messages"):
        row = {"messages": [*prompt, rows.turn("assistant")], **columns}
        (ours,) = our_turns(compared.encoder, row, "demonstration")
        messages = for_template(row["messages"], compared.name)
        places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for turn, index in zip(ours, places, strict=True):
            before = with_system_merged(messages[:index], compared.name, columns)
            own_row = {"prompt": before, "completion": [messages[index]], **columns}
            (theirs,) = compared.prepared("sft", own_row, compared.theirs)
            compared.check_turn(turn, split_at_labels(theirs), before, messages[index], columns)

        everything = Encoder(compared.encoder.template, compared.encoder.vocabulary, trained="all")
        (((first, rest),),) = our_turns(everything, row, "demonstration")
        (theirs,), _ = compared.of_trl("sft", row, prompt)
        assert compared.tokenizer.decode(first + rest) == compared.tokenizer.decode(theirs["labels"])
        assert first + rest == theirs["labels"] and len(first) == 1


def test_prompts_with_completions(compared):
    for rows, prompt, columns in samples(compared.name, "completion"):
        row = {"prompt": prompt, "completion": [rows.turn("assistant")], **columns}
        ((ours,),) = our_turns(compared.encoder, row, "demonstration")
        (theirs,), arranged = compared.of_trl("sft", row, prompt)
        compared.check_turn(ours, split_at_labels(theirs), arranged, *row["completion"], columns)

        row["label"] = rows.random() < 0.5
        assert our_turns(compared.encoder, row, "rating") == [[ours]]
        (theirs,), _ = compared.of_trl("kto", row, prompt)
        compared.check_turn(
            ours, (theirs["prompt_ids"], theirs["completion_ids"]), arranged, *row["completion"], columns
        )

        question, answer = rows.text(), rows.text()
        as_turns = {"prompt": [{"role": "user", "content": question}]}
        as_turns["completion"] = [{"role": "assistant", "content": answer}]
        ((ours,),) = our_turns(compared.encoder, {"prompt": question, "completion": answer}, "demonstration")
        (theirs,) = compared.prepared("sft", as_turns, compared.theirs)
        compared.check_turn(ours, split_at_labels(theirs), as_turns["prompt"], *as_turns["completion"], {})


def test_pairs(compared):
    for rows, prompt, columns in samples(compared.name, "pair"):
        sides = {side: [rows.turn("assistant")] for side in ("chosen", "rejected")}
        explicit = {"prompt": prompt, **sides, **columns}
        implicit = {side: prompt + reply for side, reply in sides.items()} | columns
        for row in (explicit, implicit):
            (theirs,), arranged = compared.of_trl("dpo", row, prompt)
            (scored,), _ = compared.of_trl("reward", row, prompt)
            likelihoods = our_turns(compared.encoder, row, "preference")
            scores = our_turns(compared.encoder, row, "comparison")
            for side, (turn,), ((read, _),) in zip(sides, likelihoods, scores, strict=True):
                compared.check_turn(
                    turn, (theirs["prompt_ids"], theirs[f"{side}_ids"]), arranged, *sides[side], columns
                )
                assert compared.tokenizer.decode(read) == compared.tokenizer.decode(scored[f"{side}_ids"])
                assert read == scored[f"{side}_ids"]


def test_bare_text(prepared):
    tokenizer = tokenizer_for(None)
    encoder = Encoder(Template(tokenizer, PLAIN), len(tokenizer))
    scorer = Encoder(Template(tokenizer_for(None), PLAIN, closes=False), len(tokenizer))
    for seed in range(10 * ROUNDS):
        rows = Rows(seed)
        prompt, chosen, rejected = rows.text(), rows.text(), rows.text()
        chosen += rows.choice(["", tokenizer.eos_token])
        (theirs,) = prepared("sft", {"text": chosen}, tokenizer)
        assert our_turns(encoder, {"text": chosen}, "demonstration") == [[(theirs["labels"][:1], theirs["labels"][1:])]]
        row = {"prompt": prompt, "completion": chosen}
        (theirs,) = prepared("sft", row, tokenizer)
        assert our_turns(encoder, row, "demonstration") == [[split_at_labels(theirs)]]

        explicit = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        unpaired = prepared("kto", explicit, tokenizer)
        assert our_turns(encoder, explicit, "rating") == [
            [(row["prompt_ids"], row["completion_ids"])] for row in unpaired
        ]
        implicit = {"chosen": f"{prompt} {chosen}", "rejected": f"{prompt} {rejected}"}
        for row in (explicit, implicit):
            (theirs,) = prepared("dpo", row, tokenizer)
            (scored,) = prepared("reward", row, tokenizer)
            sides = zip(our_turns(encoder, row, "preference"), our_turns(scorer, row, "comparison"), strict=True)
            for side, (((before, trained),), ((read, _),)) in zip(("chosen_ids", "rejected_ids"), sides, strict=True):
                assert before + trained == theirs["prompt_ids"] + theirs[side]
                assert before == theirs["prompt_ids"] or (row is implicit and len(before) < len(theirs["prompt_ids"]))
                assert [*read, tokenizer.eos_token_id] == scored[side]
