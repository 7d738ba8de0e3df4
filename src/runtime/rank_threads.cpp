#include "runtime/rank_threads.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <iterator>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

std::string what_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

RankThreads::RankThreads(Backend& backend) : backend_(backend), local_(backend.local_ranks()), finished_(local_.count) {
  for (int rank = local_.first; rank < local_.end(); ++rank) {
    threads_.emplace_back([this, rank](const std::stop_token& stop) { work(rank, stop); });
  }
  post([this](int rank) { backend_.device(rank).bind_thread(); });
}

RankThreads::Ticket RankThreads::post(Job job) {
  std::unique_lock lock(mutex_);
  finished_signal_.wait(lock, [&] { return posted_ - finished_by_all() < kMaxJobs; });
  std::swap(jobs_[posted_ % kMaxJobs], job);  // the old job dies outside the lock
  const Ticket ticket = ++posted_;
  lock.unlock();
  posted_signal_.notify_all();
  return ticket;
}

void RankThreads::wait(Ticket ticket, const Job& finish) {
  std::unique_lock lock(mutex_);
  finished_signal_.wait(lock, [&] { return finished_by_all() >= ticket; });
  bool sound = !failure_;
  lock.unlock();
  for (int rank = local_.first; sound && finish && rank < local_.end(); ++rank) {
    sound = attempt(finish, rank);
  }
  if (sound) {
    return;
  }
  try {
    std::rethrow_exception(failure_);  // it is written only once
  } catch (const Error& error) {
    throw Error(diagnose(error.what()));
  }
}

void RankThreads::fail(std::exception_ptr failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    failure_ = std::move(failure);
    backend_.abort();
  }
}

// The abort has ended every wait for a peer, so a rank that is still at work a moment later is the one that is stuck.
std::string RankThreads::diagnose(std::string cause) {
  constexpr std::chrono::milliseconds kMoment(500);
  std::unique_lock lock(mutex_);
  if (!findings_) {
    finished_signal_.wait_for(lock, kMoment, [&] { return finished_by_all() == posted_; });
    std::vector<std::string> findings;
    for (int i = 0; i < local_.count; ++i) {
      if (finished_[i] < posted_) {
        findings.push_back(std::format("rank {}'s thread has not come back", local_.first + i));
      }
    }
    lock.unlock();
    std::ranges::move(backend_.diagnose(), std::back_inserter(findings));
    findings.push_back(what_of(failure_));
    lock.lock();
    findings_ = std::move(findings);
  }
  for (const std::string& finding : *findings_) {
    cause += cause.find(finding) == std::string::npos ? "; " + finding : "";
  }
  return cause;
}

void RankThreads::work(int rank, const std::stop_token& stop) {
  Ticket& finished = finished_[rank - local_.first];
  std::unique_lock lock(mutex_);
  while (posted_signal_.wait(lock, stop, [&] { return finished < posted_; })) {
    if (!failure_) {
      const Job& job = jobs_[finished % kMaxJobs];
      lock.unlock();
      attempt(job, rank);
      lock.lock();
    }
    if (++finished == finished_by_all()) {
      finished_signal_.notify_all();
    }
  }
  lock.unlock();
  attempt([this](int own) { backend_.device(own).wait(); }, rank);
}

bool RankThreads::attempt(const Job& job, int rank) {
  try {
    job(rank);
    return true;
  } catch (const Error& error) {
    const std::string name = std::format("rank {}", rank);
    const std::string text = error.what();
    fail(std::make_exception_ptr(Error(text.starts_with(name + " ") ? text : name + ": " + text)));
  } catch (...) {
    fail(std::current_exception());
  }
  return false;
}

RankThreads::Ticket RankThreads::finished_by_all() const { return std::ranges::min(finished_); }

}  // namespace moebius
