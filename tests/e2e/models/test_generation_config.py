"""A setting in generation_config.json that would change the output is honoured, or refused by name."""

import json

import pytest
from serving import Server, run
from small_models import TINY_CONFIG, write_config
from tokenizer_folders import FLAGS


def replies(server, **fields):
    request = {"prompt": [1], "n": 4, "seed": 1, "max_tokens": 8, "return_token_ids": True} | fields
    return {tuple(choice["token_ids"]) for choice in server.post("/v1/completions", request)["choices"]}


def write_settings(folder, settings):
    write_config(folder).joinpath("generation_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("place", ["own file", "config", "text_config"])
def test_a_model_that_does_not_sample_is_greedy_unless_asked(place, tmp_path):
    settings = {"do_sample": False, "temperature": 50}
    if place == "own file":
        write_settings(tmp_path, settings)
    elif place == "config":
        write_config(tmp_path, **settings)
    else:
        write_config(tmp_path, text_config=TINY_CONFIG | settings | {"num_beams": 2}, num_beams=1)
    with Server(tmp_path, *FLAGS) as server:
        assert replies(server) == replies(server, temperature=0)
        assert len(replies(server, temperature=50)) == 4


def test_the_defaults_of_transformers_change_nothing(tmp_path):
    import transformers

    settings = (
        transformers.GenerationConfig().to_dict() | transformers.GenerationConfig._get_default_generation_params()
    )
    write_settings(tmp_path, settings | {"do_sample": True})
    with Server(tmp_path, *FLAGS) as server:
        assert replies(server) == replies(server, temperature=1, top_k=50)


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_beams", 4), ("suppress_tokens", [3]), ("forced_eos_token_id", 0), ("stop_strings", "Q"), ("typical_p", 0.5)],
)
def test_a_lacked_setting_is_refused_unless_overruled(key, value, tmp_path):
    write_settings(tmp_path, {"do_sample": True, key: value})
    result = run("serve", tmp_path, *FLAGS, "--port", 0)
    assert result.returncode == 1
    assert f"generation_config.json, `{key}` is" in result.stderr
    advice = result.stderr.split("--hf-overrides '")[1].split("'")[0]
    with Server(tmp_path, *FLAGS, "--hf-overrides", advice) as server:
        assert replies(server)
