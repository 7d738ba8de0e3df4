#include "frontend/generation/workers.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace moebius {
namespace {

constexpr std::size_t kTaskKinds = static_cast<std::size_t>(TaskKind::kWrite) + 1;
constexpr std::size_t kSizes = static_cast<std::size_t>(WorkSize::kLarge) + 1;

// Tokenizing these takes some tens of milliseconds, and about a second.
constexpr std::size_t kSmallBytes = 64U << 10U;
constexpr std::size_t kMediumBytes = 2U << 20U;

constexpr std::size_t kCompileThreads = 8;

}  // namespace

class WorkQueue {
 public:
  void post(std::function<void()> work, std::size_t most_threads) {
    const std::scoped_lock lock(mutex_);
    if (stopped_) {
      return;
    }
    queue_.push_back(std::move(work));
    if (queue_.size() > idle_ && threads_.size() < most_threads) {
      pthread_setname_np(threads_.emplace_back([this] { serve(); }).native_handle(), "worker");
    }
    posted_.notify_one();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    const auto dropped = std::exchange(queue_, {});
    const auto joined = std::exchange(threads_, {});
    posted_.notify_all();
    lock.unlock();  // before the threads are joined and the work is destroyed
  }

 private:
  void serve() {
    while (const std::function<void()> work = take()) {
      work();
    }
  }

  std::function<void()> take() {
    std::unique_lock lock(mutex_);
    ++idle_;
    posted_.wait(lock, [this] { return stopped_ || !queue_.empty(); });
    --idle_;
    if (stopped_) {
      return nullptr;
    }
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::jthread> threads_;
  std::size_t idle_ = 0;
  bool stopped_ = false;
};

struct Workers::Queues {
  std::array<std::array<WorkQueue, kSizes>, kTaskKinds> by_kind_and_size;
  std::size_t threads = std::clamp(std::thread::hardware_concurrency() / 2, 2U, 16U);
};

Workers::Workers() : queues_(std::make_unique<Queues>()) {}

Workers::~Workers() { stop(); }

void Workers::post(TaskKind kind, std::size_t bytes, std::function<void()> work) {
  const auto size =
      bytes > kMediumBytes ? WorkSize::kLarge : (bytes > kSmallBytes ? WorkSize::kMedium : WorkSize::kSmall);
  post(kind, size, std::move(work));
}

void Workers::post(TaskKind kind, WorkSize size, std::function<void()> work) {
  WorkQueue& queue = queues_->by_kind_and_size.at(static_cast<std::size_t>(kind)).at(static_cast<std::size_t>(size));
  // A grammar's cost is only estimated, so cheap ones must be able to pass a few costly ones.
  const std::size_t threads =
      kind == TaskKind::kCompile ? std::max(queues_->threads, kCompileThreads) : queues_->threads;
  // Large work runs alone, because it takes many times its size in memory.
  queue.post(std::move(work), size == WorkSize::kLarge ? 1 : threads);
}

void Workers::stop() {
  for (auto& queues : queues_->by_kind_and_size) {
    std::ranges::for_each(queues, &WorkQueue::stop);
  }
}

}  // namespace moebius
