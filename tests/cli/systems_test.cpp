// A staged transfer is timed over the collective transport, or without it on a machine that lacks NCCL.
#include "cli/bench/systems.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace moebius {
namespace {

TEST(Systems, TheCollectiveTransportIsTakenOnlyIfItStarts) {
  LaunchOptions launch{.device = DeviceChoice::kCpu, .backend = {.ranks = 2}};
  EXPECT_TRUE(make_collective_if_possible(launch)->has_links());

  launch.backend_maker = [](DeviceChoice device, const BackendOptions& options) {
    if (options.transport == Transport::kCollective) {
      throw Error("cannot load libnccl.so.2");
    }
    return make_backend(device, options);
  };
  EXPECT_FALSE(make_collective_if_possible(launch)->has_links());
}

}  // namespace
}  // namespace moebius
