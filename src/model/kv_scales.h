// The scales that a checkpoint may give for an FP8 KV cache. Only such a cache reads them, or minds what they hold.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "model/directory.h"
#include "model/spec.h"

namespace moebius {

// Of one layer's keys (side 0) or values (side 1).
struct StoredKvScale {
  int layer = 0;
  int side = 0;
  FoundEntry found;
};

// Under any of their names. It also takes zero points and the scales of queries and probabilities, which nothing reads.
std::vector<StoredKvScale> take_kv_scales(Directory& directory, const ModelSpec& model);

// Whether the folder's settings say that its scales were found for a cache of another kind, such as INT8 or FP4.
bool has_foreign_kv_scales(const std::filesystem::path& folder);

// [layer][KV head][K, V], with zeros where none is given. Throws an Error that names a tensor which is misshapen, is
// not positive and finite, or repeats another.
std::vector<Bf16> read_kv_scales(std::span<const StoredKvScale> stored, const ModelSpec& model);

}  // namespace moebius
