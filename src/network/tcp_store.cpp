#include "network/tcp_store.h"

#include <algorithm>
#include <cstring>
#include <format>
#include <span>
#include <thread>

#include "base/error.h"
#include "network/backoff.h"

namespace moebius {
namespace {

enum class StoreQuery : std::uint8_t { kValidate = 0, kGet = 3, kAdd = 4, kCheck = 5 };

constexpr std::uint32_t kStoreMagic = 0x3C85F7CE;
constexpr std::uint64_t kMostStoreValueBytes = 4096;

// Numbers travel as they lie in memory.
template <typename Number>
std::string stored(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string stored_text(std::string_view text) { return stored<std::uint64_t>(text.size()).append(text); }

Socket reach_store(const Address& address, std::chrono::milliseconds deadline, const TcpStore::Poll& poll) {
  constexpr std::chrono::milliseconds kLongestTry(3000);
  constexpr std::chrono::milliseconds kPause(50);
  for (const Backoff clock;; std::this_thread::sleep_for(kPause)) {
    poll();
    try {
      return Socket::connect(address, std::min(deadline, kLongestTry));
    } catch (const Error& error) {
      if (clock.waited() >= deadline) {
        throw Error(std::format("the trainer's store has not answered in {:g} s: {}",
                                std::chrono::duration<double>(deadline).count(), error.what()));
      }
    }
  }
}

}  // namespace

TcpStore::TcpStore(const Address& address, std::chrono::milliseconds deadline, const Poll& poll)
    : name_("the trainer's store at " + address.text()),
      deadline_(deadline),
      socket_(reach_store(address, deadline, poll)) {
  send(stored(StoreQuery::kValidate) + stored(kStoreMagic), poll);
}

void TcpStore::count_in(int members, const Poll& poll) {
  send(stored(StoreQuery::kAdd) + stored_text("init/") + stored<std::int64_t>(members), poll);
  receive(sizeof(std::int64_t), poll);
}

// Asking for a key that is not there would end the connection.
std::optional<std::string> TcpStore::find(std::string_view key, const Poll& poll) {
  const std::string whole_key = stored_text("/" + std::string(key));
  send(stored(StoreQuery::kCheck) + stored<std::uint64_t>(1) + whole_key, poll);
  const char absent = receive(1, poll).front();
  if (absent == 1) {
    return std::nullopt;
  }
  if (absent != 0) {
    throw Error(name_ + " does not answer as torch's TCPStore does");
  }
  send(stored(StoreQuery::kGet) + whole_key, poll);
  std::uint64_t bytes = 0;
  std::memcpy(&bytes, receive(sizeof(bytes), poll).data(), sizeof(bytes));
  if (bytes > kMostStoreValueBytes) {
    throw Error(std::format("{} has a value of more than {} bytes in place of NCCL's id", name_, kMostStoreValueBytes));
  }
  return receive(bytes, poll);
}

void TcpStore::send(std::string_view request, const Poll& poll) {
  const auto bytes = std::as_bytes(std::span(request));
  move_all(bytes.size(), [&](std::size_t done) { return socket_.write(bytes.subspan(done)); }, poll);
}

std::string TcpStore::receive(std::size_t bytes, const Poll& poll) {
  std::string reply(bytes, '\0');
  const auto target = std::as_writable_bytes(std::span(reply));
  move_all(bytes, [&](std::size_t done) { return socket_.read(target.subspan(done)); }, poll);
  return reply;
}

void TcpStore::move_all(std::size_t bytes, const std::function<std::optional<std::size_t>(std::size_t)>& move,
                        const Poll& poll) {
  const Backoff backoff;
  for (std::size_t done = 0; done < bytes;) {
    const std::optional<std::size_t> moved = move(done);
    if (!moved) {
      throw Error(name_ + " has hung up");
    }
    done += *moved;
    if (done < bytes) {
      if (backoff.waited() >= deadline_) {
        throw Error(
            std::format("{} has not answered in {:g} s", name_, std::chrono::duration<double>(deadline_).count()));
      }
      poll();
      std::this_thread::sleep_for(backoff.nap());
    }
  }
}

}  // namespace moebius
