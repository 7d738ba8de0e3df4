// Stands in for NCCL between the processes of one machine, with buffers in the host's memory. A call returns when its
// work is done, and all bytes go through member 0. It checks what NCCL takes on trust: that all make the same call.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <format>
#include <mutex>
#include <span>
#include <vector>

namespace {

using Id = std::array<char, 128>;  // the name of member 0's socket

enum Status : std::uint8_t { kSuccess = 0, kInvalidUsage = 5, kRemoteError = 6 };

struct Call {
  std::int64_t root = 0;  // -1 for a sum
  std::uint64_t bytes = 0;
  bool operator==(const Call&) const = default;
};

struct Group {
  int member = 0;
  std::vector<int> sockets;  // [member] on member 0, and on the others only that to it
};

template <typename Value>
std::span<std::byte> bytes_of(Value& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

bool put(int socket, std::span<const std::byte> bytes) {
  return bytes.empty() || send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

bool take(int socket, std::span<std::byte> bytes) {
  return bytes.empty() || recv(socket, bytes.data(), bytes.size(), MSG_WAITALL) == std::ssize(bytes);
}

int open_socket(const Id& id, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::copy_n(id.begin(), 64, &address.sun_path[1]);
  const int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return attach(opened, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 ? opened : -1;
}

std::atomic<int>& listener() {
  static std::atomic<int> latest = -1;
  return latest;
}

// Never freed, so that an abort cannot pull one from under a call.
Group& new_group() {
  static std::mutex mutex;
  static auto* groups = new std::deque<Group>;
  const std::scoped_lock lock(mutex);
  return groups->emplace_back();
}

// Each of the others tells member 0 its call, and hears whether that is the same.
Status agree(const Group& group, Call own) {
  bool same = true;
  if (group.member != 0) {
    const bool heard = put(group.sockets[0], bytes_of(own)) && take(group.sockets[0], bytes_of(same));
    return !heard ? kRemoteError : (same ? kSuccess : kInvalidUsage);
  }
  for (const int socket : std::span(group.sockets).subspan(1)) {
    Call theirs;
    if (!take(socket, bytes_of(theirs))) {
      return kRemoteError;
    }
    same = same && theirs == own;
  }
  for (const int socket : std::span(group.sockets).subspan(1)) {
    put(socket, bytes_of(same));
  }
  return same ? kSuccess : kInvalidUsage;
}

bool spread(const Group& group, std::span<std::byte> bytes, int root) {
  if (group.member != 0) {
    return group.member == root ? put(group.sockets[0], bytes) : take(group.sockets[0], bytes);
  }
  bool done = root == 0 || take(group.sockets[root], bytes);
  for (int member = 1; member < std::ssize(group.sockets); ++member) {
    done = done && (member == root || put(group.sockets[member], bytes));
  }
  return done;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

void ncclCarriesHostMemory() {}

int ncclGetVersion(int* version) {
  *version = 2'30'07;
  return kSuccess;
}

int ncclGetUniqueId(Id* id) {
  static std::atomic<int> made = 0;
  *id = {};
  std::format_to(id->begin(), "host-nccl-{}-{}", getpid(), made++);
  listener() = open_socket(*id, bind);
  return listen(listener(), SOMAXCONN) == 0 ? kSuccess : kRemoteError;
}

int ncclCommInitRank(Group** handle, int members, Id id, int member) {
  Group& group = new_group();
  *handle = &group;
  group.member = member;
  if (member != 0) {
    group.sockets = {open_socket(id, connect)};
    put(group.sockets[0], bytes_of(member));
    return agree(group, {members});
  }
  group.sockets.assign(members, -1);
  for (int joined = 1; joined < members; ++joined) {
    const int socket = accept4(listener(), nullptr, nullptr, SOCK_CLOEXEC);
    int other = 0;
    if (!take(socket, bytes_of(other)) || other >= members || group.sockets[other] >= 0) {
      return kInvalidUsage;
    }
    group.sockets[other] = socket;
  }
  close(listener());
  return agree(group, {members});
}

int ncclCommAbort(Group* group) {
  for (const int socket : group->sockets) {
    shutdown(socket, SHUT_RDWR);
  }
  return kSuccess;
}

// In place, and of bytes.
int ncclBroadcast(const void* /*source*/, void* target, std::size_t count, int type, int root, Group* group,
                  void* /*stream*/) {
  const Status status = type > 1 ? kInvalidUsage : agree(*group, {root, count});
  return status != kSuccess || spread(*group, {static_cast<std::byte*>(target), count}, root) ? status : kRemoteError;
}

// Of zeros, in place.
int ncclAllReduce(const void* /*source*/, void* /*target*/, std::size_t count, int type, int how, Group* group,
                  void* /*stream*/) {
  constexpr int kFloat32 = 7;
  return type == kFloat32 && how == 0 ? agree(*group, {-1, count}) : kInvalidUsage;
}

int ncclCommGetAsyncError(Group* /*group*/, int* /*status*/) { return kSuccess; }
const char* ncclGetErrorString(int status) { return status == kRemoteError ? "a member has gone" : "the calls differ"; }
const char* ncclGetLastError(Group* /*group*/) { return ""; }
int ncclGroupStart() { return kInvalidUsage; }
int ncclGroupEnd() { return kInvalidUsage; }
int ncclSend() { return kInvalidUsage; }
int ncclRecv() { return kInvalidUsage; }
}
// NOLINTEND(readability-identifier-naming)
