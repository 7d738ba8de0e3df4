// A rank's threads: the caller, and helpers that sleep when there is nothing to do.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "base/numbers.h"

namespace moebius::cpu {

class ThreadPool {
 public:
  // Every finished task adds to `pulse`, by which peers tell a busy rank from a lost one.
  ThreadPool(int threads, std::atomic<std::uint64_t>& pulse);

  // Calls body(task, thread) for every task below `count`, and returns when all are done. `body` must not throw.
  template <typename Body>
  void run(int count, const Body& body) {
    run_job(count, std::cref(body));
  }

  // Calls body(index, thread) for every index below `count`, in tasks of `grain` indices.
  template <typename Body>
  void for_each(int count, int grain, const Body& body) {
    run(ceil_div(count, grain), [&](int task, int thread) {
      for (int index = task * grain; index < std::min(count, (task + 1) * grain); ++index) {
        body(index, thread);
      }
    });
  }

  // Into how many pieces to cut each of `blocks` jobs, for all threads to finish at about the same time.
  [[nodiscard]] int pieces_for(int blocks) const {
    return helpers_.empty() ? 1 : ceil_div(3 * (static_cast<int>(helpers_.size()) + 1), std::max(blocks, 1));
  }

 private:
  using Job = std::function<void(int task, int thread)>;

  void run_job(int count, const Job& job);
  void take_tasks(int thread);
  void help(int thread);

  // A thread reads these two only while it holds a task, so a helper that wakes late delays nobody.
  const Job* job_ = nullptr;
  int count_ = 0;

  std::atomic<int> unclaimed_ = 0;  // negative dismisses the helpers
  std::atomic<int> unfinished_ = 0;
  std::atomic<std::uint64_t>& pulse_;
  std::vector<std::jthread> helpers_;
};

}  // namespace moebius::cpu
