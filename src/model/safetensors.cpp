#include "model/safetensors.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <format>
#include <optional>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"

namespace moebius {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::optional<std::vector<std::uint64_t>> whole_numbers(const json& entry, std::string_view key) {
  if (!entry.contains(key) || !entry[key].is_array() ||
      !std::ranges::all_of(entry[key], [](const json& value) { return value.is_number_unsigned(); })) {
    return std::nullopt;
  }
  return entry[key].get<std::vector<std::uint64_t>>();
}

// Unlike the time of modification, the time of change cannot be set back.
auto version_of(const struct stat& file) {
  return std::tuple(file.st_dev, file.st_ino, file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec,
                    file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
}

// A file system's clock moves in ticks, on some of a whole second. A write in the tick of the last would not show.
void wait_for_next_tick(const struct stat& file) {
  using std::chrono::nanoseconds;
  const nanoseconds tick = std::chrono::milliseconds(file.st_ctim.tv_nsec == 0 ? 1010 : 10);
  const nanoseconds changed = std::chrono::seconds(file.st_ctim.tv_sec) + nanoseconds(file.st_ctim.tv_nsec);
  const nanoseconds age = std::chrono::system_clock::now().time_since_epoch() - changed;
  std::this_thread::sleep_for(std::min(tick, tick - age));
}

}  // namespace

SafetensorsFile::SafetensorsFile(std::filesystem::path path) : path_(std::move(path)), file_(nullptr, &std::fclose) {
  std::error_code error;
  std::ignore = std::filesystem::file_size(path_, error);  // fails for all but regular files
  if (!error) {
    file_.reset(std::fopen(path_.c_str(), "rbe"));  // NOLINT(cppcoreguidelines-owning-memory)
    error.assign(file_ && ::fstat(::fileno(file_.get()), &opened_) == 0 ? 0 : errno, std::generic_category());
  }
  if (error) {
    throw Error(std::format("cannot open {}: {}; check that the whole checkpoint is there and readable", path_.string(),
                            error.message()));
  }
  wait_for_next_tick(opened_);
  read_header(opened_.st_size);
}

void SafetensorsFile::read_header(std::uint64_t file_bytes) {
  std::uint64_t header_bytes = 0;
  read(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes > std::min(kMaxHeaderBytes, file_bytes - sizeof(header_bytes))) {
    throw_damaged("it does not start with a whole safetensors header");
  }
  std::string text(header_bytes, '\0');
  read(sizeof(header_bytes), std::as_writable_bytes(std::span(text)));
  json header;
  try {
    header = parse_json_object(text, "its header");
  } catch (const Error& error) {
    throw_damaged(error.what());
  }
  header.erase("__metadata__");

  const std::uint64_t data_offset = sizeof(header_bytes) + header_bytes;
  for (const auto& [name, entry] : header.items()) {
    auto shape = whole_numbers(entry, "shape");
    const auto bounds = whole_numbers(entry, "data_offsets");
    if (!shape || !bounds || bounds->size() != 2 || bounds->front() > bounds->back() || !entry["dtype"].is_string()) {
      throw_damaged(std::format("the header's entry for {} is malformed", name));
    }
    if (bounds->back() > file_bytes - data_offset) {
      throw_damaged(std::format("it is cut short: {} ends past its {} bytes", name, file_bytes));
    }
    entries_.push_back({.name = name,
                        .dtype = entry["dtype"].get<std::string>(),
                        .shape = std::move(*shape),
                        .offset = data_offset + bounds->front(),
                        .bytes = bounds->back() - bounds->front()});
  }

  std::ranges::sort(entries_, {}, [](const Entry& entry) { return std::tuple(entry.offset, entry.bytes); });
  const auto overlap = std::ranges::adjacent_find(
      entries_, [](const Entry& first, const Entry& second) { return first.offset + first.bytes > second.offset; });
  if (overlap != entries_.end()) {
    throw_damaged(std::format("{} and {} overlap", overlap->name, std::next(overlap)->name));
  }
}

void SafetensorsFile::read(std::uint64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t got = ::pread(::fileno(file_.get()), target.data(), target.size(), static_cast<off_t>(offset));
    if (got > 0) {
      offset += got;
      target = target.subspan(got);
    } else if (got == 0) {
      throw_damaged(std::format("it is cut short at byte {}", offset));
    } else if (errno != EINTR) {
      throw Error(std::format("cannot read {}: {}", path_.string(), std::generic_category().message(errno)));
    }
  }
}

void SafetensorsFile::verify_unchanged() const {
  // Opened again, because only that makes NFS ask its server.
  const int again = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // NOLINT(*-vararg)
  if (again < 0) {
    throw Error(std::format("{} can no longer be opened: {}", path_.string(), std::generic_category().message(errno)));
  }
  struct stat now{};
  const bool same = ::fstat(again, &now) == 0 && version_of(now) == version_of(opened_);
  ::close(again);
  if (!same) {
    throw Error(std::format("{} has changed since it was opened; try again once it is saved whole", path_.string()));
  }
}

void SafetensorsFile::throw_damaged(std::string_view how) const {
  verify_unchanged();
  throw Error(std::format("{} is damaged: {}; delete it and download it again", path_.string(), how));
}

}  // namespace moebius
