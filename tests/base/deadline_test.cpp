// Work that cannot be interrupted is waited for only so long.
#include "base/deadline.h"

#include <gtest/gtest.h>

#include <future>
#include <memory>
#include <thread>

#include "base/error.h"

namespace moebius {
namespace {

TEST(Deadline, WorkThatEndsOrThrowsIsReported) {
  EXPECT_TRUE(ends_within(std::chrono::minutes(10), [](const std::stop_token&) {}));
  EXPECT_THROW(ends_within(std::chrono::minutes(10), [](const std::stop_token&) { throw Error("broken"); }), Error);
}

TEST(Deadline, WorkThatIsGivenUpOnIsAskedToStop) {
  for (const bool by_poll : {false, true}) {
    const auto stopped = std::make_shared<std::promise<void>>();
    const auto endless = [stopped](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      stopped->set_value();
    };
    if (by_poll) {
      EXPECT_THROW(ends_within(std::chrono::hours(1), endless, [] { throw Error("a peer has died"); }), Error);
    } else {
      EXPECT_FALSE(ends_within(std::chrono::milliseconds(1), endless));
    }
    stopped->get_future().wait();
  }
}

}  // namespace
}  // namespace moebius
