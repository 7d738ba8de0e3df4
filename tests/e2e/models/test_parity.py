"""Logprobs agree with transformers, on checkpoints that it wrote. `pytest -s` shows the figures."""

import functools
import random
import shutil

import pytest
import torch
from checkpoints import write_checkpoint
from configs import QWEN3_30B_WIDTH, TINY
from parity import Judge, Reference, Reply, complete_together
from serving import Server

# One token, around a page's end, and several chunks long.
PROMPT_LENGTHS = [1, 2, 15, 16, 17, 31, 33, 48, 49, 70, 97, 150]
REPLY_TOKENS = 48
# A GPU decodes a tiny model in 0.1 ms a token, and a reply must last for several switches over HTTP.
FAST_REPLY_TOKENS = 240

CHECKPOINTS = {
    **{family: {"family": family} for family in TINY},
    "qwen3_mixed_biased": {
        "family": "qwen3_moe",
        "decoder_sparse_step": 2,
        "intermediate_size": 96,
        "attention_bias": True,
    },
    "olmoe_biased": {"family": "olmoe", "attention_bias": True, "norm_topk_prob": True},
    "qwen3_unnormalised": {"family": "qwen3_moe", "norm_topk_prob": False, "tie_word_embeddings": True},
    "qwen3_30b_width": {"family": "qwen3_moe", "form": "fused", "device": "cuda", **QWEN3_30B_WIDTH},
}
# On the CPU, the other families each get the rank count that is most awkward for them.
AWKWARD_RANKS = {
    "mixtral": 8,
    "olmoe": 8,
    "olmoe_biased": 2,
    "qwen2_moe": 4,
    "qwen3_mixed_biased": 4,
    "llama": 8,
    "qwen3": 4,
    "qwen2": 4,
    "glm4_moe": 4,
    "dots1": 2,
    "minimax_m2": 2,
    "hy_v3": 2,
    "qwen3_5_moe_text": 2,
    "qwen3_next": 4,
    "deepseek_v2": 4,
    "deepseek_v3": 2,
    "glm4_moe_lite": 2,
    "deepseek_v32": 2,
    "glm_moe_dsa": 2,
    "gpt_oss": 4,
    "mimo_v2_flash": 2,
}


@pytest.fixture(scope="module")
def judge_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("parity")

    @functools.cache
    def make(name):
        return Judge(write_checkpoint(root / name, **CHECKPOINTS[name]), CHECKPOINTS[name].get("device", "cpu"))

    yield make
    shutil.rmtree(root)


def random_prompts(judge):
    generator = random.Random(0)
    vocabulary = range(judge.fp32.model.config.vocab_size)
    return [generator.choices(vocabulary, k=length) for length in PROMPT_LENGTHS]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, ranks) for name in ["qwen3_moe", "granitemoe"] for ranks in [1, 2, 4]),
        ("qwen3_moe", 8),
        ("qwen3_unnormalised", 2),
        ("qwen2_moe", 1),
        *AWKWARD_RANKS.items(),
    ],
)
def test_cpu_agrees_with_transformers(judge_of, name, ranks):
    judge = judge_of(name)
    judge.check_server("cpu", ranks, random_prompts(judge), REPLY_TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, ranks) for name in ["qwen3_moe", "granitemoe", "qwen3_30b_width"] for ranks in [1, 2, 4, 8]),
        *((name, 1) for name in AWKWARD_RANKS),
        *AWKWARD_RANKS.items(),
    ],
)
def test_gpu_agrees_with_transformers(judge_of, name, ranks):
    if name == "qwen3_30b_width" and not torch.cuda.is_available():
        pytest.skip("the reference for this width needs a torch built with CUDA")
    judge = judge_of(name)
    tokens = REPLY_TOKENS if name == "qwen3_30b_width" else FAST_REPLY_TOKENS
    judge.check_server("cuda", ranks, random_prompts(judge), tokens)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_paused_switches_agree_with_transformers(judge_of, device):
    judge = judge_of("qwen3_moe")
    judge.check_server(device, 4, random_prompts(judge), REPLY_TOKENS, "paused")


@pytest.mark.parametrize(
    ("name", "ranks", "mode"),
    [
        ("qwen3_moe", 4, "paused"),
        ("qwen3_next", 4, "rolling"),
        ("deepseek_v32", 2, "rolling"),
        ("gpt_oss", 4, "rolling"),
    ],
)
def test_gathered_weights_agree_with_transformers(judge_of, name, ranks, mode):
    judge = judge_of(name)
    judge.check_server("cpu", ranks, random_prompts(judge), REPLY_TOKENS, mode, gathers=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v32", "gpt_oss"])
def test_exact_mode_agrees_with_transformers_and_with_itself(judge_of, name, device):
    judge = judge_of(name)
    tokens = REPLY_TOKENS if device == "cpu" else FAST_REPLY_TOKENS
    judge.check_server(device, AWKWARD_RANKS[name], random_prompts(judge), tokens, exact=True)


def swap_two_experts(layer):
    down = next(weight for name, weight in layer.named_parameters() if name.endswith("down_proj"))
    down.data[[0, 1]] = down.data[[1, 0]]


def lose_one_block_of_values(layer):
    """One head of each request's first page."""

    def lose(_module, _inputs, values):
        values[:, :16, : layer.self_attn.head_dim] = 0

    layer.self_attn.v_proj.register_forward_hook(lose)


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
def test_the_standard_catches_a_small_fault_in_one_layer(judge_of, name):
    judge = judge_of(name)
    with Server(judge.model, "--device", "cpu", "--kv-cache-tokens", 8192) as server:
        replies = complete_together(server, random_prompts(judge), REPLY_TOKENS)
    for fault in [swap_two_experts, lose_one_block_of_values]:
        faulty = Reference(judge.model, torch.float32)
        fault(faulty.model.model.layers[-1])
        assert len(judge.failures(fault.__name__, replies, faulty.logprobs(replies))) == 2


def filling(ending, value):
    def fill(model):
        for name, weight in model.state_dict().items():
            if name.endswith(ending):
                weight.fill_(value)

    return fill


def setting(attribute, value):
    def change(model):
        for module in [model.config, *model.modules()]:
            if hasattr(module, attribute):
                setattr(module, attribute, value)

    return change


def level_the_gates(model):
    attention = model.model.layers[1].self_attn
    attention.q_proj.weight.data.view(-1, 2, attention.head_dim, model.config.hidden_size)[:, 1] = 0


IGNORED = {
    "choice bias": ("glm4_moe", filling("e_score_correction_bias", 0)),
    "expert groups": ("deepseek_v3", setting("topk_group", 5)),
    "attention's gate": ("qwen3_5_moe_text", level_the_gates),
    "decay": ("qwen3_5_moe_text", filling("A_log", -30)),
    "indexer": ("deepseek_v32", setting("index_topk", 1024)),
    "indexer's weights": ("glm_moe_dsa", filling("weights_proj.weight", 0.1)),
    "sinks": ("gpt_oss", filling("sinks", -30)),
    "router's bias": ("gpt_oss", filling("router.bias", 0)),
    "clamp": ("gpt_oss", setting("limit", 1000)),
    "window's last token": ("mimo_v2_flash", setting("sliding_window", TINY["mimo_v2_flash"]["sliding_window"] - 1)),
}


@pytest.mark.parametrize("feature", IGNORED)
def test_the_standard_notices_a_feature_that_is_ignored(judge_of, feature):
    name, ignore = IGNORED[feature]
    judge = judge_of(name)
    replies = [Reply(len(tokens) // 2, tuple(tokens), [], []) for tokens in random_prompts(judge)[-3:]]
    faulty = Reference(judge.model, torch.float32)
    ignore(faulty.model)
    assert len(judge.failures(feature, replies, faulty.logprobs(replies))) == 2
