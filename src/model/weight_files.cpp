#include "model/weight_files.h"

#include <format>
#include <system_error>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"

namespace moebius {
namespace {

// Two saves have then met in one folder, and the files that would be read may well be the older one's.
void refuse_other_shards(const std::filesystem::path& folder, const std::set<std::filesystem::path>& files) {
  std::error_code unlisted;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder, unlisted)) {
    const std::string name = path.filename();
    const bool is_shard = name.starts_with("model") && name.find("-of-") != std::string::npos;
    if (is_shard && name.ends_with(".safetensors") && !files.contains(folder / name)) {
      const std::string why = files.contains(folder / kWeightsFile) ? std::format("lies beside {}", kWeightsFile)
                                                                    : std::format("{} does not name", kWeightsIndex);
      throw Error(
          std::format("{} is a shard that {}; remove the files of whichever save is older", path.string(), why));
    }
  }
}

}  // namespace

bool has_weight_files(const std::filesystem::path& folder) {
  return is_present(folder / kWeightsFile) || is_present(folder / kWeightsIndex);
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

std::set<std::string> read_shard_names(const std::filesystem::path& folder) {
  nlohmann::json index = parse_json_object(read_text_file(folder / kWeightsIndex), kWeightsIndex);
  if (!index["weight_map"].is_object()) {
    throw Error(std::format("{} has no weight_map; download it again", kWeightsIndex));
  }
  std::set<std::string> names;
  for (const nlohmann::json& shard : index["weight_map"]) {
    const std::string name =
        std::filesystem::path(shard.is_string() ? shard.get<std::string>() : "").lexically_normal();
    if (!leads_down(name)) {
      throw Error(
          std::format("{} names the shard {}, which is not a file in the model's folder", kWeightsIndex, shard.dump()));
    }
    names.insert(name);
  }
  return names;
}

std::set<std::filesystem::path> list_weight_files(const std::filesystem::path& folder) {
  refuse_adapter(folder);
  if (!has_weight_files(folder)) {
    throw Error(std::format("{} has neither {} nor {}; save the weights there as safetensors", folder.string(),
                            kWeightsFile, kWeightsIndex));
  }
  const auto names = is_present(folder / kWeightsFile) ? std::set<std::string>{kWeightsFile} : read_shard_names(folder);
  std::set<std::filesystem::path> files;
  for (const std::string& name : names) {
    files.insert(folder / name);
  }
  refuse_other_shards(folder, files);
  return files;
}

}  // namespace moebius
