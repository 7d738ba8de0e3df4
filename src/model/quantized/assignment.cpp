#include "model/quantized/assignment.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <format>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "model/quantized/names.h"
#include "model/quantized/parts.h"
#include "model/quantized/widened.h"
#include "model/safetensors.h"
#include "model/weight_files.h"

namespace moebius {
namespace {

// Calls `visit` with each matrix that may be quantized, and of experts with the first. Their rows are their outputs.
void for_each_linear(const ModelSpec& model, const auto& visit) {
  for (int layer = 0; layer < model.layers; ++layer) {
    for (const TensorKind& kind : tensor_kinds()) {
      if (kind.is_linear() && kind.exists(model, layer) && (kind.scope != Scope::kModel || layer == 0)) {
        Tensor tensor = describe_tensor(model, kind.role, layer);
        if (std::exchange(tensor.transposed, false)) {
          std::swap(tensor.rows, tensor.columns);
        }
        visit(tensor);
      }
    }
  }
}

std::string module_of(const ModelSpec& model, const Tensor& tensor) {
  return std::string(weight_names(model, tensor).front().module());
}

[[noreturn]] void throw_unlike_experts(const ModelSpec& model, const Tensor& one, const Tensor& other) {
  throw Error(std::format("{} is {}, and {} is {}; a layer's experts must share a format, as must their gate and up",
                          module_of(model, one), describe(one.format), module_of(model, other),
                          describe(other.format)));
}

// The headers of a checkpoint's files.
class StoredFormats {
 public:
  StoredFormats(const ModelSpec& model, const Quantization& quantization, const std::filesystem::path& folder)
      : model_(model) {
    for (const std::filesystem::path& path : list_weight_files(folder)) {
      directory_.add(files_.emplace_back(path));
    }
    for (const FormatRule& rule : quantization.rules) {
      if (rule.format.is_quantized() && std::ranges::count(formats_, rule.format) == 0) {
        formats_.push_back(rule.format);
      }
    }
    refuse_quantized_embedding();
  }

  // The same for all of a layer's experts. `tensor` has the format that the rules give.
  [[nodiscard]] Format find_for_all(const Tensor& tensor) const {
    const std::optional<Format> format = find(tensor);
    Tensor other = tensor;
    for (other.expert = 1; is_routed_expert({.role = tensor.role}) && other.expert < model_.experts; ++other.expert) {
      if (const std::optional<Format> its = find(other); format && its && its != format) {
        Tensor first = tensor;
        first.format = *format;
        other.format = *its;
        throw_unlike_experts(model_, first, other);
      }
    }
    return format.value_or(tensor.format);  // Checkpoint reports what is not there at all
  }

 private:
  void refuse_quantized_embedding() const {
    const WeightName embedding = weight_names(model_, describe_tensor(model_, Role::kEmbedding)).front();
    for (const Format& format : formats_) {
      const Tensor tensor{.format = format};
      if (const auto parts = QuantizedParts(directory_, model_, tensor, embedding).present(); !parts.empty()) {
        throw Error(std::format("tensor {} belongs to a quantized embedding, which is not supported",
                                parts.front()->entry->name));
      }
    }
  }

  [[nodiscard]] std::optional<Format> find(const Tensor& ruled) const {
    for (const WeightName& weight : weight_names(model_, ruled)) {
      if (const std::optional<Format> format = find_quantized(ruled, weight)) {
        return format;
      }
      if (directory_.find(weight.name) != nullptr) {
        return Format{};
      }
    }
    return std::nullopt;
  }

  // The rules' format if the tensors fit it, and otherwise any that the config has.
  [[nodiscard]] std::optional<Format> find_quantized(const Tensor& ruled, const WeightName& weight) const {
    std::vector<Format> formats = formats_;
    std::ranges::stable_partition(formats, [&](const Format& format) { return format == ruled.format; });
    std::exception_ptr failure;
    bool is_about_codes = false;
    for (const Format& format : formats) {
      const auto [tensor, name] = as_stored(ruled, format, weight);
      QuantizedParts parts(directory_, model_, tensor, name);
      try {
        if (!parts.present().empty()) {
          return parts.exact_format();
        }
      } catch (const Error&) {
        if (format == ruled.format && parts.has_codes() && parts.lacks_zeros()) {
          throw;  // a symmetric format would fit, and be wrong
        }
        failure = !failure || (parts.has_codes() && !is_about_codes) ? std::current_exception() : failure;
        is_about_codes = is_about_codes || parts.has_codes();
      }
    }
    if (failure) {
      std::rethrow_exception(failure);
    }
    return std::nullopt;
  }

  const ModelSpec& model_;
  std::deque<SafetensorsFile> files_;
  Directory directory_;
  std::vector<Format> formats_;
};

void apply_rules(ModelSpec& model, const Quantization& quantization, const StoredFormats* stored) {
  model.dialect = quantization.dialect;
  for_each_linear(model, [&](Tensor tensor) {
    tensor.format = quantization.format_for(wrapped_names(model, module_of(model, tensor)), tensor.role);
    tensor.format = stored == nullptr ? tensor.format : stored->find_for_all(tensor);
    if (tensor.role == Role::kUp && tensor.format != format_of(model, Role::kGate, tensor.layer)) {
      throw_unlike_experts(model, describe_tensor(model, Role::kGate, tensor.layer), tensor);
    }
    if (tensor.format.is_quantized()) {
      set_format(model, tensor.role, tensor.layer, tensor.format);
    }
  });
}

void require_true_of(const ModelSpec& model, const QuantizationWord& word) {
  const auto has_element = [&](const Format& format) { return traits_of(format.encoding).element == word.element; };
  if (model.dialect.method == Dialect::Method::kNone) {
    throw Error(std::format(
        "--quantization is {}, but the checkpoint is not quantized; only fp8 quantizes a checkpoint as it loads",
        word.word));
  }
  if (std::ranges::count(word.methods, model.dialect.method) == 0 ||
      (word.element && std::ranges::none_of(model.formats, has_element))) {
    throw Error(std::format("--quantization is {}, but the checkpoint's quant_method is {}, with {}; leave it out",
                            word.word, name_of(model.dialect.method), describe_formats(model)));
  }
}

}  // namespace

void assign_formats(ModelSpec& model, const Quantization& quantization, const std::filesystem::path& folder,
                    const ModelOptions& options) {
  if (quantization.dialect.method != Dialect::Method::kNone) {
    std::optional<StoredFormats> stored;
    model.dialect = quantization.dialect;
    if (options.uses_weights) {
      stored.emplace(model, quantization, folder);
    }
    apply_rules(model, quantization, stored ? &*stored : nullptr);
  }
  if (options.quantization == "fp8" && model.formats.empty()) {
    apply_rules(model, {{Dialect::Method::kFp8}, {{is_projection, {Encoding::kFp8Block, 128, true}}}}, nullptr);
  } else if (!options.quantization.empty()) {
    require_true_of(model, find_quantization_word(options.quantization));
  }
}

}  // namespace moebius
