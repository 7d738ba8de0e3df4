// Which files of a model's folder hold its weights.
#pragma once

#include <filesystem>
#include <set>

namespace moebius {

// Whether it has the single file, or an index of shards.
bool has_weight_files(const std::filesystem::path& folder);

// Throws an Error if it holds an adapter, which transformers would apply over the weights.
void refuse_adapter(const std::filesystem::path& folder);

// Those that transformers would read. Throws an Error if there are none, or the folder holds other weights too.
std::set<std::filesystem::path> list_weight_files(const std::filesystem::path& folder);

}  // namespace moebius
