#include "hub/client.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <format>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numbers.h"
#include "bridge/bridge.h"

namespace moebius {
namespace {

constexpr std::size_t kFilesAtOnce = 16;

bridge::Hub connect(const HubClient& client, const char* timeout_variable, bool retries) {
  return {.endpoint = bridge::bytes(client.settings.endpoint),
          .token = bridge::bytes(client.settings.token),
          .origin = bridge::bytes(client.settings.origin),
          .model = bridge::bytes(client.model),
          .timeout_seconds = hub_timeout_seconds(timeout_variable),
          .retries = retries,
          .warn = [](bridge::Bytes message) { spdlog::warn("{}", bridge::text(message)); }};
}

[[noreturn]] void throw_failure(const HubClient& client, const std::string& what, const std::string& reason) {
  if (reason.ends_with(" GatedRepo")) {
    throw Error(std::format("{0} is gated: ask for access at {1}/{0}, then set HF_TOKEN to that account's token",
                            client.model, client.settings.endpoint));
  }
  throw Error(std::format("cannot download {}: {}. Check the network and the room in {}, or give a folder", what,
                          reason, client.settings.cache.string()));
}

std::string ask_about(const HubClient& client, auto function, const std::string& revision, bool retries) {
  const bridge::Hub hub = connect(client, "HF_HUB_ETAG_TIMEOUT", retries);
  std::string answer;
  if (function(&hub, bridge::bytes(revision), bridge::reply_into(answer))) {
    return answer;
  }
  if (answer.ends_with(" RevisionNotFound")) {
    throw UnknownRevision(std::format("{} has no revision {}: check --revision", client.model, revision));
  }
  // The hub answers a stranger with 401 for a model that does not exist, so as not to reveal private ones.
  const bool refused =
      answer.starts_with("HTTP 401") || answer.starts_with("HTTP 403") || answer.starts_with("HTTP 404");
  if (refused && !answer.ends_with(" GatedRepo")) {
    throw Error(std::format(
        "{} is neither a folder nor a model that {} lets you see ({}): check the name and, if the model is private, "
        "HF_TOKEN",
        with_revision(client.model, client.settings), client.settings.endpoint, answer));
  }
  throw_failure(client, client.model, answer);
}

// What the downloads of one job share.
class ProgressCounter {
 public:
  // One file's part in it.
  struct Share {
    ProgressCounter& counter;
    std::uint64_t bytes = 0;
  };

  ProgressCounter(std::span<const HubFile> files, std::string_view job, const Progress& progress)
      : job_(job), progress_(progress) {
    for (const HubFile& file : files) {
      total_bytes_ += file.size;
    }
  }

  // Passes on a thousandth of the job at a time, and says whether to go on.
  static bool update(void* context, std::uint64_t bytes) noexcept {
    auto& [counter, counted] = *static_cast<Share*>(context);
    const std::scoped_lock lock(counter.mutex_);
    counter.done_bytes_ += bytes - counted;
    counted = bytes;
    if (counter.progress_ && counter.done_bytes_ >= counter.next_bytes_ && counter.done_bytes_ < counter.total_bytes_) {
      counter.next_bytes_ = counter.done_bytes_ + ceil_div(counter.total_bytes_, 1000);
      counter.progress_(counter.job_, counter.done_bytes_, counter.total_bytes_);
    }
    return !counter.failure_;
  }

  void fail(const std::exception_ptr& failure) {
    const std::scoped_lock lock(mutex_);
    failure_ = failure_ ? failure_ : failure;
  }

  // The job's end is reported only once the files are in place.
  void finish() const {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    if (progress_ && total_bytes_ > 0) {
      progress_(job_, total_bytes_, total_bytes_);
    }
  }

 private:
  std::string_view job_;
  const Progress& progress_;
  std::mutex mutex_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t next_bytes_ = 0;
  std::exception_ptr failure_;
};

void download_file(const HubClient& client, const HubSnapshot& snapshot, const HubFile& file,
                   ProgressCounter& counter) {
  ProgressCounter::Share share{counter};
  if (!ProgressCounter::update(&share, 0)) {
    return;
  }
  const bridge::Hub hub = connect(client, "HF_HUB_DOWNLOAD_TIMEOUT", true);
  const bridge::HubDownload download{.commit = bridge::bytes(snapshot.commit()),
                                     .name = bridge::bytes(file.name),
                                     .size = file.size,
                                     .hash = bridge::bytes(file.hash),
                                     .lock = bridge::bytes(file.lock.native()),
                                     .partial = bridge::bytes(file.partial.native()),
                                     .destination = bridge::bytes(file.destination.native()),
                                     .context = &share,
                                     .go_on = ProgressCounter::update};
  std::string reason;
  if (!bridge::moebius_hub_download(&hub, &download, bridge::reply_into(reason))) {
    throw_failure(client, std::format("{} of {}", file.name, client.model), reason);
  }
  snapshot.link(file);
  ProgressCounter::update(&share, file.size);
}

}  // namespace

std::string with_revision(const std::string& model, const HubSettings& settings) {
  return settings.revision == HubSettings().revision ? model : model + " at --revision " + settings.revision;
}

std::string HubClient::commit() const {
  if (is_commit_hash(settings.revision)) {
    return settings.revision;
  }
  std::string commit = ask_about(*this, bridge::moebius_hub_commit, settings.revision, !can_do_without);
  if (!is_commit_hash(commit)) {
    throw_failure(*this, model, "the hub's answer is not a commit hash");
  }
  return commit;
}

std::string HubClient::listing(const std::string& commit) const {
  const bool is_first_question = commit == settings.revision;
  return ask_about(*this, bridge::moebius_hub_listing, commit, !(can_do_without && is_first_question));
}

void HubClient::download(const HubSnapshot& snapshot, std::span<const HubFile> files, std::string_view job,
                         const Progress& progress) const {
  ProgressCounter counter(files, job, progress);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t index = 0; (index = next++) < files.size();) {
        download_file(*this, snapshot, files[index], counter);
      }
    } catch (...) {
      counter.fail(std::current_exception());
    }
  };
  std::vector<std::jthread> workers(std::min(files.size(), kFilesAtOnce));
  std::ranges::generate(workers, [&] { return std::jthread(work); });
  workers.clear();
  counter.finish();
}

}  // namespace moebius
