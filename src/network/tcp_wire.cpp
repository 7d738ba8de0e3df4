#include "network/tcp_wire.h"

#include <algorithm>
#include <deque>
#include <format>
#include <utility>

namespace moebius {
namespace {

class TcpWire final : public Wire {
 public:
  TcpWire(int index, std::vector<PeerConnections> peers) : index_(index), peers_(std::move(peers)), swaps_(size()) {
    constexpr std::size_t kLongestMessageBytes = std::size_t{1} << 30U;
    for (PeerConnections& peer : peers_) {
      if (peer.messages) {
        peer.messages->set_longest(kLongestMessageBytes);
      }
    }
  }

  [[nodiscard]] std::string_view name() const override { return "TCP"; }
  [[nodiscard]] int index() const override { return index_; }
  [[nodiscard]] int size() const override { return static_cast<int>(peers_.size()); }
  [[nodiscard]] bool joins_nodes() const override { return true; }

  void send(Envelope envelope) override {
    if (std::optional<MessageSocket>& connection = peers_[envelope.peer].messages) {
      connection->send(std::move(envelope.message));
    }
  }

  std::vector<Envelope> poll() override {
    std::vector<Envelope> envelopes;
    for (int peer = 0; peer < size(); ++peer) {
      std::optional<MessageSocket>& connection = peers_[peer].messages;
      if (!connection) {
        continue;
      }
      while (std::optional<Message> message = connection->poll()) {
        envelopes.push_back({peer, std::make_shared<Message>(std::move(*message))});
      }
      if (connection->state() != MessageSocket::State::kOpen) {
        envelopes.push_back({peer, nullptr});
        connection.reset();
      }
    }
    return envelopes;
  }

  [[nodiscard]] bool has_messages_under_way() const override {
    return std::ranges::any_of(
        peers_, [](const PeerConnections& peer) { return peer.messages && peer.messages->has_messages_under_way(); });
  }

  // Both sides know every length, so the bytes travel bare.
  void start_swap(const Swap& swap) override {
    for (const auto& [peer, data, bytes] : swap.sends) {
      swaps_[peer].sends.emplace_back(data, bytes);
    }
    for (const auto& [peer, data, bytes] : swap.receives) {
      swaps_[peer].receives.emplace_back(data, bytes);
    }
    poll_swap();
  }

  bool poll_swap() override {
    bool is_over = true;
    for (int peer = 0; peer < size(); ++peer) {
      auto& [sends, receives] = swaps_[peer];
      const std::optional<MessageSocket>& connection = peers_[peer].swaps;
      advance(peer, sends,
              [&](auto bytes) { return connection->socket().write(bytes, swaps_[peer].sends.size() > 1); });
      advance(peer, receives, [&](auto bytes) { return connection->socket().read(bytes); });
      is_over = is_over && sends.empty() && receives.empty();
    }
    return is_over;
  }

 private:
  // What is left of a swap with one peer.
  struct Rest {
    std::deque<std::span<const std::byte>> sends;
    std::deque<std::span<std::byte>> receives;
  };

  static void advance(int peer, auto& buffers, const auto& move) {
    for (; !buffers.empty(); buffers.pop_front()) {
      const std::optional<std::size_t> moved = move(buffers.front());
      if (!moved) {
        throw Error(std::format("the connection to node {} has ended: it has probably died", peer));
      }
      buffers.front() = buffers.front().subspan(*moved);
      if (!buffers.front().empty()) {
        return;
      }
    }
  }

  int index_;
  std::vector<PeerConnections> peers_;
  std::vector<Rest> swaps_;  // [peer]
};

}  // namespace

std::unique_ptr<Wire> make_tcp_wire(int index, std::vector<PeerConnections> peers) {
  return std::make_unique<TcpWire>(index, std::move(peers));
}

}  // namespace moebius
