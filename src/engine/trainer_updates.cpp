// The loop's part in the update of a trainer that calls from afar, and so may never say that it has ended.
#include <spdlog/spdlog.h>

#include <format>
#include <tuple>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "engine/loop.h"

namespace moebius {

Engine::Loop::Outcome Engine::Loop::carry_out(const TrainerCall& call) {
  Outcome refusal;
  if (call.begins && open_update_) {
    abandon("its trainer began another");
  }
  const bool is_implicit = !open_update_ && !call.begins;
  if (is_implicit && call.buckets.empty()) {
    return "no update is open: it was never begun, or it has failed or timed out";
  }
  if (!open_update_) {
    refusal = carry_out(BeginUpdateCommand{.id = kTrainersUpdate});
  }
  if (!refusal) {
    open_update_->is_implicit = open_update_->is_implicit || is_implicit;
    open_update_->options.version = call.options.version ? call.options.version : open_update_->options.version;
    open_update_->options.pause_afterwards = open_update_->options.pause_afterwards || call.options.pause_afterwards;
  }
  for (const std::shared_ptr<const DeviceBucket>& bucket : call.buckets) {
    if (refusal) {
      drop_bucket(bucket);
    } else if (const Outcome failure = write_bucket(bucket)) {
      refusal = fail_update(*failure);
    }
  }
  if (refusal) {
    return refusal;
  }
  open_update_->deadline_seconds = now_seconds() + options_.update_timeout_seconds;
  return call.commits || (open_update_->is_implicit && !status_.paused) ? commit_trainers_update() : std::nullopt;
}

Engine::Loop::Outcome Engine::Loop::carry_out(const TrainerGroupCommand& action) {
  const double seconds = options_.update_timeout_seconds;
  try {
    watch_transfer([this, action, seconds] { ranks_.order_trainer_group(*action.order, seconds); }, seconds);
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

Engine::Loop::Outcome Engine::Loop::write_bucket(const std::shared_ptr<const DeviceBucket>& bucket) {
  const BucketTerms terms{.seconds = options_.update_timeout_seconds,
                          .is_first = !std::exchange(open_update_->has_device_buckets, true)};
  const auto found = std::make_shared<std::shared_ptr<const Checkpoint>>();
  return write_with([this, bucket, terms, found] { ranks_.load(*bucket, terms, *found); }, *found, terms.seconds);
}

// Its sender would otherwise wait for ever.
void Engine::Loop::drop_bucket(const std::shared_ptr<const DeviceBucket>& bucket) {
  const BucketTerms terms{.seconds = options_.update_timeout_seconds, .is_dropped = true};
  try {
    watch_transfer(
        [this, bucket, terms] {
          std::shared_ptr<const Checkpoint> none;
          ranks_.load(*bucket, terms, none);
        },
        terms.seconds);
  } catch (const WeightsRefused& error) {
    spdlog::debug("a refused bucket did not arrive: {:?}", error.what());
  }
}

Engine::Loop::Outcome Engine::Loop::commit_trainers_update() {
  try {
    if (open_update_->has_device_buckets) {
      ranks_.finish_buckets();
    }
  } catch (const Error& error) {
    return fail_update(error.what());
  }
  commit();
  return std::nullopt;
}

void Engine::Loop::await_command() {
  if (!is_open(kTrainersUpdate)) {
    mailbox_.wait(std::nullopt);
    return;
  }
  mailbox_.wait(std::chrono::duration<double>(open_update_->deadline_seconds - now_seconds()));
  read_mailbox();
  if (commands_.empty() && now_seconds() >= open_update_->deadline_seconds) {
    abandon(std::format("its trainer was silent for {:g} s", options_.update_timeout_seconds));
    note_availability();
  }
}

}  // namespace moebius
