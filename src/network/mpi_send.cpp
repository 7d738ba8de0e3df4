#include "network/mpi_send.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace moebius {
namespace {

constexpr int kNobody = -1;

thread_local std::atomic<int> sending_to = kNobody;
std::atomic<int> crashed_on = kNobody;
struct sigaction earlier_action;

void on_crash(int signal) {
  if (sending_to == kNobody) {
    sigaction(signal, &earlier_action, nullptr);
    raise(signal);
    return;
  }
  crashed_on = sending_to.load();
  while (true) {
    pause();
  }
}

}  // namespace

void catch_crashes_in_sends() {
  struct sigaction action{};
  action.sa_handler = on_crash;
  sigaction(SIGSEGV, &action, &earlier_action);
}

MpiHandle start_send(const void* data, int bytes, int to, int tag) {
  MpiHandle request = 0;
  sending_to = to;
  const int status = mpi().Isend(data, bytes, mpi().constants.byte, to, tag, mpi().constants.world, &request);
  sending_to = kNobody;
  mpi_must(status);
  return request;
}

std::optional<int> peer_of_crashed_send() {
  const int peer = crashed_on;
  return peer == kNobody ? std::nullopt : std::optional(peer);
}

}  // namespace moebius
