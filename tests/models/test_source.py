import shutil

import orjson
import pytest

from russet.errors import UserError
from russet.models.source import locate_model, read_limits, write_description


def edited(tiny, folder, **changes):
    shutil.copytree(tiny("llama"), folder)
    (folder / "config.json").write_bytes(orjson.dumps(orjson.loads((folder / "config.json").read_bytes()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture is gpt2"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic rotary"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        locate_model(str(edited(tiny, tmp_path / "model", **changes)), "main")


def test_pickled_weights_are_not_read(tiny, tmp_path):
    folder = edited(tiny, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        locate_model(str(folder), "main").fetch()


def test_workers_get_no_pointer_to_code_and_every_stop_id(tiny, tmp_path):
    source = edited(tiny, tmp_path / "model", model_file="model.py", auto_map={"AutoModel": "model.Model"})
    (source / "generation_config.json").write_text('{"eos_token_id": [1, 7], "top_k": 1}')
    write_description(source, tmp_path / "described")
    assert "model.py" not in (text := (tmp_path / "described" / "config.json").read_text())
    assert "auto_map" not in text
    assert read_limits(tmp_path / "described", 13, None).stop_ids == {1, 2, 7}
