#include "network/nccl_library.h"

#include <cstdlib>
#include <format>

#include "base/error.h"

namespace moebius {
namespace {

int version_code() {
  int code = 0;
  nccl_must(nccl().get_version(&code));
  return code;
}

std::string name_version(int code) { return std::format("NCCL {}.{}.{}", code / 10000, code / 100 % 100, code % 100); }

}  // namespace

const NcclLibrary& nccl() {
  static const NcclLibrary library = [] {
    // Or a capture would register the arena's memory with peers and network cards, and the graph would go on using
    // that memory after it has been given back and mapped anew.
    setenv("NCCL_GRAPH_REGISTER", "0", 1);  // NOLINT(concurrency-mt-unsafe)
    return NcclLibrary();
  }();
  return library;
}

void nccl_must(NcclStatus status) {
  if (status != 0) {
    throw Error(std::format("NCCL failed: {}. {}", nccl().get_error_string(status), nccl().get_last_error(nullptr)));
  }
}

void in_nccl_group(const std::function<void()>& calls) {
  nccl_must(nccl().group_start());
  try {
    calls();
  } catch (...) {
    nccl().group_end();
    throw;
  }
  nccl_must(nccl().group_end());
}

std::string nccl_version() { return name_version(version_code()); }

std::optional<std::string> nccl_warning() {
  constexpr int kFirstSoundVersion = 2'29'02;
  if (version_code() >= kFirstSoundVersion) {
    return std::nullopt;
  }
  return std::format("{} can hang in grouped sends, which are how the ranks exchange; install {} or later",
                     nccl_version(), name_version(kFirstSoundVersion));
}

}  // namespace moebius
