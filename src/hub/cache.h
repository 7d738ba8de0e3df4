// One model's part of the cache, laid out as huggingface_hub does it, so that both can use it at once:
//   refs/REVISION            the commit
//   trees/COMMIT.json        the name, size and hash of each of the commit's files
//   blobs/HASH               a file's bytes
//   snapshots/COMMIT/NAME    a link to them
//   .no_exist/COMMIT/NAME    says that the commit has no such file
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "hub/settings.h"

namespace moebius {

bool is_commit_hash(std::string_view text);

// All that a download needs to know of a file.
struct HubFile {
  std::string name;
  std::uint64_t size = 0;
  std::string hash;  // empty if the hub gave none, as to those who may not read a gated model
  std::filesystem::path lock;
  std::filesystem::path partial;
  std::filesystem::path destination;
};

// The files of one commit.
class HubSnapshot {
 public:
  enum class State : std::uint8_t {
    kTrue,
    kAbsent,   // and nothing shows that the commit has it
    kMissing,  // though the commit has it
    kSpoiled,
    kStray,  // the commit has no such file
  };

  HubSnapshot(const HubSettings& settings, const std::string& model, std::string commit);

  // Of the commit that the settings' revision named when it was last downloaded.
  static std::optional<HubSnapshot> find(const HubSettings& settings, const std::string& model);

  [[nodiscard]] const std::string& commit() const { return commit_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  [[nodiscard]] bool is_listed() const { return !listing_.empty(); }
  [[nodiscard]] bool lists(const std::string& name) const { return listing_.contains(name); }

  // Takes the hub's list of files, and stores it if the cache can be written.
  void take_listing(const std::string& text);

  // Small files are hashed every time. Weights are only measured, unless they were written to since they were linked.
  [[nodiscard]] State inspect(const std::string& name) const;

  // Tells the user of a spoiled or stray file, and saves what it holds. A stray one is then removed.
  void keep_aside(const std::string& name) const;

  // Makes room for a listed file that is missing or spoiled. Returns nothing if another commit had it already.
  [[nodiscard]] std::optional<HubFile> prepare(const std::string& name) const;

  // Once `file` is at its destination. Threads may call it together.
  void link(const HubFile& file) const;

  void mark_absent(const std::string& name) const;
  void point_ref_here(const std::string& revision) const;

 private:
  struct Listed {
    std::uint64_t size;
    std::string hash;
  };

  void read_listing(std::string_view text, std::string_view source);
  [[nodiscard]] std::filesystem::path listing_path() const;
  [[nodiscard]] std::filesystem::path scratch_path() const;
  [[nodiscard]] bool can_link() const;
  void write_whole(const std::filesystem::path& path, const std::string& text) const;
  void link_whole(const std::string& name, const std::filesystem::path& target) const;

  std::filesystem::path repository_;
  std::string commit_;
  std::filesystem::path folder_;
  bool symlinks_;
  std::map<std::string, Listed> listing_;
};

}  // namespace moebius
