#include "network/mpi_transport.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "network/mpi_send.h"

namespace moebius {

MpiTransport::MpiTransport() {
  int level = 0;
  mpi_must(mpi().Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
  if (level < MPI_THREAD_MULTIPLE) {
    throw Error("this MPI cannot be called from several threads at once; use one with MPI_THREAD_MULTIPLE");
  }
  // By default an error ends the process before it has told its clients.
  mpi_must(mpi().Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  catch_crashes_in_sends();
  int size = 0;
  mpi_must(mpi().Comm_size(MPI_COMM_WORLD, &size));
  mpi_must(mpi().Comm_rank(MPI_COMM_WORLD, &index_));
  arriving_.resize(size);
}

void MpiTransport::close() { mpi().Finalize(); }

void MpiTransport::send(Envelope envelope) {
  check(envelope.message->size() <= kLongestMpiBytes, "a plan or its result is under a GiB");
  Pending& pending = leaving_.emplace_back(Pending{std::move(envelope)});
  const auto& [peer, message] = pending.envelope;
  mpi_must(start_send(message->data(), static_cast<int>(message->size()), MPI_BYTE, peer, kMessageTag, MPI_COMM_WORLD,
                      &pending.request));
}

std::vector<Envelope> MpiTransport::poll() {
  // No other thread receives with this tag, so what a probe finds is what the next receive gets.
  while (true) {
    int found = 0;
    int bytes = 0;
    MPI_Status status{};
    mpi_must(mpi().Iprobe(MPI_ANY_SOURCE, kMessageTag, MPI_COMM_WORLD, &found, &status));
    if (found == 0) {
      break;
    }
    mpi_must(mpi().Get_count(&status, MPI_BYTE, &bytes));
    const int peer = status.MPI_SOURCE;
    Pending& pending = arriving_.at(peer).emplace_back(Pending{{peer, std::make_shared<Message>(bytes)}});
    mpi_must(mpi().Irecv(pending.envelope.message->data(), bytes, MPI_BYTE, peer, kMessageTag, MPI_COMM_WORLD,
                         &pending.request));
  }

  std::vector<Envelope> envelopes;
  for (std::deque<Pending>& queue : arriving_) {
    for (; !queue.empty() && is_complete(queue.front().request); queue.pop_front()) {
      envelopes.push_back(std::move(queue.front().envelope));
    }
  }
  std::erase_if(leaving_, [](Pending& pending) { return is_complete(pending.request); });
  return envelopes;
}

bool MpiTransport::has_messages_under_way() const {
  return !leaving_.empty() || !std::ranges::all_of(arriving_, &std::deque<Pending>::empty);
}

}  // namespace moebius
