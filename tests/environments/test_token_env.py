"""Tokens and masks across turns, under real chat templates."""

import pytest

from russet.environments.builtin.search import SEARCH, Search
from russet.environments.chat import Tokenizer
from russet.environments.config import EnvSection
from russet.environments.protocol import BadPrompt, Grade
from russet.environments.token_env import ForgedTranscript, Result, TokenEnv, TokenLimits, Transcript
from tests.support.tasks import byte_tokenizer, small_index

ROW, FOUND = {"prompt": "Who hunts?", "answer": "fox"}, "[1] Foxes: The fox hunts at night."
QWEN = '<tool_call>\n{{"name": "search", "arguments": {{"query": "{}"}}}}\n</tool_call><|im_end|>'
LFM2 = '<|tool_call_start|>[search(query="{}")]<|tool_call_end|><|im_end|>'
CALLS = {"qwen3": QWEN, "qwen2_5": QWEN, "lfm2": LFM2, "lfm2_2_5": LFM2, "smollm2": "<search>{}</search>"}


class Player:
    def __init__(self, folder, family):
        self.family, self.real = family, byte_tokenizer(folder, family)
        self.search = Search(EnvSection(name="search", max_turns=3), small_index(folder / "index"))
        self.token_env = TokenEnv(self.search, Tokenizer(folder), TokenLimits(300, 3000, {self.real.eos_token_id}))

    def tokens(self, text):
        return self.real.encode(text, add_special_tokens=False)

    def play(self, *turns):
        tokens, mask = [], []
        for turn in turns:
            tokens, mask = tokens + turn, mask + [True] * len(turn)
            (outcome,) = self.token_env.step(ROW, [Transcript(tokens, mask)], 1500)
            if isinstance(outcome, list):
                tokens, mask = tokens + outcome, mask + [False] * len(outcome)
        return Transcript(tokens, mask), outcome

    def call(self, query):
        return self.tokens(CALLS[self.family].format(query))


@pytest.fixture(scope="module", params=CALLS)
def player(request, tmp_path_factory):
    return Player(tmp_path_factory.mktemp("tokenizer"), request.param)


def test_a_second_turn_follows_what_the_models_own_template_writes(player):
    opening, (transcript, _) = player.token_env.prompt_tokens(ROW), player.play(player.call("fox"))
    native, text = player.family != "smollm2", player.real.decode(opening + transcript.tokens)
    (question,) = player.search.chat(ROW)
    chat = [
        question if native else {"role": "user", "content": text.split("user\n")[1].split("<|im_end|>")[0]},
        {"role": "assistant", "content": CALLS[player.family].format("fox").removesuffix("<|im_end|>")},
        {"role": "tool", "content": FOUND}
        if native
        else {"role": "user", "content": f"<information>{FOUND}</information>"},
    ]
    tools = [SEARCH.definition()] if native else None
    assert text == player.real.apply_chat_template(chat, tools, add_generation_prompt=True, tokenize=False)
    assert ("<search>your query</search>" in text) != native


def test_a_think_block_and_an_unusual_split_stay_as_drawn_and_tool_output_is_masked(player):
    first = [*player.tokens("<think>a"), *player.tokens("b</think>"), *player.call("fox")]
    second = player.tokens("<answer>Fox</answer><|im_end|>")
    assert player.tokens(player.real.decode(first)) != first
    transcript, outcome = player.play(first, second)
    reply = transcript.tokens[len(first) : -len(second)]
    assert transcript.tokens == first + reply + second
    assert transcript.mask == [True] * len(first) + [False] * len(reply) + [True] * len(second)
    assert FOUND in player.real.decode(reply)
    assert outcome == Result(Grade(1, "right"), "stop")
    assert [player.token_env.ends_turn(first[:end], 0) for end in range(1, len(first) + 1)].index(True) == len(
        first
    ) - 1
    assert player.token_env.replay(ROW, [transcript], 1500) == [outcome.grade]

    forged = [*first, *reply[:-30], *player.tokens("fox"), *reply[-30:], *second]
    for tokens, mask in [
        (forged, [True] * len(first) + [False] * (len(reply) + 3) + [True] * len(second)),
        (second, [True, False, *[True] * (len(second) - 2)]),
        (first, [True] * len(first)),
    ]:
        with pytest.raises(ForgedTranscript):
            player.token_env.replay(ROW, [Transcript(tokens, mask)], 1500)


def test_a_passage_can_neither_end_a_message_nor_answer_for_the_model(player):
    _, plain = player.play(player.call("fox"))
    _, quoting = player.play(player.call("dog"))
    assert "wall" in player.real.decode(quoting)
    assert quoting.count(player.real.eos_token_id) == plain.count(player.real.eos_token_id)
    assert player.play(player.call("dog"), player.tokens("<|im_end|>"))[1].grade == Grade(0, "no_answer")


def test_a_reply_that_overflows_is_a_length_stop_and_is_not_cut(player):
    transcript, outcome = player.play(call := player.call("long"))
    assert (transcript.tokens, outcome) == (call, Result(Grade(0, "no_answer"), "length"))


def test_the_last_turn_gets_no_reply(player):
    assert player.play(*[player.call("fox")] * 3)[1] == Result(Grade(0, "no_answer"), "stop")


def test_a_prompt_longer_than_the_context_is_refused(player):
    with pytest.raises(BadPrompt, match="context holds 3000"):
        player.token_env.prompt_tokens(ROW | {"prompt": "x" * 3000})
