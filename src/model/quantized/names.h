// What users call number formats and methods of quantization.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"

namespace moebius {

// As a config's quant_method has it.
std::string_view name_of(Dialect::Method method);

// Such as "FP8 in blocks of 128 x 128".
std::string describe(const Format& format);
// Such as "MXFP4 (experts), BF16 (the rest)".
std::string describe_formats(const ModelSpec& model);
// Differs between two models if any tensor's format does.
std::string digest_formats(const ModelSpec& model);

// A value of --quantization, and the checkpoints that it is true of.
struct QuantizationWord {
  std::string_view word;
  std::vector<Dialect::Method> methods;
  std::optional<Element> element;  // which some of their weights must have
};

// Throws an Error that lists the words there are.
const QuantizationWord& find_quantization_word(std::string_view word);

}  // namespace moebius
