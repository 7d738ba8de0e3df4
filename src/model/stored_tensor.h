// A tensor as a checkpoint holds it, and its values as BF16.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/numbers.h"
#include "model/tensor_source.h"
#include "model/tensors.h"

namespace moebius {

enum class Dtype : std::uint8_t { kBf16, kFp16, kFp32 };

constexpr std::size_t element_bytes(Dtype dtype) { return dtype == Dtype::kFp32 ? 4 : 2; }

// Rewrites `data` in place, and returns the start of it.
std::span<Bf16> convert_to_bf16(std::span<std::byte> data, Dtype dtype);

// A tensor's elements lie together in one file, row by row, or column by column if `transposed`.
struct StoredTensor {
  Tensor tensor;
  std::string_view name;  // of its entry in `file`
  const TensorSource* file = nullptr;
  std::uint64_t offset = 0;
  Dtype dtype = Dtype::kBf16;
  bool transposed = false;

  [[nodiscard]] std::size_t elements() const { return static_cast<std::size_t>(tensor.rows) * tensor.columns; }
};

// `values` are some of `stored`'s. Throws an Error that names it if one is a NaN or an infinity.
void require_finite(const StoredTensor& stored, std::span<const Bf16> values);
// The same for all of its values, which it reads.
void require_finite(const StoredTensor& stored);

// A hash of all of its values.
std::size_t digest_of(const StoredTensor& stored);
// The bytes of a few values from its middle.
std::string sample_of(const StoredTensor& stored);

}  // namespace moebius
