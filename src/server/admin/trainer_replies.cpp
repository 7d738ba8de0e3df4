#include "server/admin/trainer_replies.h"

#include <utility>

#include "frontend/generation/sampling_fields.h"
#include "frontend/json/json_writer.h"

namespace moebius {
namespace {

HttpStatus status_of_refused_update(const EngineStatus& status) {
  if (status.released.weights) {
    return HttpStatus::kConflict;
  }
  return status.damaged || status.failure ? HttpStatus::kInternalError : HttpStatus::kBadRequest;
}

void read_body(const Call& call, const std::function<void(const RequestFields&)>& work) {
  work(RequestFields(*parse_object(call.input.empty() ? "{}" : call.input)));
}

}  // namespace

void send_failure(Responder& responder, const ApiError& error) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("success").boolean(false).key("message").string(to_valid_utf8(error.what()));
  error.write_member(json);
  json.end_object();
  responder.respond(error.status(), std::move(out));
}

std::string success_json(std::string_view message, std::string_view more_members) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("success").boolean(true).key("message").string(message);
  (more_members.empty() ? json : json.raw(more_members)).end_object();
  return out;
}

void with_fields(const Call& call, const std::function<void(const RequestFields&)>& work) {
  try {
    read_body(call, work);
  } catch (const ApiError& error) {
    send_failure(*call.responder, error);
  }
}

void with_bucket(const Call& call, const std::function<void(const RequestFields&)>& work) {
  try {
    read_body(call, work);
  } catch (const ApiError& error) {
    refuse_bucket(*call.service.engine, call.responder, error);
  }
}

void refuse_bucket(Engine& engine, std::shared_ptr<HttpResponder> responder, const ApiError& error) {
  engine.miss_bucket(error.what(), [responder = std::move(responder), error](const std::optional<std::string>& more) {
    send_failure(*responder, more ? ApiError(error.status(), *more, error.field()) : error);
  });
}

DoneCallback answering(const Call& call, std::string_view message) {
  return [responder = call.responder, message](const std::optional<std::string>& refusal) {
    if (refusal) {
      send_failure(*responder, {HttpStatus::kConflict, *refusal});
    } else {
      responder->respond(HttpStatus::kOk, success_json(message));
    }
  };
}

// It runs on the engine's thread, whose status already shows the outcome.
DoneCallback answering_update(const Call& call, std::string_view message) {
  return
      [&engine = *call.service.engine, responder = call.responder, message](const std::optional<std::string>& refusal) {
        const EngineStatus status = engine.status();
        if (refusal) {
          send_failure(*responder, {status_of_refused_update(status), *refusal});
          return;
        }
        std::string members;
        JsonWriter json(members);
        json.key("weight_version").string(*status.weight_version);
        json.key("num_paused_requests").number(status.running + status.waiting);
        responder->respond(HttpStatus::kOk, success_json(message, members));
      };
}

UpdateOptions read_update_options(const RequestFields& fields) {
  return {.version = read_name(fields, "weight_version"),
          .abort_requests = fields.flag("abort_all_requests"),
          .pause_afterwards = fields.flag("keep_pause")};
}

void send_to_engine(const Call& call, TrainerCall trainer_call) {
  if (trainer_call.options.abort_requests) {
    call.service.registry.abort_unsubmitted();
  }
  const std::string_view unended = trainer_call.buckets.empty() ? "the update has begun" : "the tensors are written";
  DoneCallback done = answering_update(call, trainer_call.commits ? "the weights are updated" : unended);
  call.service.engine->update_from_trainer(std::move(trainer_call), std::move(done));
}

}  // namespace moebius
