// Which files of a model's folder hold its weights.
#pragma once

#include <filesystem>
#include <set>
#include <string>

namespace moebius {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndex = "model.safetensors.index.json";

// Whether it has the single file, or an index of shards.
bool has_weight_files(const std::filesystem::path& folder);

// Throws an Error if it holds an adapter, which transformers would apply over the weights.
void refuse_adapter(const std::filesystem::path& folder);

// From the folder's index. Throws an Error if one of them is not inside the folder.
std::set<std::string> read_shard_names(const std::filesystem::path& folder);

// Those that transformers would read. Throws an Error if there are none, or the folder holds other weights too.
std::set<std::filesystem::path> list_weight_files(const std::filesystem::path& folder);

}  // namespace moebius
