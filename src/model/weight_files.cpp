#include "model/weight_files.h"

#include <format>
#include <string>
#include <string_view>
#include <system_error>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"

namespace moebius {
namespace {

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";

std::set<std::filesystem::path> read_index(const std::filesystem::path& folder) {
  nlohmann::json index = parse_json_object(read_text_file(folder / kIndexFile), kIndexFile);
  if (!index["weight_map"].is_object()) {
    throw Error(std::format("{} has no weight_map; download it again", kIndexFile));
  }
  std::set<std::filesystem::path> files;
  for (const nlohmann::json& name : index["weight_map"]) {
    const auto file = std::filesystem::path(name.is_string() ? name.get<std::string>() : "").lexically_normal();
    if (file.empty() || file.is_absolute() || *file.begin() == "..") {
      throw Error(
          std::format("{} names the shard {}, which is not a file in the model's folder", kIndexFile, name.dump()));
    }
    files.insert(folder / file);
  }
  return files;
}

// Two saves have then met in one folder, and the files that would be read may well be the older one's.
void refuse_other_shards(const std::filesystem::path& folder, const std::set<std::filesystem::path>& files) {
  std::error_code unlisted;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder, unlisted)) {
    const std::string name = path.filename();
    const bool is_shard = name.starts_with("model") && name.find("-of-") != std::string::npos;
    if (is_shard && name.ends_with(".safetensors") && !files.contains(folder / name)) {
      const std::string why = files.contains(folder / kSingleFile) ? std::format("lies beside {}", kSingleFile)
                                                                   : std::format("{} does not name", kIndexFile);
      throw Error(
          std::format("{} is a shard that {}; remove the files of whichever save is older", path.string(), why));
    }
  }
}

}  // namespace

bool has_weight_files(const std::filesystem::path& folder) {
  return is_present(folder / kSingleFile) || is_present(folder / kIndexFile);
}

void refuse_adapter(const std::filesystem::path& folder) {
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"}) {
    if (is_present(folder / name)) {
      throw Error(
          std::format("{} belongs to an adapter, and adapters are not supported; merge it into the weights, as PEFT's "
                      "merge_and_unload does, and save those in a folder of their own",
                      (folder / name).string()));
    }
  }
}

std::set<std::filesystem::path> list_weight_files(const std::filesystem::path& folder) {
  refuse_adapter(folder);
  if (!has_weight_files(folder)) {
    throw Error(std::format("{} has neither {} nor {}; save the weights there as safetensors", folder.string(),
                            kSingleFile, kIndexFile));
  }
  auto files = is_present(folder / kSingleFile) ? std::set{folder / kSingleFile} : read_index(folder);
  refuse_other_shards(folder, files);
  return files;
}

}  // namespace moebius
