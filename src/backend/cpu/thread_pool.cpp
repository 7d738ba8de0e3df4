#include "backend/cpu/thread_pool.h"

#include "backend/cpu/spin.h"

namespace moebius::cpu {

ThreadPool::ThreadPool(int threads, std::atomic<std::uint64_t>& pulse) : pulse_(pulse) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread](const std::stop_token& stop) {
      const std::stop_callback dismiss(stop, [this] {
        unclaimed_ = -1;
        unclaimed_.notify_all();
      });
      help(thread);
    });
  }
}

void ThreadPool::run_job(int count, const Job& job) {
  if (count <= 1 || helpers_.empty()) {
    for (int task = 0; task < count; ++task) {
      job(task, 0);
      ++pulse_;
    }
    return;
  }
  job_ = &job;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  unclaimed_.notify_all();
  take_tasks(0);
  if (!spin_until([&] { return unfinished_ == 0; })) {
    for (int left = unfinished_; left > 0; left = unfinished_) {
      unfinished_.wait(left);
    }
  }
}

void ThreadPool::take_tasks(int thread) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (unclaimed_.compare_exchange_weak(left, left - 1)) {
      (*job_)(count_ - left, thread);
      ++pulse_;
      if (--unfinished_ == 0) {
        unfinished_.notify_one();
      }
    }
  }
}

void ThreadPool::help(int thread) {
  while (unclaimed_ >= 0) {
    take_tasks(thread);
    if (!spin_until([&] { return unclaimed_ != 0; })) {
      unclaimed_.wait(0);
    }
  }
}

}  // namespace moebius::cpu
