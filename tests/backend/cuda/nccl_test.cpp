// No call into NCCL is waited for without a deadline. A stub stands in for the library.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <thread>

#include "backend/cuda/api.h"
#include "backend/cuda/communicator.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/stub/controls.h"
#include "base/error.h"

namespace moebius::cuda {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Nccl : public testing::Test {
 protected:
  static StubNccl& load_stub() {
    const auto file = std::filesystem::read_symlink("/proc/self/exe").replace_filename("libstub_nccl.so");
    setenv("MOEBIUS_NCCL_LIBRARY", file.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    nccl();
    return *reinterpret_cast<decltype(&stub_nccl)>(dlsym(RTLD_DEFAULT, "stub_nccl"))();
  }

  static Communicators join(std::chrono::milliseconds deadline) {
    return join_ranks([](int /*rank*/) {}, {0, 2}, 2, nullptr, deadline);
  }

  // A test that never gets there is ended by its runner.
  static void await(const std::atomic<int>& count, int value) {
    while (count != value) {
      std::this_thread::sleep_for(1ms);
    }
  }

  void TearDown() override {
    stub_.blocks_init = stub_.blocks_swaps = stub_.blocks_abort = false;
    await(stub_.blocked_calls, 0);
    stub_.aborts = 0;
    stub_.carry = nullptr;
  }

  StubNccl& stub_ = load_stub();
};

TEST_F(Nccl, AnOldVersionGetsAWarning) {
  stub_.version = 2'29'01;
  EXPECT_THAT(nccl_warning(), testing::Optional(testing::ContainsRegex("NCCL 2.29.1 can hang.*NCCL 2.29.2 or later")));
  stub_.version = 2'29'02;
  EXPECT_EQ(nccl_warning(), std::nullopt);
}

TEST_F(Nccl, ASetUpThatHangsIsGivenUp) {
  stub_.blocks_init = true;
  EXPECT_THAT([] { join(100ms); },
              ThrowsMessage<Error>(HasSubstr("ranks 0 to 1 to the others after 0.1 s; check NCCL_SOCKET_IFNAME")));
  await(stub_.blocked_calls, 1);
}

TEST_F(Nccl, AWaitEndsAtTheDeadlineAndNamesItsRank) {
  const Communicators joined = join(60s);
  Communicator impatient(nullptr, 5, nullptr, 20ms);
  EXPECT_THAT([&] { impatient.await([] { return cudaErrorNotReady; }); },
              ThrowsMessage<Error>(HasSubstr("rank 5 gave up waiting for NCCL after 20 ms")));
  joined[1]->abort();
  EXPECT_THAT([&] { joined[1]->await([] { return cudaErrorNotReady; }); },
              ThrowsMessage<Error>(HasSubstr("rank 1 stopped")));
}

TEST_F(Nccl, AnAbortGetsPastACallThatHangs) {
  const Communicators joined = join(60s);
  stub_.blocks_swaps = true;
  const std::jthread caller([&] { joined[0]->queue({}, nullptr); });
  await(stub_.blocked_calls, 1);
  joined[0]->abort();
  await(stub_.aborts, 1);
  stub_.blocks_swaps = false;
}

TEST_F(Nccl, AnAbortThatHangsIsLeftBehind) {
  stub_.blocks_abort = true;
  Communicator(nullptr, 0, nullptr, 20ms).abort();
  await(stub_.blocked_calls, 1);
  EXPECT_EQ(stub_.aborts, 1);
}

class NcclOnACard : public Nccl {
 protected:
  void SetUp() override {
    if (count_cuda_devices() == 0) {
      GTEST_SKIP() << "no GPU";
    }
    partitions_ = partition_cards(std::array{0, 0}, 2);
  }

  static void copy(int /*from*/, int /*to*/, void* target, const void* source, std::size_t bytes) {
    std::vector<std::byte> staged(bytes);
    must(cudaMemcpy(staged.data(), source, bytes, cudaMemcpyDeviceToHost));
    must(cudaMemcpy(target, staged.data(), bytes, cudaMemcpyHostToDevice));
  }

  Communicators connect(std::chrono::milliseconds deadline) {
    return connect_ranks(partitions_, {0, 2}, 2, nullptr, deadline);
  }

  std::vector<std::unique_ptr<Partition>> partitions_;
};

TEST_F(NcclOnACard, AGreetingThatArrivesWholeConnects) {
  stub_.carry = copy;
  EXPECT_THAT(connect(60s), testing::SizeIs(2));
}

TEST_F(NcclOnACard, AGreetingThatLosesAWordNamesThePair) {
  stub_.carry = [](int from, int to, void* target, const void* source, std::size_t bytes) {
    copy(from, to, target, source, from == 1 && to == 0 ? bytes - 4 : bytes);
  };
  EXPECT_THAT([&] { connect(60s); }, ThrowsMessage<Error>(HasSubstr("from rank 1 to rank 0 arrived with wrong")));
}

TEST_F(NcclOnACard, AGreetingThatHangsIsGivenUp) {
  stub_.blocks_swaps = true;
  EXPECT_THAT([&] { connect(500ms); }, ThrowsMessage<Error>(HasSubstr("NCCL has not connected")));
  stub_.blocks_swaps = false;
  await(stub_.aborts, 2);
  stub_.carry = copy;
  EXPECT_THAT(connect(60s), testing::SizeIs(2));
}

}  // namespace
}  // namespace moebius::cuda
