"""Chats in the forms that data sets use, tool calls, and where the answers lie."""

import json

import numpy as np
import pytest
from command_line import assert_refused, succeed, working_in
from published import TEMPLATE, write_tiny

import gradloom as gl
from gradloom.data.text import chat_template
from gradloom.errors import DataError

ARGUMENTS = '{"city": "Évora"}'
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(contents)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("records") / "llama", "llama")


@pytest.fixture
def read(llama, tmp_path):
    """From a record to its whole text, the text that is learnt, and the file's description."""
    tokenizer = gl.load(llama).preprocessing

    def read(record, template=TEMPLATE):
        tokenizer.chat_template = template
        (tmp_path / "c.json").write_text(json.dumps([record] * 2, indent=1))
        data = gl.data.chats(tmp_path / "c.json", tokenizer, context=10**6)
        ((tokens, targets),) = data.validation
        text = tokenizer.decode(np.trim_zeros(tokens[0], "b"))
        return text, tokenizer.decode(targets[targets != -100]), data.description

    return read


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "a", "input": "", "output": "b"}, turns("a", "b")),
        ({"instruction": "a", "input": "c", "output": 7}, turns("a\n\nc", "7")),
        ({"instruction": "a", "context": "c", "response": "b"}, turns("a\n\nc", "b")),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, turns("a", "b", "c", "d")),
        ({"prompt": "a", "completion": "b"}, turns("a", "b")),
        ({"prompt": turns("a"), "completion": turns("a", "b")[1:]}, turns("a", "b")),
        (
            {"system": "s", "question": "a", "answer": "b"},
            [{"role": "system", "content": "s"}, *turns("a", "b")],
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            turns("a", "b"),
        ),
        ({"messages": turns("a", [{"type": "text", "text": "b"}])}, turns("a", "b")),
    ],
)
def test_each_form_is_read_as_its_messages(read, record, messages):
    text, learnt, _ = read(record)
    assert text + "\n" == "".join(
        f"<|start|>{x['role']}\n{x['content']}<|end|>\n" for x in messages
    )
    assert learnt == "".join(f"{x['content']}<|end|>" for x in messages if x["role"] == "assistant")


def chat_with_call(answer):
    result = {"role": "tool", "tool_call_id": "1", "content": {"sky": "clear"}}
    messages = [*turns("a"), {"role": "assistant"} | answer, result, turns("", "Sunny.")[1]]
    return {"messages": messages * 2, "tools": [{"name": "weather"}]}


ANSWERS_THAT_CALL = [
    {"content": None, "tool_calls": [CALL]},
    {"content": "", "tool_calls": [CALL]},
    {"tool_calls": [{"name": "weather", "arguments": json.loads(ARGUMENTS)}]},
    {"content": None, "function_call": CALL["function"]},
    {"role": "function_call", "content": json.dumps(CALL["function"])},
]


@pytest.mark.parametrize("answer", ANSWERS_THAT_CALL)
@pytest.mark.parametrize(
    ("condition", "arguments"),
    [
        ("message.tool_calls", "call.function.arguments | tojson"),
        ("'tool_calls' in message", "call.function.arguments"),
        ("message.content is none", "'' + call.function.arguments"),
    ],
)
def test_a_call_is_learnt_where_the_template_writes_it(read, answer, condition, arguments):
    calls = (
        f"{{% if {condition} %}}{{% for call in message.tool_calls %}}{{{{ call.function.name }}}}"
        f"{{{{ {arguments} }}}}{{% endfor %}}{{% else %}}{{{{ message.content }}}}{{% endif %}}"
    )
    template = "{{ tools | tojson }}" + TEMPLATE.replace("{{ message.content }}", calls)
    text, learnt, description = read(chat_with_call(answer), template)
    assert learnt == f"weather{ARGUMENTS}<|end|>Sunny.<|end|>" * 2
    assert text.startswith('[{"name": "weather"}]') and '{"sky": "clear"}' in text
    assert "left out" not in description


@pytest.mark.parametrize(
    "answer", [*ANSWERS_THAT_CALL, {"content": "Wait.", "tool_calls": [CALL]}, {"content": None}]
)
def test_an_answer_that_the_text_does_not_show_is_left_out_and_counted(read, answer):
    text, learnt, description = read(chat_with_call(answer))
    assert learnt == "Sunny.<|end|>" * 2 and "None" not in text
    assert "does not write: 4." in description


def test_a_file_of_nothing_but_such_answers_says_so(read):
    with pytest.raises(DataError, match=r"they are empty.*: 2"):
        read({"instruction": "a", "output": ""})


@pytest.mark.parametrize(
    ("template", "is_linear"),
    [
        (TEMPLATE, True),
        (TEMPLATE.replace("{% endif", "{% else %}<|start|>the end{% endif"), True),
        ("A default system message.\n" + TEMPLATE, True),
        (TEMPLATE.replace("}}{% endfor", "}}[{{ loop.index }}]{% endfor"), False),
    ],
)
def test_a_long_chat_has_all_its_answers_for_linear_work(read, monkeypatch, template, is_linear):
    render, rendered = chat_template.render, []

    def counting(source, variables):
        rendered[-1] += len(variables["messages"])
        return render(source, variables)

    monkeypatch.setattr(chat_template, "render", counting)
    for count in 6, 60:
        rendered.append(0)
        messages = turns(*(f"{at % 7} two" for at in range(2 * count)))
        messages[5]["weight"] = 0
        answers = [x["content"] for x in messages[1::2] if "weight" not in x]
        assert read({"messages": messages}, template)[1] == "<|end|>".join([*answers, ""])
    assert rendered[1] < 13 * rendered[0] or not is_linear


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
def test_json_is_never_learnt_as_prose(llama, tmp_path, name):
    with working_in(tmp_path):
        records = [{"instruction": f"say {n}", "input": "", "output": "one"} for n in range(30)]
        (tmp_path / name).write_text(json.dumps(records, indent=1), "utf-16")
        assert "27 chats" in succeed(f"train {name} --model {llama} --steps 1").err
        assert_refused(f"train {name}", "is chats", tmp_path)
        (tmp_path / name).write_text('{"title": "one two three"}\n' * 30)
        assert_refused(f"train {name} --model {llama}", "['title']", tmp_path)
        with pytest.raises(DataError, match="is JSON"):
            gl.data.text(name)
