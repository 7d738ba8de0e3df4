// A thread for each of this process's ranks. Every thread runs every job, in the order posted.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "device/backend.h"

namespace moebius {

// When a job throws, the back end is aborted, so that no rank goes on waiting for that one, and later jobs are skipped.
// One thread at a time may call this class. Its destructor runs what has been posted, and leaves every device idle.
class RankThreads {
 public:
  using Job = std::function<void(int rank)>;
  using Ticket = std::uint64_t;

  explicit RankThreads(Backend& backend);

  Ticket post(Job job);
  // Returns once every thread is past the job, though the devices may not be. Throws the first failure of any job.
  void wait(Ticket ticket);
  void run(Job job) { wait(post(std::move(job))); }

  // Treats a failure noticed elsewhere as a job's, and returns the first one, which is the cause of the rest.
  // Any thread.
  std::exception_ptr fail(std::exception_ptr failure);

  // Waits for what the destructor would. Nothing may be posted afterwards.
  void join() { threads_.clear(); }

 private:
  static constexpr std::size_t kMaxJobs = 4;

  void work(int rank, const std::stop_token& stop);
  void attempt(const Job& job, int rank);
  [[nodiscard]] Ticket finished_by_all() const;

  Backend& backend_;
  std::mutex mutex_;
  std::condition_variable_any posted_signal_;
  std::condition_variable finished_signal_;
  std::array<Job, kMaxJobs> jobs_;  // a ring
  Ticket posted_ = 0;
  std::vector<Ticket> finished_;  // by each rank
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace moebius
