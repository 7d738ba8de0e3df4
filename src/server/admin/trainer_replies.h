// What all of a trainer's routes share: reading a body, and answering {"success", "message"}.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "frontend/json/request_fields.h"
#include "server/routes.h"

namespace moebius {

// In SGLang's form, and in that of all our other errors.
void send_failure(Responder& responder, const ApiError& error);
std::string success_json(std::string_view message, std::string_view more_members = {});

// A body is optional where all its fields are. If `work` throws an ApiError, that is the answer.
void with_fields(const Call& call, const std::function<void(const RequestFields&)>& work);

// For a request that brings a bucket, whose update must not go on without it. The first calls the second.
void with_bucket(const Call& call, const std::function<void(const RequestFields&)>& work);
void refuse_bucket(Engine& engine, std::shared_ptr<HttpResponder> responder, const ApiError& error);

// `message` must outlive the answer. The second adds the version, and has a status that says if weights were lost.
DoneCallback answering(const Call& call, std::string_view message);
DoneCallback answering_update(const Call& call, std::string_view message);

// SGLang's `weight_version`, `abort_all_requests` and `keep_pause`.
UpdateOptions read_update_options(const RequestFields& fields);

// Answers once the engine has carried it out or refused.
void send_to_engine(const Call& call, TrainerCall trainer_call);

}  // namespace moebius
