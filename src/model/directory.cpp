#include "model/directory.h"

#include <algorithm>
#include <format>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"

namespace moebius {

bool FoundEntry::has_dtype(std::span<const Dtype> dtypes) const {
  return std::ranges::any_of(dtypes, [this](Dtype dtype) { return name_of(dtype) == entry->dtype; });
}

StoredArray FoundEntry::checked(std::span<const Dtype> dtypes, std::span<const Shape> shapes,
                                std::string_view purpose) const {
  const auto dtype = std::ranges::find_if(dtypes, [this](Dtype each) { return name_of(each) == entry->dtype; });
  if (dtype == dtypes.end()) {
    std::string wanted;
    for (const Dtype each : dtypes) {
      wanted += std::format("{}{}", wanted.empty() ? "" : " or ", name_of(each));
    }
    throw Error(std::format("tensor {} has dtype {}, but {} implies {}; check config.json's quantization_config",
                            entry->name, entry->dtype, purpose, wanted));
  }
  if (std::ranges::count(shapes, entry->shape) == 0) {
    throw Error(std::format("tensor {} has shape {}, but {} implies {}; check config.json and --hf-overrides",
                            entry->name, nlohmann::json(entry->shape).dump(), purpose,
                            nlohmann::json(shapes.front()).dump()));
  }
  const std::uint64_t bytes =
      std::accumulate(entry->shape.begin(), entry->shape.end(), element_bytes(*dtype), std::multiplies());
  if (entry->bytes != bytes) {
    file->throw_damaged(std::format("{} has {} bytes where its shape needs {}", entry->name, entry->bytes, bytes));
  }
  return {entry->name, file, entry->offset, *dtype, bytes};
}

void Directory::add(const TensorSource& file, std::string_view prefix) {
  for (const TensorSource::Entry& entry : file.entries()) {
    if (const auto [earlier, fresh] = entries_.try_emplace(plain_name(entry.name).insert(0, prefix), &file, &entry);
        !fresh) {
      file.throw_damaged(std::format("{} is also in {}", entry.name, earlier->second.file->name()));
    }
  }
}

const FoundEntry* Directory::find(std::string_view name) const {
  const auto found = entries_.find(plain_name(name));
  return found == entries_.end() ? nullptr : &found->second;
}

const FoundEntry* Directory::take(std::string_view name) {
  const auto found = entries_.find(plain_name(name));
  if (found == entries_.end()) {
    return nullptr;
  }
  found->second.used = true;
  return &found->second;
}

std::vector<std::string_view> Directory::unused() const {
  std::vector<std::string_view> names;
  for (const auto& [name, found] : entries_) {
    if (!found.used) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace moebius
