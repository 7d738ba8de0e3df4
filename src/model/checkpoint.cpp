#include "model/checkpoint.h"

#include <algorithm>
#include <format>
#include <functional>
#include <future>
#include <nlohmann/json.hpp>
#include <numeric>
#include <string>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "model/extras.h"
#include "model/safetensors.h"
#include "model/weight_files.h"
#include "model/weight_names.h"

namespace moebius {
namespace {

struct Found {
  const TensorSource* file = nullptr;
  const TensorSource::Entry* entry = nullptr;
  bool used = false;
};

using Directory = std::unordered_map<std::string_view, Found>;

std::string to_string(const Shape& shape) { return nlohmann::json(shape).dump(); }

Dtype parse_dtype(const TensorSource::Entry& entry) {
  if (entry.dtype == "BF16") {
    return Dtype::kBf16;
  }
  if (entry.dtype == "F16") {
    return Dtype::kFp16;
  }
  if (entry.dtype == "F32") {
    return Dtype::kFp32;
  }
  throw Error(std::format("tensor {} has dtype {}, which is not supported; use a BF16, FP16 or FP32 checkpoint",
                          entry.name, entry.dtype));
}

StoredTensor checked(const Tensor& tensor, const WeightName& weight_name, const Found& found) {
  const TensorSource::Entry& entry = *found.entry;
  const Dtype dtype = parse_dtype(entry);
  if (entry.shape != weight_name.shape) {
    throw Error(std::format("tensor {} has shape {}, but the config implies {}; check config.json and --hf-overrides",
                            entry.name, to_string(entry.shape), to_string(weight_name.shape)));
  }
  const std::uint64_t bytes =
      std::accumulate(entry.shape.begin(), entry.shape.end(), element_bytes(dtype), std::multiplies());
  if (entry.bytes != bytes) {
    found.file->throw_damaged(std::format("{} has {} bytes where its shape needs {}", entry.name, entry.bytes, bytes));
  }
  return {.tensor = tensor,
          .name = entry.name,
          .file = found.file,
          .offset = entry.offset + (element_bytes(dtype) * weight_name.index * tensor.rows * tensor.columns),
          .dtype = dtype,
          .transposed = tensor.transposed};
}

// Once for each of its names that the checkpoint has. Only a tied embedding may have two.
std::vector<StoredTensor> locate(Directory& directory, const ModelSpec& model, const Tensor& tensor) {
  std::vector<StoredTensor> copies;
  for (const WeightName& weight_name : weight_names(model, tensor)) {
    if (const auto found = directory.find(weight_name.name); found != directory.end()) {
      found->second.used = true;
      copies.push_back(checked(tensor, weight_name, found->second));
    }
  }
  if (copies.size() > 1 && tensor.role != Role::kEmbedding) {
    throw Error(std::format("tensors {} and {} are two forms of the same weights; keep only one", copies[0].name,
                            copies[1].name));
  }
  return copies;
}

[[noreturn]] void throw_missing(const ModelSpec& model, const Tensor& tensor) {
  std::string names;
  for (const WeightName& weight_name : weight_names(model, tensor)) {
    names += (names.empty() ? "" : " or ") + weight_name.name;
  }
  throw Error(std::format("the checkpoint has no tensor {}; check that it is whole and matches config.json", names));
}

void refuse_unused(const Directory& directory, const ModelSpec& model) {
  std::vector<std::string_view> names;
  for (const auto& [name, found] : directory) {
    if (!found.used) {
      names.push_back(name);
    }
  }
  require_only_extras(std::move(names), model);
}

void add_entries(const TensorSource& file, Directory& directory) {
  for (const TensorSource::Entry& entry : file.entries()) {
    if (const auto [earlier, fresh] = directory.try_emplace(entry.name, &file, &entry); !fresh) {
      file.throw_damaged(std::format("{} is also in {}", entry.name, earlier->second.file->name()));
    }
  }
}

void sort_as_stored(std::vector<StoredTensor>& tensors, std::span<const std::unique_ptr<TensorSource>> files) {
  std::ranges::sort(tensors, {}, [&](const StoredTensor& stored) {
    return std::pair(std::ranges::find(files, stored.file, &std::unique_ptr<TensorSource>::get), stored.offset);
  });
}

}  // namespace

void TiedHead::note(const StoredTensor& stored) {
  (stored.name == kHeadName ? head_ : embedding_) = digest_of(stored);
  if (head_ && embedding_ && head_ != embedding_) {
    throw Error(
        "tie_word_embeddings is true, but lm_head.weight differs from the embedding; give model.embed_tokens.weight "
        "the same values, or start "
        R"(with --hf-overrides '{"tie_word_embeddings": false}')");
  }
}

void TiedHead::finish() const {
  if (head_ && !embedding_) {
    throw Error(
        "tie_word_embeddings is true, so lm_head.weight alone would also replace the embedding; send "
        "model.embed_tokens.weight with it or in its place");
  }
}

Checkpoint::Checkpoint(const std::filesystem::path& folder, const ModelSpec& model)
    : folder_(std::filesystem::absolute(folder)), paths_(list_weight_files(folder_)) {
  Directory directory;
  for (const std::filesystem::path& path : paths_) {
    add_entries(*files_.emplace_back(std::make_unique<SafetensorsFile>(path)), directory);
  }
  for (const Tensor& tensor : list_tensors(model)) {
    const std::vector<StoredTensor> copies = locate(directory, model, tensor);
    if (copies.empty()) {
      throw_missing(model, tensor);
    }
    if (copies.size() > 1) {  // transformers unties them if they differ, whatever the config says
      TiedHead tied;
      std::ranges::for_each(copies, std::bind_front(&TiedHead::note, &tied));
    }
    tensors_.push_back(copies.front());
  }
  refuse_unused(directory, model);
  sort_as_stored(tensors_, files_);
}

Checkpoint::Checkpoint(std::unique_ptr<TensorSource> some, const ModelSpec& model, TiedHead* across_parts) {
  Directory directory;
  add_entries(*files_.emplace_back(std::move(some)), directory);
  TiedHead own;
  for (const Tensor& tensor : list_tensors(model)) {
    const bool is_tied = model.tied_embeddings && tensor.role == Role::kEmbedding;
    for (const StoredTensor& stored : locate(directory, model, tensor)) {
      if (is_tied && (across_parts != nullptr || directory.contains(kHeadName))) {
        (across_parts == nullptr ? own : *across_parts).note(stored);
      }
      if (!is_tied || stored.name != kHeadName) {
        tensors_.push_back(stored);
      }
    }
  }
  own.finish();
  refuse_unused(directory, model);
  sort_as_stored(tensors_, files_);
}

void Checkpoint::verify_unchanged() const {
  for (const std::unique_ptr<TensorSource>& file : files_) {
    file->verify_unchanged();
  }
  if (!folder_.empty() && list_weight_files(folder_) != paths_) {
    throw Error(
        std::format("{} has other shards than when it was opened; try again once it is saved whole", folder_.string()));
  }
}

void Checkpoint::screen_values() const {
  constexpr std::size_t kMostBytes = std::size_t{64} << 20U;
  std::vector<StoredTensor> by_size = tensors_;
  std::ranges::stable_sort(by_size, {}, &StoredTensor::elements);
  std::size_t bytes = 0;
  for (const StoredTensor& stored : by_size) {
    bytes += stored.elements() * element_bytes(stored.dtype);
    if (bytes > kMostBytes) {
      break;
    }
    require_finite(stored);
  }
}

std::string Checkpoint::fingerprint() const {
  constexpr std::size_t kReaders = 16;  // a network's file system is slow to answer each read
  std::vector<std::future<std::string>> shares;
  shares.reserve(kReaders);
  for (std::size_t reader = 0; reader < kReaders; ++reader) {
    shares.push_back(std::async(std::launch::async, [this, reader] {
      std::string share;
      for (std::size_t i = reader; i < tensors_.size(); i += kReaders) {
        share += sample_of(tensors_[i]);
      }
      return share;
    }));
  }
  std::string samples;
  for (std::future<std::string>& share : shares) {
    samples += share.get();
  }
  return std::format("{:016x}", std::hash<std::string>{}(samples));
}

}  // namespace moebius
