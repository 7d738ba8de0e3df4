#include "server/admin/trainer_control.h"

#include <array>
#include <string>
#include <utility>

#include "frontend/generation/sampling_fields.h"
#include "frontend/json/api_error.h"
#include "frontend/json/request_fields.h"
#include "frontend/model/update_checkpoint.h"
#include "frontend/pickle/shared_buckets.h"
#include "server/admin/trainer_replies.h"

namespace moebius {
namespace {

constexpr std::size_t kMaxTags = 16;
constexpr auto kNotInUpdates = std::to_array<Unsupported>({{"load_format", R"("auto")", R"("safetensors")"}});
constexpr auto kNotInTensorUpdates = std::to_array<Unsupported>({{"load_format", R"("flattened_bucket")"}});

PauseMode read_pause_mode(const RequestFields& fields) {
  const std::string mode = fields.string("mode").value_or("abort");
  if (mode != "abort" && mode != "retract" && mode != "in_place") {
    fields.reject("mode", R"(must be "abort", "retract" or "in_place")");
  }
  return mode == "abort" ? PauseMode::kAbort : (mode == "retract" ? PauseMode::kRetract : PauseMode::kInPlace);
}

// Graphs stay valid while the memory is away, so their tag asks for nothing.
MemoryParts read_memory_tags(const RequestFields& fields) {
  const std::vector<std::string> tags = fields.strings("tags", kMaxTags);
  MemoryParts parts{.weights = tags.empty(), .kv_cache = tags.empty()};
  for (const std::string& tag : tags) {
    if (tag != "weights" && tag != "kv_cache" && tag != "cuda_graph") {
      fields.reject("tags", R"(may have "weights", "kv_cache" and "cuda_graph", but not `)" + excerpt(tag) + "`");
    }
    parts.weights = parts.weights || tag == "weights";
    parts.kv_cache = parts.kv_cache || tag == "kv_cache";
  }
  return parts;
}

std::shared_ptr<const Checkpoint> read_model_path(const RequestFields& fields, const ServedModel& model) {
  const std::filesystem::path folder(fields.required_string("model_path"));
  try {
    return open_update(folder, model);
  } catch (const std::runtime_error& error) {
    throw ApiError::in_field("model_path", std::string("is refused, and nothing has changed: ") + error.what());
  }
}

}  // namespace

void pause_generation(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    const PauseMode mode = read_pause_mode(fields);
    if (mode == PauseMode::kAbort) {
      call.service.registry.abort_unsubmitted();
    }
    call.service.engine->pause(mode, answering(call, "generation is paused"));
  });
}

void continue_generation(const Call& call) { call.service.engine->resume(answering(call, "generation continues")); }

void abort_request(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    Service& service = call.service;
    if (fields.flag("abort_all")) {
      call.access.require_control(call.credential);
      service.registry.abort_unsubmitted();
      service.engine->cancel_all(answering(call, "all requests are aborted"));
      return;
    }
    std::string rid = read_name(fields, "rid").value_or("");
    if (rid.empty()) {
      fields.reject("rid", "is required, unless `abort_all` is true");
    }
    service.registry.abort(*service.engine, std::move(rid),
                           {call.credential, std::string(call.access.key_in(call.head))});
    call.responder->respond(HttpStatus::kOk, success_json("the request is aborted, if it was open"));
  });
}

void flush_cache(const Call& call) {
  call.service.engine->flush_prefix_cache(answering(call, "the prefix cache is flushed"));
}

void update_weights_from_disk(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    Service& service = call.service;
    refuse(fields, kNotInUpdates);
    UpdateOptions options = read_update_options(fields);
    std::shared_ptr<const Checkpoint> weights = read_model_path(fields, service.model);
    if (options.abort_requests) {
      service.registry.abort_unsubmitted();
    }
    service.engine->update_weights(std::move(weights), std::move(options),
                                   answering_update(call, "the weights are updated"));
  });
}

void update_weights_from_tensor(const Call& call) {
  with_bucket(call, [&](const RequestFields& fields) {
    refuse(fields, kNotInTensorUpdates);
    send_to_engine(call, {.buckets = {read_sglang_shared_bucket(fields, call.service.engine->capacity().ranks)},
                          .options = read_update_options(fields)});
  });
}

void begin_weight_update(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    send_to_engine(call, {.begins = true, .options = read_update_options(fields)});
  });
}

void end_weight_update(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    send_to_engine(call, {.commits = true, .options = read_update_options(fields)});
  });
}

void release_memory_occupation(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    call.service.engine->release_memory(read_memory_tags(fields),
                                        fields.flag("keep_weights", call.service.training.keeps_weights),
                                        answering(call, "the memory is released"));
  });
}

void resume_memory_occupation(const Call& call) {
  with_fields(call, [&](const RequestFields& fields) {
    call.service.engine->restore_memory(read_memory_tags(fields), answering(call, "the memory is taken back"));
  });
}

void refuse_other_updates(const Call& call) {
  send_failure(*call.responder,
               {HttpStatus::kNotImplemented,
                "this server does not take weights or versions in this way: send whole tensors, with any LoRA merged, "
                "through /update_weights_from_disk or /update_weights_from_distributed"});
}

}  // namespace moebius
