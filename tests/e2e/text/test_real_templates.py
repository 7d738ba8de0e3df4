"""Prompts are those of transformers, token for token. This downloads each model's tokenizer: a few megabytes."""

import copy
import json
import shutil

import huggingface_hub
import pytest
from serving import Server
from small_models import write_config

MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "Qwen/Qwen3-30B-A3B", "HuggingFaceTB/SmolLM2-135M-Instruct"]

PARAMETERS = {
    "type": "object",
    "properties": {"zone": {"type": "string", "description": 'Say "Zürich" <or> 東京'}, "days": {"maximum": 1e-7}},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "It's\nwet", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [
    {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"zone": "東京", "days": 2.0}}},
    {"id": "2", "type": "function", "function": {"name": "clock", "arguments": {}}},
]
SYSTEM = {"role": "system", "content": "Be brief.\n"}
USER = {"role": "user", "content": " Is it {{ wet }} in 東京? 🙂"}
THOUGHTFUL = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": CALLS}
RESULT = {"role": "tool", "tool_call_id": "1", "content": '{"wet": true}'}

CHATS = [
    {"messages": [USER]},
    {"messages": [SYSTEM, USER, THOUGHTFUL, USER]},
    {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False, "controls": {"length": "short"}}},
    {"messages": [USER], "tools": TOOLS},
    {"messages": [SYSTEM, USER, CALLING, RESULT, RESULT], "tools": TOOLS},
    {"messages": [USER, THOUGHTFUL], "add_generation_prompt": False},
    {"messages": [USER, {"role": "assistant", "content": "It is "}], "continue_final_message": True},
]


def as_a_client_sends(chat):
    chat = copy.deepcopy(chat)
    for message in chat["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], separators=(",", ":"))
            message["content"] = None
    return chat


def check_prompts(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    write_config(folder, vocab_size=len(tokenizer))
    flags = ["--load-format", "dummy", "--device", "cpu", "--ranks", 1, "--max-model-len", 1024]
    with Server(folder, *flags, "--kv-cache-tokens", 1024) as server:
        for chat in CHATS:
            if "tools" in chat and "tools" not in tokenizer.chat_template:
                continue
            arguments = {"add_generation_prompt": "continue_final_message" not in chat} | chat
            arguments |= arguments.pop("chat_template_kwargs", {})
            expected = tokenizer.apply_chat_template(arguments.pop("messages"), **arguments, return_dict=False)
            request = as_a_client_sends(chat) | {"max_tokens": 1, "return_token_ids": True, "return_token_strs": True}
            assert server.post("/v1/chat/completions", request)["prompt_token_ids"] == expected, chat
            tokenized = server.post("/tokenize", request)
            assert tokenized["tokens"] == expected
            assert tokenized["token_strs"] == tokenizer.convert_ids_to_tokens(expected)
            assert server.post("/detokenize", {"tokens": expected})["prompt"] == tokenizer.decode(expected)


@pytest.mark.parametrize("model", MODELS)
def test_prompts_match_transformers(model, tmp_path):
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        try:
            shutil.copy(huggingface_hub.hf_hub_download(model, name), tmp_path)
        except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
            pytest.skip(f"cannot download the tokenizer of {model}: {type(error).__name__}")
    check_prompts(tmp_path)
