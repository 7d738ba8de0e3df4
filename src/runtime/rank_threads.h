// A thread for each of this process's ranks. Every thread runs every job, in the order posted.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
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
  // Returns once every thread is past the job, though the devices may not be. The caller's thread then runs `finish`
  // for each rank, which may wait for them. Throws the first failure of either, with the diagnosis if it is an Error.
  void wait(Ticket ticket, const Job& finish = {});
  void run(Job job) { wait(post(std::move(job))); }

  // Treats a failure noticed elsewhere as a job's. Only the first counts, since it is the cause of the rest. Any
  // thread.
  void fail(std::exception_ptr failure);
  // After a failure: `cause`, and then what else is known of each rank. Any thread; it may take three seconds.
  std::string diagnose(std::string cause);

  // Waits for what the destructor would. Nothing may be posted afterwards.
  void join() { threads_.clear(); }

 private:
  static constexpr std::size_t kMaxJobs =
      7;  // two steps and their closings, two moves and a balancing, since no watchdog sees a post

  void work(int rank, const std::stop_token& stop);
  bool attempt(const Job& job, int rank);
  [[nodiscard]] Ticket finished_by_all() const;

  Backend& backend_;
  Range local_;
  std::mutex mutex_;
  std::condition_variable_any posted_signal_;
  std::condition_variable finished_signal_;
  std::array<Job, kMaxJobs> jobs_;  // a ring
  Ticket posted_ = 0;
  std::vector<Ticket> finished_;  // by each rank
  std::exception_ptr failure_;
  std::optional<std::vector<std::string>> findings_;
  std::vector<std::jthread> threads_;
};

}  // namespace moebius
