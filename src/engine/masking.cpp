// The loop's waits for grammars' masks. Each is for a time in which the device is busy anyway.
#include <algorithm>
#include <chrono>
#include <utility>

#include "base/clock.h"
#include "engine/loop.h"

namespace moebius {
namespace {

// Shares of the last step's time. A wait lengthens its step, so at 1 or more, waits could grow without end.
constexpr double kMaskWaitOverStep = 0.25;
constexpr double kLateMaskWaitOverStep = 0.75;

constexpr double kLongestMaskWaitSeconds = 0.005;
constexpr double kShortestLateMaskWaitSeconds = 0.002;
constexpr double kLongestLateMaskWaitSeconds = 0.025;  // that a step with prompts justifies: the next may have none
// The one exception: to go on without a mask would cost its request a prefill.
constexpr double kFurtherWaitWithStatesSeconds = 0.05;

}  // namespace

// A mask that just missed the next plan would cost its request a whole step.
void Engine::Loop::await_masks() {
  const double deadline = now_seconds() + std::min(kMaskWaitOverStep * last_step_seconds_, kLongestMaskWaitSeconds);
  while (!stopping_ && scheduler_.steps_in_flight() > 0 && scheduler_.awaits_masks() && now_seconds() < deadline) {
    mailbox_.wait(std::chrono::duration<double>(deadline - now_seconds()));
    obey_commands();
  }
}

// The open step's forward pass runs while the tokens of the one before it are turned into its masks.
void Engine::Loop::close_step() {
  while (in_flight_.size() > 1) {
    collect_next();
  }
  await_late_masks(std::max({kShortestLateMaskWaitSeconds, kLateMaskWaitOverStep * last_decode_seconds_,
                             std::min(kLateMaskWaitOverStep * last_step_seconds_, kLongestLateMaskWaitSeconds)}));
  scheduler_.note_slow_masks();
  if (capacity().has_states()) {
    await_late_masks(kFurtherWaitWithStatesSeconds);
  }
  ranks_.close(scheduler_.close_step());
}

// Other commands keep their order, and wait until the step is closed.
void Engine::Loop::await_late_masks(double seconds) {
  const double deadline = now_seconds() + seconds;
  for (bool is_overdue = false; !is_overdue && scheduler_.awaits_late_masks();) {
    is_overdue = now_seconds() >= deadline;
    mailbox_.wait(std::chrono::duration<double>(deadline - now_seconds()));
    for (Command& command : mailbox_.take()) {
      if (auto* allow = std::get_if<AllowCommand>(&command);
          allow != nullptr && scheduler_.awaits_late_mask(allow->id)) {
        scheduler_.allow(allow->id, std::move(allow->mask));
      } else {
        commands_.push_back(std::move(command));
      }
    }
  }
}

}  // namespace moebius
