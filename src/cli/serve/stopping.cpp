#include "cli/serve/stopping.h"

#include <semaphore.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <initializer_list>

namespace moebius {
namespace {

// A signal handler can reach only globals, and sem_post is one of the few calls that it may make.
sem_t stop_requests;
std::atomic<bool> can_stop_in_order = false;
std::atomic<bool> was_signalled = false;
std::atomic<bool> was_orphaned = false;
std::atomic<pid_t> relay_target = 0;
std::atomic<int> stop_signal = 0;

// While loading there is nothing to wind up, and a second signal means that the user will not wait.
void on_stop_signal(int number) {
  const bool relayed = number >= SIGRTMIN;
  number -= relayed ? SIGRTMIN : 0;
  if (!can_stop_in_order || (!relayed && was_signalled.exchange(true))) {
    _exit(128 + number);
  }
  request_stop(number);
}

void on_parents_death(int /*signal*/) {
  if (!can_stop_in_order) {
    _exit(EXIT_FAILURE);
  }
  was_orphaned = true;
  exit_in_failure_within(kFailureExitSeconds);
  request_stop(0);
}

}  // namespace

void handle_stop_signals() {
  sem_init(&stop_requests, 0, 0);
  for (const int number : {SIGINT, SIGTERM, SIGRTMIN + SIGINT, SIGRTMIN + SIGTERM}) {
    std::signal(number, on_stop_signal);
  }
  std::signal(SIGPIPE, SIG_IGN);  // a log that nobody reads any more is no reason to drop requests
}

void allow_orderly_stop() { can_stop_in_order = true; }

void relay_stop_signals_to(pid_t child) {
  relay_target = child;
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int received) { kill(relay_target, SIGRTMIN + received); });
  }
}

void outlive_parent() {
  std::signal(SIGRTMIN + SIGKILL, on_parents_death);
  prctl(PR_SET_PDEATHSIG, SIGRTMIN + SIGKILL);
  setpgid(0, 0);
}

bool is_orphaned() { return was_orphaned; }

void request_stop(int signal) {
  if (signal != 0) {
    stop_signal = signal;
  }
  sem_post(&stop_requests);
}

int wait_for_stop() {
  while (sem_wait(&stop_requests) != 0) {
  }
  return stop_signal;
}

void exit_in_failure_within(unsigned seconds) {
  std::signal(SIGALRM, [](int) { _exit(EXIT_FAILURE); });
  alarm(seconds);
}

void exit_in_success_within(unsigned seconds) {
  std::signal(SIGALRM, [](int) { _exit(EXIT_SUCCESS); });
  alarm(seconds);
}

}  // namespace moebius
