#include "hub/cache.h"

#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <format>
#include <fstream>
#include <random>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"
#include "bridge/bridge.h"

namespace moebius {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kSha1Digits = 40;
constexpr std::size_t kSha256Digits = 64;

// More than any error page that was stored in a shard's place.
constexpr std::uint64_t kAlwaysHashedBytes = 1 << 20;

bool is_file_hash(std::string_view text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool has_hash(const fs::path& file, const std::string& hash) {
  bool matches = false;
  bridge::call("cannot read " + file.string(), bridge::moebius_hub_has_hash, bridge::bytes(file.native()),
               bridge::bytes(hash), &matches);
  return matches;
}

bool is_bulky(const std::string& name, std::uint64_t size) {
  return name.ends_with(".safetensors") && size > kAlwaysHashedBytes;
}

// Every client links a blob only once it is whole.
bool written_since_linked(const fs::path& path) {
  struct stat link{};
  struct stat blob{};
  return lstat(path.c_str(), &link) != 0 || stat(path.c_str(), &blob) != 0 ||
         std::tie(blob.st_mtim.tv_sec, blob.st_mtim.tv_nsec) > std::tie(link.st_mtim.tv_sec, link.st_mtim.tv_nsec);
}

std::string without_slashes(std::string name) {
  for (std::size_t slash = 0; (slash = name.find('/')) != std::string::npos;) {
    name.replace(slash, 1, "--");
  }
  return name;
}

fs::path repository_of(const HubSettings& settings, const std::string& model) {
  return expand_path(settings.cache) / ("models--" + without_slashes(model));
}

// For what only saves work later: a cache that cannot be written is still good to read.
void if_writable(const auto& write) {
  try {
    write();
  } catch (const fs::filesystem_error& error) {
    spdlog::debug("{}", error.what());
  }
}

}  // namespace

bool is_commit_hash(std::string_view text) { return text.size() == kSha1Digits && is_file_hash(text); }

HubSnapshot::HubSnapshot(const HubSettings& settings, const std::string& model, std::string commit)
    : repository_(repository_of(settings, model)),
      commit_(std::move(commit)),
      folder_(repository_ / "snapshots" / commit_),
      symlinks_(settings.symlinks) {
  try {
    read_listing(read_text_file(listing_path()), listing_path().native());
  } catch (const Error& error) {
    spdlog::debug("{}", error.what());  // not every client stores one, and the hub can give it again
  }
}

std::optional<HubSnapshot> HubSnapshot::find(const HubSettings& settings, const std::string& model) {
  std::string commit = settings.revision;
  if (!is_commit_hash(commit)) {
    std::ifstream(repository_of(settings, model) / "refs" / settings.revision) >> commit;
  }
  return is_commit_hash(commit) ? std::optional(HubSnapshot(settings, model, commit)) : std::nullopt;
}

void HubSnapshot::take_listing(const std::string& text) {
  read_listing(text, "the hub's list of files");
  const auto hashed = [](const auto& entry) { return !entry.second.hash.empty(); };
  if (listing_.contains("config.json") && std::ranges::all_of(listing_, hashed)) {
    if_writable([&] {
      fs::create_directories(folder_);
      write_whole(listing_path(), text);
    });
  }
}

HubSnapshot::State HubSnapshot::inspect(const std::string& name) const {
  const fs::path path = folder_ / name;
  std::error_code error;
  const fs::path target = fs::read_symlink(path, error);
  const std::uint64_t size = fs::file_size(path, error);
  const auto listed = listing_.find(name);
  if (is_listed() && listed == listing_.end()) {
    return error ? State::kAbsent : State::kStray;
  }
  if (error) {
    return is_listed() || !target.empty() ? State::kMissing : State::kAbsent;
  }

  // A blob is named by its hash, so even a cache without listings can be checked.
  const std::string blob = is_file_hash(target.filename().native()) ? target.filename().string() : "";
  const std::string hash = is_listed() && !listed->second.hash.empty() ? listed->second.hash : blob;
  if (is_listed() && size != listed->second.size) {
    return State::kSpoiled;
  }
  if (hash.empty()) {
    return State::kTrue;
  }
  if (!is_bulky(name, size)) {
    return has_hash(path, hash) ? State::kTrue : State::kSpoiled;
  }
  if (blob.size() == hash.size() && blob != hash) {
    return State::kSpoiled;
  }
  // Copying a cache can also make a blob newer than its link. A new link records the verdict, and without one every
  // start would hash the weights again.
  if (written_since_linked(path) && access(folder_.c_str(), W_OK) == 0) {
    spdlog::info("checking {}, which was written to after its download", name);
    if (!has_hash(path, hash)) {
      return State::kSpoiled;
    }
    if_writable([&] { link_whole(name, target); });
  }
  return State::kTrue;
}

std::optional<HubFile> HubSnapshot::prepare(const std::string& name) const {
  const auto& [size, hash] = listing_.at(name);
  const std::string blob_name = hash.empty() ? commit_ + "--" + without_slashes(name) : hash;
  const fs::path blob = repository_ / "blobs" / blob_name;
  HubFile file{.name = name,
               .size = size,
               .hash = hash,
               .lock = repository_.parent_path() / ".locks" / repository_.filename() / (blob_name + ".lock"),
               .partial = blob.string() + ".incomplete",
               .destination = blob};
  for (const fs::path& path : {folder_ / name, blob, file.lock}) {
    fs::create_directories(path.parent_path());
  }
  if (!can_link()) {
    file.destination = folder_ / name;
    return file;
  }
  // A commit that changes only the model card should not cost a reading of all the weights.
  for (const fs::path& snapshot : fs::directory_iterator(folder_.parent_path())) {
    std::error_code absent;
    if (is_bulky(name, size) && fs::equivalent(snapshot / name, blob, absent) && fs::is_symlink(snapshot / name) &&
        fs::file_size(blob) == size && !written_since_linked(snapshot / name)) {
      link(file);
      return std::nullopt;
    }
  }
  return file;
}

void HubSnapshot::link(const HubFile& file) const {
  const fs::path path = folder_ / file.name;
  if (file.destination != path) {
    link_whole(file.name, file.destination.lexically_relative(path.parent_path()));
  }
}

void HubSnapshot::mark_absent(const std::string& name) const {
  if_writable([&] {
    if (const fs::path mark = repository_ / ".no_exist" / commit_ / name; fs::exists(folder_) && !fs::exists(mark)) {
      write_whole(mark, "");
    }
  });
}

void HubSnapshot::point_ref_here(const std::string& revision) const {
  try {
    write_whole(repository_ / "refs" / revision, commit_);
  } catch (const fs::filesystem_error& error) {
    spdlog::warn("offline, only --revision {} will find this copy: {}", commit_, error.what());
  }
}

void HubSnapshot::read_listing(std::string_view text, std::string_view source) {
  nlohmann::json tree = parse_json_object(text, source);
  if (tree["format_version"] != 1 || !tree["files"].is_object()) {
    throw Error(std::format("{} is in an unknown format", source));
  }
  std::map<std::string, Listed> listing;
  for (const auto& [name, file] : tree["files"].items()) {
    if (!file.is_object() || !file["size"].is_number_unsigned()) {
      throw Error(std::format("{} gives no size for {}", source, nlohmann::json(name).dump()));
    }
    const nlohmann::json& given = file[file.contains("lfs_sha256") ? "lfs_sha256" : "blob_id"];
    const std::string hash = given.is_string() ? given.get<std::string>() : "";
    listing[name] = {file["size"].get<std::uint64_t>(), is_file_hash(hash) ? hash : ""};
  }
  listing_ = std::move(listing);
}

fs::path HubSnapshot::listing_path() const { return repository_ / "trees" / (commit_ + ".json"); }

// If the process is killed, huggingface_hub takes what is left here for a broken download, and not for a ref or a file.
fs::path HubSnapshot::scratch_path() const {
  fs::create_directories(repository_ / "blobs");
  std::random_device random;
  return repository_ / "blobs" / std::format("{:08x}{:08x}.incomplete", random(), random());
}

// Mounts of Windows shares and of object stores have no links.
bool HubSnapshot::can_link() const {
  const fs::path probe = scratch_path();
  return symlinks_ && symlink(".", probe.c_str()) == 0 && fs::remove(probe);
}

void HubSnapshot::write_whole(const fs::path& path, const std::string& text) const {
  fs::create_directories(path.parent_path());
  const fs::path scratch = scratch_path();
  std::error_code error;
  if (std::ofstream(scratch) << text << std::flush) {
    fs::rename(scratch, path, error);
  } else {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    unlink(scratch.c_str());
    throw fs::filesystem_error("cannot write", path, error);
  }
}

void HubSnapshot::link_whole(const std::string& name, const fs::path& target) const {
  const fs::path scratch = scratch_path();
  fs::create_symlink(target, scratch);
  fs::rename(scratch, folder_ / name);
}

// What looks spoiled may be a user's own edit. A download never writes into the old file, so a link keeps it.
void HubSnapshot::keep_aside(const std::string& name) const {
  const fs::path path = folder_ / name;
  spdlog::warn("{} is not the file that the hub lists; {}", path.string(),
               lists(name) ? "downloading it again" : "it lists none of that name");
  fs::path copy = repository_ / "replaced" / commit_ / name;
  for (int number = 2; fs::exists(copy); ++number) {
    copy = repository_ / "replaced" / commit_ / std::format("{}.{}", name, number);
  }
  fs::create_directories(copy.parent_path());
  std::error_code error;  // another process may be mending it too
  fs::create_hard_link(fs::canonical(path, error), copy, error);
  if (!error || fs::copy_file(path, copy, error)) {
    spdlog::warn("what it held is now in {}; delete that unless it is your own work", copy.string());
  }
  if (!lists(name)) {
    fs::remove(path);
  }
}

}  // namespace moebius
