// Runs a batch of like requests on an engine, so that a benchmark can act between their steps.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/engine.h"

namespace moebius {

// Requests with random prompts, all of one length.
struct Load {
  int requests = 0;
  int prompt_tokens = 0;
  Sampling sampling;
  int arriving_tokens = 0;  // of a new prompt that arrives in each step while they decode, if any does
  int distinct_tokens = 0;  // if not 0, prompts and replies have no more, which skews any model's routing
  bool masked = false;      // as by a grammar that takes no time, and allows every other token
};

// Why a request fails on an engine that has not. Its time would not be that of the work asked for.
inline constexpr const char* kNotFinite = "a request ended early, because the model's logits are not finite";

// The same for the same index and lengths.
Request random_request(const ModelSpec& model, int index, int prompt_tokens, int max_tokens);

struct Mark {
  double seconds = 0.0;
  EngineStatus status;
};
Mark mark(const Engine& engine);

// These need an idle engine, and leave it idle. They pin it to `layout`, or, given none, hand it to its policy. They
// return the moment of submitting, and throw an Error if the load does not fit. Callbacks run on the engine's thread.
// Each begins by flushing the prefix cache, so that prompts which are run again are prefilled again.

// Runs requests until they end, or until `is_enough` says so of an output of request i.
Mark run_together(Engine& engine, std::optional<Layout> layout, std::vector<Request> requests,
                  const std::function<bool(int i, const Output&)>& is_enough);
// Calls `on_done` when every request has its first token.
Mark prefill_together(Engine& engine, std::optional<Layout> layout, const Load& load,
                      const std::function<void()>& on_done);
// From then on, calls `on_step` after each step with that step's number, from 0 to `last_step`.
Mark decode_together(Engine& engine, std::optional<Layout> layout, const Load& load, int last_step,
                     const std::function<void(int step)>& on_step);

}  // namespace moebius
