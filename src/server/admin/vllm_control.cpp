#include "server/admin/vllm_control.h"

#include <functional>
#include <string>
#include <utility>

#include "frontend/json/query.h"
#include "server/admin/trainer_replies.h"

namespace moebius {
namespace {

void with_query(const Call& call, const std::function<void(std::string_view)>& work) {
  with_fields(call, [&](const RequestFields& /*fields*/) { work(call.head.query); });
}

// Goes on to `next` unless the engine has refused.
DoneCallback and_then(DoneCallback done, std::function<void(DoneCallback)> next) {
  return [done = std::move(done), next = std::move(next)](const std::optional<std::string>& refusal) {
    refusal ? done(refusal) : next(done);
  };
}

DoneCallback resuming_if_refused(Engine& engine, DoneCallback done) {
  return [&engine, done = std::move(done)](const std::optional<std::string>& refusal) {
    refusal ? engine.resume([done, refusal](const std::optional<std::string>& /*later*/) { done(refusal); })
            : done(std::nullopt);
  };
}

// Requests that are kept give up their KV if the cache is cleared.
void pause_as_asked(const Call& call, bool clears_cache, const DoneCallback& done) {
  const std::string_view word = query_value(call.head.query, "mode").value_or("abort");
  if (word != "abort" && word != "wait" && word != "keep") {
    throw ApiError::in_field("mode", "must be abort, wait or keep");
  }
  if (word == "abort") {
    call.service.registry.abort_unsubmitted();
  }
  const PauseMode kept = clears_cache ? PauseMode::kRetract : PauseMode::kInPlace;
  const PauseMode mode = word == "abort" ? PauseMode::kAbort : (word == "wait" ? PauseMode::kDrain : kept);
  Engine& engine = *call.service.engine;
  engine.pause(mode, clears_cache ? and_then(done, std::bind_front(&Engine::flush_prefix_cache, &engine)) : done);
}

}  // namespace

void pause_scheduling(const Call& call) {
  with_query(call, [&](std::string_view query) {
    pause_as_asked(call, query_flag(query, "clear_cache", true), answering(call, "generation is paused"));
  });
}

void go_to_sleep(const Call& call) {
  with_query(call, [&](std::string_view query) {
    const std::string_view level = query_value(query, "level").value_or("1");
    if (level != "0" && level != "1" && level != "2") {
      throw ApiError::in_field("level", "must be 0, 1 or 2");
    }
    const bool releases = level != "0";
    Engine& engine = *call.service.engine;
    const auto release = [&engine, keeps = level == "1", was_paused = engine.status().paused](DoneCallback done) {
      engine.release_memory({.weights = true, .kv_cache = true}, keeps,
                            was_paused ? std::move(done) : resuming_if_refused(engine, std::move(done)));
    };
    const DoneCallback done = answering(call, "the engine is asleep");
    pause_as_asked(call, releases, releases ? and_then(done, release) : done);
  });
}

void wake_up(const Call& call) {
  with_query(call, [&](std::string_view query) {
    const std::vector<std::string_view> tags = query_values(query, "tags");
    MemoryParts parts{.weights = tags.empty(), .kv_cache = tags.empty()};
    for (const std::string_view tag : tags) {
      if (tag != "weights" && tag != "kv_cache" && tag != "scheduling") {
        throw ApiError::in_field("tags", "may be weights, kv_cache and scheduling");
      }
      parts = {.weights = parts.weights || tag == "weights", .kv_cache = parts.kv_cache || tag == "kv_cache"};
    }
    Engine& engine = *call.service.engine;
    engine.restore_memory(parts, and_then(answering(call, "the memory is taken back"), [&engine](DoneCallback done) {
                            const MemoryParts away = engine.status().released;
                            away.weights || away.kv_cache ? done(std::nullopt) : engine.resume(std::move(done));
                          }));
  });
}

void reset_prefix_cache(const Call& call) {
  with_query(call, [&](std::string_view query) {
    Engine& engine = *call.service.engine;
    const DoneCallback done = answering(call, "the prefix cache is flushed");
    query_flag(query, "reset_running_requests", false) ? engine.flush_all_kv(done) : engine.flush_prefix_cache(done);
  });
}

void reset_nothing(const Call& call) { answering(call, "there is no such cache")(std::nullopt); }

void start_weight_update(const Call& call) {
  call.service.engine->update_from_trainer({.begins = true}, answering(call, "the update has begun"));
}

void finish_weight_update(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    if (fields.find("baseline") != nullptr) {
      fields.reject("baseline", "is not supported: the server computes no checksums");
    }
    call.service.engine->update_from_trainer({.commits = true, .options = read_update_options(fields)},
                                             answering(call, "the weights are updated"));
  });
}

}  // namespace moebius
