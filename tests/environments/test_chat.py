import pytest

from russet.environments.chat import Tokenizer
from russet.environments.protocol import BadPrompt, as_chat
from tests.support.tiny import TEMPLATE, make_tokenizer


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("prompt", ["cat dog", [{"role": "user", "content": "cat dog"}]])
def test_there_is_exactly_one_bos(tmp_path, template, prompt):
    assert Tokenizer(make_tokenizer(tmp_path, template=template)).encode(as_chat({"prompt": prompt})) == [1, 3, 4]


def test_a_chat_that_the_template_refuses_is_a_bad_prompt(tmp_path):
    tokenizer = Tokenizer(make_tokenizer(tmp_path, template="{{ raise_exception('roles must alternate') }}"))
    with pytest.raises(BadPrompt, match="roles must alternate"):
        tokenizer.encode(as_chat({"prompt": "cat"}))
