"""Whatever a model writes as a call can be graded, run and shown, and a damaged request from an agent is refused."""

import json
from contextlib import suppress

import orjson
import pytest

from russet.environments.agent_chat import AgentChat
from russet.environments.agent_request import ChatRequest, Refusal
from russet.environments.builtin.search import SEARCH, Search
from russet.environments.call_formats import (
    GEMMA4,
    GRANITE3,
    LFM2,
    LLAMA3,
    MARKERS,
    MISTRAL,
    OLMO3,
    TAGS,
    split_calls,
)
from russet.environments.config import EnvSection
from russet.environments.hosting.tool_schemas import ToolSignature
from russet.environments.protocol import Environment, Episode, checked_step
from russet.environments.retrieval.index import Index, Passage, build_index
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.environments.tools import MAX_CALL_LENGTH, last_call
from russet.environments.traces import model_turn
from tests.support.fuzzing import capped, fuzz, mutated, mutated_json, mutated_text, nested, to_json
from tests.support.templates import real_template, tokenizer_with


def search(query: str, count: int = 1, near: list[float] | None = None, filters: dict[str, bool] | None = None):
    """Find passages."""


SIGNATURE = ToolSignature("search", search)
ARGUMENTS = {"query": "red fox", "count": 3, "near": [1.5, 2], "filters": {"new": True}}
WORDS = [*sorted(MARKERS - {""}), "<think>", "</think>", "<function=", "</function>", "<parameter=", "<answer>"]
WORDS += ["name", "arguments", "\\ud800", "\\N{", "\\frac", "**", "(", "-", "not ", "a=1.5,", "lambda:", "\r", "\f"]


def as_json(name, arguments):
    return to_json({"name": name, "arguments": arguments})


def as_python(name, arguments):
    return f"[{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"


def as_xml(name, arguments):
    texts = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
    return f"<function={name}>{''.join(f'<parameter={key}>{texts[key]}</parameter>' for key in texts)}</function>"


SPELLINGS = [
    *((TAGS, each) for each in (as_json, as_xml, lambda name, arguments: as_json(name, to_json(arguments)))),
    (LFM2, as_python),
    (OLMO3, as_python),
    (LLAMA3, as_json),
    (GRANITE3, lambda name, arguments: f"[{as_json(name, arguments)}]"),
    (MISTRAL, lambda name, arguments: f"{name}[CALL_ID]a12345678[ARGS]{to_json(arguments)}"),
    (GEMMA4, lambda name, arguments: f"call:{name}" + to_json(arguments).replace('"', '<|"|>')),
]


def mutated_turn(rng, spellings=SPELLINGS):
    """Return a format, and a turn with a damaged call in it. Like all decoded text, the turn is valid Unicode."""
    call_format, spell = rng.choice(spellings)
    damages_text = rng.random() < 0.5
    arguments = ARGUMENTS if damages_text else mutated(rng, ARGUMENTS, WORDS)
    body = spell("search", arguments if isinstance(arguments, dict) else {"query": arguments})
    turn = call_format.opener + (mutated_text(rng, body, WORDS) if damages_text else body) + call_format.closer
    return call_format, turn.encode(errors="replace").decode()


@pytest.mark.parametrize(("call_format", "spell"), SPELLINGS, ids=range(len(SPELLINGS)))
def test_the_calls_that_are_damaged_are_valid_at_first(call_format, spell):
    turn = call_format.opener + spell("search", ARGUMENTS) + call_format.closer
    (call,) = split_calls(turn, [SIGNATURE.definition], call_format)[1]
    assert (call.name, SIGNATURE.check(call.arguments)) == ("search", ARGUMENTS)


@fuzz
def test_a_damaged_call_to_a_users_tool_can_be_checked_and_shown(rng):
    call_format, turn = mutated_turn(rng)
    with capped():
        _, calls = split_calls(turn, [SIGNATURE.definition], call_format)
        orjson.dumps(model_turn(turn, [SEARCH]))
    for call in calls[:3]:
        sent = json.loads(json.dumps(call.as_message("id"), ensure_ascii=False, allow_nan=False).encode())
        with suppress(ValueError):  # The model is told why.
            assert isinstance(SIGNATURE.check(sent["function"]["arguments"])["query"], str)


@pytest.fixture(scope="module")
def search_task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    build_index([Passage(id="a", title="Foxes", text="The red fox.")], folder)
    return Search(EnvSection(name="search"), Index(folder))


@fuzz
def test_a_damaged_call_to_a_built_in_task_is_answered_or_graded(search_task, rng):
    _, turn = mutated_turn(rng, [each for each in SPELLINGS if each[0] in (TAGS, LFM2)])
    with capped():
        if call := last_call(turn, {}):
            orjson.dumps(call.argument_text("query"))  # As `math` sends an answer to the process that compares it.
        episodes = [Episode([turn], last) for last in (False, True)]
        assert 0 <= checked_step(search_task, {"prompt": "?", "answer": "fox"}, episodes)[1].reward <= 1


@pytest.mark.parametrize("value", ["-" * 5000 + "1", "-" * 19_000 + "1", repr("x" * MAX_CALL_LENGTH)], ids=len)
def test_a_call_that_is_too_deep_or_too_long_to_parse_has_no_name(value):
    with capped():
        assert last_call(f"{LFM2.opener}[f(a={value})]", {}).name is None


def test_half_a_surrogate_pair_in_an_argument_is_replaced():
    assert last_call(r'<tool_call>{"name": "f", "arguments": {"a": "x\ud800"}}', {}).argument_text("a") == "x?"


def test_a_call_with_many_numbers_costs_no_more_than_its_length_and_keeps_their_spelling():
    numbers = "".join(f"a{index}=.1," for index in range(2200))
    with capped():
        call = last_call(f"{LFM2.opener}f({numbers}\r\n\u00e9='\u00e9', b=-\n1e400, c=0.10)", {})
    assert [call.argument_text(name) for name in ("a2199", "b", "c")] == [".1", "-\n1e400", "0.10"]


CALL = {"id": "a12345678", "type": "function", "function": {"name": "search", "arguments": json.dumps(ARGUMENTS)}}
REQUEST = {
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Which fox?"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "name": "search", "content": "The red one."},
    ],
    "tools": [SIGNATURE.definition],
    "max_tokens": 9,
    "stop": ["."],
    "n": 1,
    "tool_choice": "auto",
    "stream_options": {"include_usage": True},
}


@pytest.fixture(scope="module")
def agent_envs(tmp_path_factory):
    names = ["qwen2_5", "qwen3_coder", "lfm2", "gemma4", "mistral_medium_3_5", "llama3_2", "gemma3"]
    tokenizers = (tokenizer_with(tmp_path_factory.mktemp("tokenizer"), real_template(name)) for name in names)
    envs = [TokenEnv(Environment(), each, TokenLimits(each.size, 10_000, {each.eos_id})) for each in tokenizers]
    for env in envs:
        assert AgentChat(env).context(ChatRequest.read(orjson.dumps(REQUEST))), "the undamaged request must be valid"
    return envs


def with_arguments(text):
    """Return the request with other text for its call's arguments."""
    request = json.loads(json.dumps(REQUEST))
    request["messages"][2]["tool_calls"][0]["function"]["arguments"] = text
    return json.dumps(request).encode()


@fuzz
def test_a_damaged_request_is_refused_or_answered_and_its_reply_can_be_sent_back(agent_envs, rng):
    env = rng.choice(agent_envs)
    chat = AgentChat(env)
    choice = rng.random()
    if choice < 0.5:
        body = mutated_json(rng, orjson.dumps(REQUEST), [*WORDS, "anyOf", "items", "properties", "type", "enum"])
    else:
        body = with_arguments(to_json(mutated(rng, ARGUMENTS, WORDS)) if choice < 0.7 else "{}")
    _, turn = mutated_turn(rng, [each for each in SPELLINGS if each[0] is env.tool_chat.format])
    tokens = [*env.tokenizer.encode_text(turn[:30_000]), env.tokenizer.eos_id]
    with capped(), suppress(Refusal):
        request = ChatRequest.read(body)
        list(request.overridden())
        reply = chat.reply(request, chat.context(request), tokens)
        calls = [
            each | {"function": each["function"] | {"arguments": json.dumps(each["function"]["arguments"])}}
            for each in reply.calls
        ]
        message = orjson.loads(orjson.dumps({"role": "assistant", "content": reply.content, "tool_calls": calls}))
        following = json.loads(body)
        following["messages"] += [message, REQUEST["messages"][-1]]
        assert chat.context(ChatRequest.read(json.dumps(following).encode()))


@pytest.mark.parametrize("text", [r'{"query": "\ud800"}', to_json({"near": nested(600)})], ids=["surrogate", "deep"])
def test_arguments_that_no_template_could_show_as_an_object_stay_text(text):
    assert ChatRequest.read(with_arguments(text)).chat[2]["tool_calls"][0]["function"]["arguments"] == text


@pytest.mark.parametrize("name", ["messages", "tools"])
def test_a_request_that_is_full_of_faults_is_read_only_to_the_first(name):
    body = orjson.dumps(REQUEST | {name: [{}] * 1_000_000})
    with capped(), pytest.raises(Refusal, match=f"{name}.0"):
        ChatRequest.read(body)
