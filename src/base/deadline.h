// Puts a deadline on a call that cannot be interrupted.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>

namespace moebius {

// Runs `work` on a thread of its own, and returns whether it ended in time, or throws what it threw. Meanwhile it calls
// `poll` now and then, which may end the wait by throwing. Work that is given up on is asked to stop and left behind,
// so it must own all that it uses. Time for which the process is suspended does not count.
bool ends_within(std::chrono::milliseconds limit, std::function<void(const std::stop_token&)> work,
                 const std::function<void()>& poll = {});

}  // namespace moebius
