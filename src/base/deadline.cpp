#include "base/deadline.h"

#include <future>
#include <thread>
#include <utility>

namespace moebius {

bool ends_within(std::chrono::milliseconds limit, std::function<void(const std::stop_token&)> work,
                 const std::function<void()>& poll) {
  constexpr std::chrono::milliseconds kTick(50);
  std::packaged_task<void(const std::stop_token&)> task(std::move(work));
  std::future<void> outcome = task.get_future();
  std::jthread thread(std::move(task));
  const auto leave_behind = [&thread] {
    thread.request_stop();
    thread.detach();
  };
  try {
    for (auto waited = kTick; outcome.wait_for(kTick) != std::future_status::ready; waited += kTick) {
      if (waited >= limit) {
        leave_behind();
        return false;
      }
      if (poll) {
        poll();
      }
    }
  } catch (...) {
    leave_behind();
    throw;
  }
  outcome.get();
  return true;
}

}  // namespace moebius
