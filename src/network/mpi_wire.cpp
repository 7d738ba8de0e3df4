#include "network/mpi_wire.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/error.h"
#include "network/mpi_send.h"

namespace moebius {
namespace {

constexpr std::size_t kLongestMpiBytes = std::size_t{1} << 30U;  // MPI counts in ints
constexpr int kMessageTag = 0;
constexpr int kBufferTag = 1;

MpiHandle start_receive(void* data, int bytes, int from, int tag) {
  MpiHandle request = 0;
  mpi_must(mpi().Irecv(data, bytes, mpi().constants.byte, from, tag, mpi().constants.world, &request));
  return request;
}

// It uses none of MPI's own waits, which spin, and last for ever if the other side is gone.
class MpiWire final : public Wire {
 public:
  MpiWire() {
    int level = 0;
    mpi_must(mpi().Init_thread(nullptr, nullptr, kMpiThreadMultiple, &level));
    if (level < kMpiThreadMultiple) {
      throw Error("this MPI cannot be called from several threads at once; use one with MPI_THREAD_MULTIPLE");
    }
    // By default an error ends the process before it has told its clients.
    mpi_must(mpi().Comm_set_errhandler(constants_.world, constants_.errors_return));
    catch_crashes_in_sends();
    int size = 0;
    mpi_must(mpi().Comm_size(constants_.world, &size));
    mpi_must(mpi().Comm_rank(constants_.world, &index_));
    arriving_.resize(size);
  }

  [[nodiscard]] std::string_view name() const override { return "MPI"; }
  [[nodiscard]] int index() const override { return index_; }
  [[nodiscard]] int size() const override { return static_cast<int>(arriving_.size()); }
  [[nodiscard]] bool joins_nodes() const override { return false; }

  void send(Envelope envelope) override {
    Message& message = *envelope.message;
    check(message.size() <= kLongestMpiBytes, "a plan or its result is under a GiB");
    const MpiHandle request = start_send(message.data(), static_cast<int>(message.size()), envelope.peer, kMessageTag);
    leaving_.push_back({std::move(envelope), request});
  }

  std::vector<Envelope> poll() override {
    receive_what_has_come();
    std::vector<Envelope> envelopes;
    for (std::deque<Pending>& queue : arriving_) {
      for (; !queue.empty() && is_complete(queue.front().request); queue.pop_front()) {
        envelopes.push_back(std::move(queue.front().envelope));
      }
    }
    std::erase_if(leaving_, [](Pending& pending) { return is_complete(pending.request); });
    return envelopes;
  }

  [[nodiscard]] bool has_messages_under_way() const override {
    return !leaving_.empty() || !std::ranges::all_of(arriving_, &std::deque<Pending>::empty);
  }

  void start_swap(const Swap& swap) override {
    start_each(swap.receives, start_receive);
    start_each(swap.sends, start_send);
  }

  bool poll_swap() override {
    while (!swapping_.empty() && is_complete(swapping_.back())) {
      swapping_.pop_back();
    }
    return swapping_.empty();
  }

  [[nodiscard]] std::optional<int> peer_of_crashed_send() const override { return moebius::peer_of_crashed_send(); }

  void close() override { mpi().Finalize(); }

 private:
  struct Pending {
    Envelope envelope;
    MpiHandle request = 0;
  };

  // No other thread receives with this tag, so what a probe finds is what the next receive gets.
  void receive_what_has_come() {
    while (true) {
      int found = 0;
      int bytes = 0;
      MpiStatus status;
      mpi_must(mpi().Iprobe(constants_.any_source, kMessageTag, constants_.world, &found, &status));
      if (found == 0) {
        return;
      }
      mpi_must(mpi().Get_count(&status, constants_.byte, &bytes));
      const int peer = status.words[constants_.source_word];
      const auto message = std::make_shared<Message>(bytes);
      arriving_.at(peer).push_back({{peer, message}, start_receive(message->data(), bytes, peer, kMessageTag)});
    }
  }

  // Messages between two processes with one tag are matched in the order started.
  void start_each(const auto& buffers, auto start) {
    for (const auto& [peer, data, bytes] : buffers) {
      for (std::size_t done = 0; done < bytes; done += kLongestMpiBytes) {
        swapping_.push_back(
            start(data + done, static_cast<int>(std::min(bytes - done, kLongestMpiBytes)), peer, kBufferTag));
      }
    }
  }

  MpiConstants constants_ = mpi().constants;
  int index_ = 0;
  std::vector<Pending> leaving_;
  std::vector<std::deque<Pending>> arriving_;  // [peer]
  std::vector<MpiHandle> swapping_;
};

}  // namespace

std::unique_ptr<Wire> start_mpi() { return std::make_unique<MpiWire>(); }

}  // namespace moebius
