#include "bench/lockstep.h"

#include <algorithm>
#include <format>
#include <future>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"

namespace moebius {
namespace {

void keep_to_first_tokens(Request& request, int count) {
  for (TokenId& token : request.prompt) {
    token %= count;
  }
  for (TokenId token = 0; token < count; ++token) {
    request.logit_bias.push_back({token, 100.0F});
  }
}

std::vector<Request> make_requests(const Engine& engine, const Load& load, int max_tokens) {
  if (load.requests > engine.capacity().slots) {
    throw Error(
        std::format("{} requests cannot run at once: there is room for {}", load.requests, engine.capacity().slots));
  }
  std::vector<Request> requests;
  for (int i = 0; i < load.requests; ++i) {
    Request& request = requests.emplace_back(random_request(engine.model(), i, load.prompt_tokens, max_tokens));
    request.sampling = load.sampling;
    request.sampling.seed = i;
    request.masked = load.masked;
    if (load.distinct_tokens > 0) {
      keep_to_first_tokens(request, std::min(load.distinct_tokens, engine.model().vocabulary));
    }
  }
  engine.validate(requests[0]);
  return requests;
}

// For callers that care only about tokens.
Mark run_to_token(Engine& engine, std::optional<Layout> layout, std::vector<Request> requests,
                  const std::function<bool(int i)>& is_enough) {
  return run_together(engine, layout, std::move(requests),
                      [&](int i, const Output& output) { return output.token && is_enough(i); });
}

}  // namespace

// They are submitted from the engine's own thread, so that its first step sees them all.
Mark run_together(Engine& engine, std::optional<Layout> layout, std::vector<Request> requests,
                  const std::function<bool(int i, const Output&)>& is_enough) {
  Mark start;
  std::vector<RequestId> ids;
  std::size_t ended = 0;
  bool enough = false;
  bool has_failed = false;
  auto outcome = std::make_shared<std::promise<std::optional<std::string>>>();
  std::vector<bool> masked(requests.size());
  std::transform(requests.begin(), requests.end(), masked.begin(), std::mem_fn(&Request::masked));
  const TokenMask mask(mask_words_for(engine.model().vocabulary), 0x55555555U);
  const auto receive = [&](int i, const Output& output) {
    if (masked[i] && output.token) {
      engine.allow(output.id, mask);
    }
    if (!enough && is_enough(i, output)) {
      enough = true;
      std::ranges::for_each(ids, [&](RequestId id) { engine.cancel(id); });
    }
    has_failed = has_failed || output.finish == Finish::kFailed;
    if (output.finish && ++ended == ids.size()) {
      std::shared_ptr(outcome)->set_value(engine.status().failure);  // a copy, since this frame is about to go
    }
  };
  auto finished = outcome->get_future();
  engine.flush_prefix_cache([](const std::optional<std::string>& /*refusal*/) {});
  engine.set_layout(layout, [&, outcome](const std::optional<std::string>& refusal) {
    if (refusal) {
      outcome->set_value(refusal);
      return;
    }
    for (int i = 0; i < std::ssize(requests); ++i) {
      ids.push_back(engine.submit(std::move(requests[i]), [&, i](const Output& output) { receive(i, output); }));
      if (masked[i]) {
        engine.allow(ids.back(), mask);
      }
    }
    start = mark(engine);
  });
  if (const std::optional<std::string> failure = finished.get()) {
    throw Error(*failure);
  }
  if (has_failed) {
    throw Error(kNotFinite);
  }
  return start;
}

Request random_request(const ModelSpec& model, int index, int prompt_tokens, int max_tokens) {
  Request request{.prompt = std::vector<TokenId>(prompt_tokens),
                  .sampling = {.seed = static_cast<std::uint64_t>(index)},
                  .max_tokens = max_tokens};
  for (int position = 0; position < prompt_tokens; ++position) {
    request.prompt[position] = random_bits(mix_seed(prompt_tokens, index), position) % model.vocabulary;
  }
  return request;
}

Mark mark(const Engine& engine) { return {now_seconds(), engine.status()}; }

Mark prefill_together(Engine& engine, std::optional<Layout> layout, const Load& load,
                      const std::function<void()>& on_done) {
  int waiting = load.requests;
  return run_to_token(engine, layout, make_requests(engine, load, 1), [&](int /*i*/) {
    if (--waiting == 0) {
      on_done();
    }
    return false;
  });
}

Mark decode_together(Engine& engine, std::optional<Layout> layout, const Load& load, int last_step,
                     const std::function<void(int step)>& on_step) {
  // The first requests decode while the last are still being prefilled.
  const Capacity& capacity = engine.capacity();
  const int budget =
      layout == Layout::kTp ? capacity.tp_step_tokens : std::min(capacity.tp_step_tokens, capacity.ep_step_tokens);
  const auto prefill_steps =
      ceil_div(std::int64_t{load.requests} * load.prompt_tokens, std::max(budget - load.requests, 1));
  const int longest = layout == Layout::kEp ? std::min(capacity.max_request_tokens, capacity.ep_pages * kPageTokens)
                                            : capacity.max_request_tokens;
  const std::int64_t room_for_drafts = (prefill_steps + last_step + 3) * capacity.max_drafts;  // if all are accepted
  const auto max_tokens = static_cast<int>(std::min<std::int64_t>(prefill_steps + last_step + 2 + room_for_drafts,
                                                                  std::max(longest - load.prompt_tokens, 1)));

  const auto too_small = [&] {
    return Error(
        std::format("{} requests of {} tokens cannot decode together for {} steps: the KV cache or "
                    "--max-model-len is too small",
                    load.requests, load.prompt_tokens, last_step));
  };
  std::vector<Request> requests = make_requests(engine, load, max_tokens);
  if (const int states = capacity.total_states(layout.value_or(Layout::kEp)); states > 0 && load.requests > states) {
    throw Error(std::format("{} requests cannot decode together: {} has states for {}; raise --state-cache-size",
                            load.requests, name(layout.value_or(Layout::kEp)), states));
  }
  if (std::int64_t{load.requests} * ceil_div(load.prompt_tokens + last_step, kPageTokens) >
      capacity.total_pages(layout.value_or(Layout::kEp))) {
    throw too_small();
  }
  // A longer request would take the engine to TP.
  if (layout == Layout::kEp && load.prompt_tokens + last_step > longest) {
    throw too_small();
  }

  // Steps are counted by the tokens of the request that began to decode last.
  std::vector<bool> decoding(load.requests);
  int waiting = load.requests;
  int pacer = 0;
  int step = 0;
  std::uint64_t tokens_at_start = 0;
  std::uint64_t last_engine_step = 0;
  bool all_decoded = false;
  const std::uint64_t preemptions = engine.status().preemptions;
  const Mark start = run_to_token(engine, layout, std::move(requests), [&](int i) {
    if (i == 0 && engine.status().preemptions > preemptions) {
      return true;  // they would only take turns from here on
    }
    if (!decoding[i]) {
      decoding[i] = true;
      --waiting;
      pacer = i;
    }
    if (waiting > 0 || i != pacer) {
      return false;
    }
    if (capacity.max_drafts > 0) {
      if (const std::uint64_t steps = engine.status().steps; std::exchange(last_engine_step, steps) == steps) {
        return false;  // an accepted draft
      }
    }
    on_step(step);
    if (step == 0) {
      tokens_at_start = engine.status().generated_tokens;
    } else if (step == last_step) {
      all_decoded = engine.status().generated_tokens - tokens_at_start >= std::uint64_t{1} * load.requests * step;
    }
    return step++ == last_step;
  });
  if (!all_decoded) {
    throw too_small();
  }
  return start;
}

}  // namespace moebius
