#include "model/locator.h"

#include <array>
#include <format>

#include "base/error.h"
#include "model/quantized/names.h"
#include "model/quantized/parts.h"

namespace moebius {

std::vector<StoredTensor> Locator::locate(const Tensor& tensor) {
  const bool has_spelling = find_spelling(model_.dialect.method, tensor.format.encoding) != nullptr;
  std::vector<StoredTensor> copies;
  for (const WeightName& weight : weight_names(model_, tensor)) {
    if (const auto stored = has_spelling ? locate_quantized(tensor, weight) : locate_values(tensor, weight)) {
      copies.push_back(*stored);
    }
  }
  if (copies.size() > 1 && tensor.role != Role::kEmbedding) {
    throw Error(std::format("tensors {} and {} are two forms of the same weights; keep only one", copies[0].name,
                            copies[1].name));
  }
  return copies;
}

std::optional<StoredTensor> Locator::locate_values(const Tensor& tensor, const WeightName& weight) {
  const FoundEntry* found = directory_.take(weight.name);
  if (found == nullptr) {
    return std::nullopt;
  }
  if (tensor.format.is_quantized() && traits_of(tensor.format.encoding).element != Element::kFp8) {
    throw Error(
        std::format("tensor {} is not quantized, but the model keeps it in {}, and only FP8 is quantized as it "
                    "loads; give it as the model's checkpoint has it",
                    weight.name, describe(tensor.format)));
  }
  StoredTensor stored{found->checked(kFloatDtypes, std::array{weight.shape}, "the config"), tensor, tensor.transposed};
  stored.offset += element_bytes(stored.dtype) * weight.index * stored.elements();
  stored.line_bytes = stored.line_stride =
      element_bytes(stored.dtype) * (stored.transposed ? tensor.rows : tensor.columns);
  return stored;
}

std::optional<StoredTensor> Locator::locate_quantized(const Tensor& tensor, const WeightName& weight) {
  take_redundant_parts(directory_, model_, tensor, weight, checks_);
  const QuantizedParts parts(directory_, model_.dialect, tensor, weight);
  const std::vector<const FoundEntry*> present = parts.present();
  if (present.empty()) {
    return locate_values(tensor, weight);
  }
  if (const FoundEntry* values = directory_.find(weight.name); values != nullptr && values->has_dtype(kFloatDtypes)) {
    throw Error(std::format("tensor {} is {}, so {} cannot belong to it; give either values, or codes and their scales",
                            weight.name, values->entry->dtype, present.front()->entry->name));
  }
  const std::string missing = waiting_ == nullptr ? "" : parts.missing();
  for (const FoundEntry* part : present) {
    directory_.take(part->entry->name);
    if (waiting_ != nullptr) {
      missing.empty() ? waiting_->release(part->entry->name) : waiting_->hold(*part, missing);
    }
  }
  return missing.empty() ? std::optional(parts.checked()) : std::nullopt;
}

}  // namespace moebius
