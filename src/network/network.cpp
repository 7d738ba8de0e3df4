#include "network/network.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <format>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "network/backoff.h"

namespace moebius {
namespace {

constexpr std::chrono::milliseconds kTick(250);

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace

Network::Network(std::unique_ptr<Wire> wire, double silence_seconds)
    : wire_(std::move(wire)), index_(wire_->index()), peers_(wire_->size()) {
  carrier_ = std::jthread([this](const std::stop_token& stop) {
    try {
      carry(stop);
    } catch (const std::exception& error) {
      record_failure(error.what());
    }
  });
  judge_ = std::jthread([this, silence_seconds](const std::stop_token& stop) { count_silence(stop, silence_seconds); });

  std::vector<Message> hosts = gather(make_message(host_name()));
  const std::scoped_lock lock(mutex_);
  for (int process = 0; process < size(); ++process) {
    peers_[process].host = MessageReader(std::move(hosts[process])).read<std::string>();
  }
}

Network::~Network() = default;

std::string Network::name_of(int process) const {
  const std::scoped_lock lock(mutex_);
  const std::string& host = peers_[process].host;
  return std::format("{} {}{}{}", wire_->joins_nodes() ? "node" : "process", process, host.empty() ? "" : " on ", host);
}

std::vector<int> Network::neighbours() const {
  std::vector<int> processes;
  for (int process = 0; process < size(); ++process) {
    if (peers_[process].host == peers_[index_].host) {
      processes.push_back(process);
    }
  }
  return processes;
}

// Where a launcher has dealt the processes out in turn, the runs on one host are short, and each counts as a node.
Topology Network::topology_of(int ranks) const {
  if (ranks < size() || ranks > size() * kMaxLocalRanks || ranks % size() != 0) {
    throw Error(std::format("--ranks is {}, and {} processes need from 1 to {} each; change it, or leave it out", ranks,
                            size(), kMaxLocalRanks));
  }
  int run = wire_->joins_nodes() ? 1 : size();
  for (int process = 1; process < size(); ++process) {
    if (peers_[process].host != peers_[process - 1].host) {
      run = std::gcd(run, process);
    }
  }
  return {.ranks = ranks, .node_ranks = ranks / size() * run, .process_ranks = ranks / size()};
}

void Network::send(int to, Channel channel, Message message) { post(to, channel, std::move(message)); }

void Network::broadcast(Channel channel, Message message) { post(std::nullopt, channel, std::move(message)); }

// The channel travels as the last byte. Nothing follows a goodbye, since MPI must end with nothing under way.
void Network::post(std::optional<int> to, Channel channel, Message message) {
  message.push_back(static_cast<std::byte>(channel));
  const auto shared = std::make_shared<Message>(std::move(message));
  const std::scoped_lock lock(mutex_);
  for (int process = 0; process < size() && !leaving_; ++process) {
    if (process != index_ && process == to.value_or(process)) {
      outbox_.push_back({process, shared});
    }
  }
  leaving_ = leaving_ || channel == Channel::kGoodbye;
  posted_.notify_one();
}

Message Network::receive(int from, Channel channel) {
  std::unique_lock lock(mutex_);
  std::deque<Message>& inbox = peers_[from].inboxes.at(static_cast<std::size_t>(channel));
  arrived_.wait(lock, [&] { return !inbox.empty() || failed_; });
  if (inbox.empty()) {
    throw_if_failed();
  }
  Message message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

std::vector<Message> Network::gather(const Message& own) {
  broadcast(Channel::kGather, own);
  std::vector<Message> all(size());
  for (int process = 0; process < size(); ++process) {
    all[process] = process == index_ ? own : receive(process, Channel::kGather);
  }
  return all;
}

void Network::begin_swap(const Swap& swap) {
  throw_if_failed();
  wire_->start_swap(swap);
}

void Network::end_swap(const std::function<void()>& still_waiting) {
  // Within a step most waits are shorter than a sleep.
  constexpr std::chrono::microseconds kLongestSpin(500);
  // A long buffer moves a little with each poll, and MPI says so only by the time that the poll takes.
  constexpr std::chrono::microseconds kIdlePoll(30);
  Backoff backoff;
  for (Backoff poll; !wire_->poll_swap(); poll.reset()) {
    if (poll.waited() > kIdlePoll) {
      backoff.reset();
    }
    throw_if_failed();
    still_waiting();
    if (backoff.waited() < kLongestSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(backoff.nap());
    }
  }
}

void Network::listen(Listeners listeners) {
  const std::scoped_lock lock(listeners_mutex_);
  listeners_ = std::move(listeners);
  if (failed_ && listeners_.on_failure) {
    listeners_.on_failure(failure_);
  }
}

void Network::ask_leader_to_stop(int signal) { send(0, Channel::kStopRequest, make_message(signal)); }

void Network::fail(const std::string& cause) {
  if (record_failure(cause)) {
    broadcast(Channel::kFailure, make_message(cause));
  }
}

bool Network::record_failure(const std::string& cause) {
  const std::scoped_lock listeners_lock(listeners_mutex_);
  if (failed_) {
    return false;
  }
  {
    const std::scoped_lock lock(mutex_);
    failure_ = cause;
    failed_ = true;
  }
  arrived_.notify_all();
  if (listeners_.on_failure) {
    listeners_.on_failure(cause);
  }
  return true;
}

void Network::throw_if_failed() const {
  if (failed_) {
    throw Error(failure_);
  }
}

void Network::leave() {
  broadcast(Channel::kGoodbye, {});
  {
    std::unique_lock lock(mutex_);
    peers_[index_].has_left = true;
    arrived_.wait(lock, [this] {
      return failed_ || (outbox_.empty() && !sending_ && std::ranges::all_of(peers_, &Peer::has_left));
    });
  }
  throw_if_failed();
  judge_ = {};
  carrier_ = {};
  wire_->close();
}

void Network::carry(const std::stop_token& stop) {
  Backoff backoff;
  auto next_pulse = std::chrono::steady_clock::now();
  std::vector<Envelope> envelopes;
  while (!stop.stop_requested()) {
    bool active = false;
    for (Envelope& envelope : envelopes) {
      active = active || envelope.message->size() > 1;
      wire_->send(std::move(envelope));
    }
    for (const Envelope& envelope : wire_->poll()) {
      if (envelope.message) {
        active = deliver(envelope.peer, std::move(*envelope.message)) || active;
      } else {
        lose(envelope.peer);
      }
    }
    if (const auto now = std::chrono::steady_clock::now(); now >= next_pulse) {
      next_pulse = now + kTick;
      broadcast(Channel::kPulse, {});
    }

    std::unique_lock lock(mutex_);
    sending_ = wire_->has_messages_under_way();
    if (leaving_) {
      arrived_.notify_all();
    }
    if (active) {
      backoff.reset();
    }
    const auto nap = sending_ ? Backoff::kShortestNap : backoff.nap();
    posted_.wait_for(lock, stop, nap, [this] { return !outbox_.empty(); });
    envelopes = std::exchange(outbox_, {});
    sending_ = sending_ || !envelopes.empty();
  }
}

bool Network::deliver(int from, Message message) {
  if (message.empty() || static_cast<Channel>(message.back()) > Channel::kGoodbye) {
    fail(name_of(from) + " sent a malformed message");
    return true;
  }
  const auto channel = static_cast<Channel>(message.back());
  message.pop_back();
  if (channel == Channel::kFailure) {
    record_failure(name_of(from) + ": " + MessageReader(std::move(message)).read<std::string>());
    return true;
  }
  if (channel == Channel::kStopRequest) {
    const std::scoped_lock lock(listeners_mutex_);
    if (listeners_.on_stop_request) {
      listeners_.on_stop_request(MessageReader(std::move(message)).read<int>());
    }
    return true;
  }
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[from];
  peer.silent_ticks = 0;
  if (channel == Channel::kPulse) {
    return false;
  }
  if (channel == Channel::kGoodbye) {
    peer.has_left = true;
  } else {
    peer.inboxes.at(static_cast<std::size_t>(channel)).push_back(std::move(message));
  }
  arrived_.notify_all();
  return true;
}

void Network::lose(int process) {
  std::unique_lock lock(mutex_);
  if (!peers_[process].has_left) {
    lock.unlock();
    fail(std::format("the connection to {} has ended: it has probably died", name_of(process)));
  }
}

// Counts its own ticks and reads no clock, so that a job that was suspended as a whole goes on afterwards.
void Network::count_silence(const std::stop_token& stop, double silence_seconds) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
    if (const std::optional<int> lost = wire_->peer_of_crashed_send()) {
      lock.unlock();
      fail(std::format("MPI crashed in a send to {}, which has probably died", name_of(*lost)));
      return;
    }
    for (int process = 0; process < size(); ++process) {
      Peer& peer = peers_[process];
      if (process != index_ && !peer.has_left &&
          ++peer.silent_ticks * kTick >= std::chrono::duration<double>(silence_seconds)) {
        lock.unlock();
        fail(std::format("{} has been silent for {:g} s: it has died, hangs or is cut off", name_of(process),
                         silence_seconds));
        return;
      }
    }
  }
}

}  // namespace moebius
