// A tiny seeded model, and a blocking way to use an engine that serves it.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/random.h"
#include "engine/engine.h"

namespace moebius {

// Two KV heads, so that on four ranks TP replicates them and holds half of what EP does.
inline ModelSpec tiny_model() {
  return parse_model_spec(R"({"model_type": "qwen3_moe", "num_hidden_layers": 3, "hidden_size": 128, "vocab_size": 500,
      "max_position_embeddings": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
      "num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "norm_topk_prob": true})");
}

inline ModelSpec small_model(const std::string& members) {
  return parse_model_spec(R"({"num_hidden_layers": 3, "hidden_size": 128, "vocab_size": 500, "num_experts_per_tok": 4,
      "max_position_embeddings": 256, "num_attention_heads": 4, )" +
                          members + "}");
}

inline ModelSpec delta_rule_model() {
  return small_model(R"("model_type": "qwen3_5_moe_text", "num_key_value_heads": 2, "num_experts": 4,
      "layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2,
      "linear_num_value_heads": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64)");
}

inline EngineOptions pinned_to(Layout layout, int kv_cache_tokens = 4096, int step_tokens = 128) {
  return {.runtime = {.deployment = {.first_layout = layout,
                                     .max_num_seqs = 16,
                                     .max_num_batched_tokens = step_tokens,
                                     .kv_cache_tokens = kv_cache_tokens}},
          .pinned = true,
          .policy = {.high = 256}};
}

inline Request seeded_request(std::uint64_t seed, int prompt_tokens, int max_tokens) {
  Request request{.sampling = {.seed = seed}, .max_tokens = max_tokens};
  for (int position = 0; position < prompt_tokens; ++position) {
    request.prompt.push_back(static_cast<TokenId>(mix_seed(seed, position) % 500));
  }
  return request;
}

struct Reply {
  std::vector<OutputToken> prompt;
  std::vector<TokenId> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> tops;
  std::vector<Layout> layouts;
  std::vector<std::string> versions;
  int tokens_in_mid_switch = 0;
  Finish finish = Finish::kFailed;
};

// Called on the engine's thread after each token: the way to act at a known point of a reply.
using OnToken = std::function<void(RequestId id, int tokens_so_far)>;

inline std::future<Reply> start(Engine& engine, Request request, OnToken on_token = {}, RequestId* id = nullptr) {
  auto promise = std::make_shared<std::promise<Reply>>();
  auto future = promise->get_future();
  const RequestId given = engine.submit(
      std::move(request), [promise, on_token = std::move(on_token), reply = Reply{}](Output output) mutable {
        reply.prompt.insert(reply.prompt.end(), output.prompt.begin(), output.prompt.end());
        if (output.token) {
          reply.tokens.push_back(output.token->token);
          reply.logprobs.push_back(output.token->logprob);
          reply.tops.push_back(output.token->top);
          reply.layouts.push_back(output.layout);
          reply.versions.push_back(*output.weight_version);
          reply.tokens_in_mid_switch += int{output.rolling};
          if (on_token) {
            on_token(output.id, static_cast<int>(reply.tokens.size()));
          }
        }
        if (output.finish) {
          reply.finish = *output.finish;
          promise->set_value(reply);
        }
      });
  if (id != nullptr) {
    *id = given;
  }
  return future;
}

// Sets the layout and submits from its callback, so that the engine finds all the requests there at once.
// `on_token` is the first request's.
inline std::vector<Reply> run_together(Engine& engine, std::optional<Layout> layout,
                                       const std::vector<Request>& requests, const OnToken& on_token = {}) {
  auto started = std::make_shared<std::promise<std::vector<std::future<Reply>>>>();
  auto all_started = started->get_future();
  engine.set_layout(layout, [&, started](const std::optional<std::string>& /*refusal*/) {
    std::vector<std::future<Reply>> futures;
    futures.reserve(requests.size());
    for (const Request& request : requests) {
      futures.push_back(start(engine, request, futures.empty() ? on_token : OnToken{}));
    }
    started->set_value(std::move(futures));
  });
  std::vector<Reply> replies;
  for (auto& future : all_started.get()) {
    replies.push_back(future.get());
  }
  return replies;
}

// The future holds the refusal, or an empty string.
inline std::future<std::string> ask_layout(Engine& engine, std::optional<Layout> layout) {
  auto promise = std::make_shared<std::promise<std::string>>();
  auto future = promise->get_future();
  engine.set_layout(layout,
                    [promise](const std::optional<std::string>& refusal) { promise->set_value(refusal.value_or("")); });
  return future;
}

}  // namespace moebius
