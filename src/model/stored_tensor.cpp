#include "model/stored_tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <format>
#include <functional>
#include <vector>

#include "base/error.h"
#include "base/small_floats.h"

namespace moebius {
namespace {

// Through copies of a few elements, since the source may be misaligned and overlaps the target.
template <typename Stored, typename Widen>
void convert_each(std::span<std::byte> data, Widen widen) {
  constexpr std::size_t kBlock = 256;
  std::array<Stored, kBlock> stored{};
  std::array<Bf16, kBlock> converted{};
  const std::size_t count = data.size() / sizeof(Stored);
  for (std::size_t first = 0; first < count; first += kBlock) {
    const std::size_t block = std::min(kBlock, count - first);
    std::memcpy(stored.data(), &data[first * sizeof(Stored)], block * sizeof(Stored));
    std::ranges::transform(stored, converted.begin(), [&](Stored value) { return to_bf16(widen(value)); });
    std::memcpy(&data[first * sizeof(Bf16)], converted.data(), block * sizeof(Bf16));
  }
}

std::span<const Bf16> read_values(const StoredTensor& stored, std::size_t first, std::size_t count,
                                  std::vector<std::byte>& buffer) {
  buffer.resize(count * element_bytes(stored.dtype));
  stored.file->read(stored.offset + (first * element_bytes(stored.dtype)), buffer);
  return convert_to_bf16(buffer, stored.dtype);
}

void for_each_run(const StoredTensor& stored, const std::function<void(std::span<const Bf16>)>& visit) {
  constexpr std::size_t kRunElements = std::size_t{1} << 20U;
  std::vector<std::byte> buffer;
  for (std::size_t first = 0; first < stored.elements(); first += kRunElements) {
    visit(read_values(stored, first, std::min(kRunElements, stored.elements() - first), buffer));
  }
}

std::string_view bytes_of(std::span<const Bf16> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace

std::span<Bf16> convert_to_bf16(std::span<std::byte> data, Dtype dtype) {
  if (dtype == Dtype::kFp16) {
    convert_each<std::uint16_t>(data, [](std::uint16_t half) { return from_fp16(half); });
  } else if (dtype == Dtype::kFp32) {
    convert_each<float>(data, std::identity());
  }
  return {reinterpret_cast<Bf16*>(data.data()), data.size() / element_bytes(dtype)};
}

void require_finite(const StoredTensor& stored, std::span<const Bf16> values) {
  // Only an exponent of all ones carries into the top bit. With no branch, the loop is vectorised.
  std::uint16_t carries = 0;
  for (const Bf16 value : values) {
    carries |= static_cast<std::uint16_t>((value.bits & 0x7F80U) + 0x80U);
  }
  if ((carries & 0x8000U) != 0) {
    throw Error(std::format("tensor {} holds a NaN or an infinity{}; use weights from before the training diverged",
                            stored.name, stored.dtype == Dtype::kFp32 ? ", or a value too large for BF16" : ""));
  }
}

void require_finite(const StoredTensor& stored) {
  for_each_run(stored, [&](std::span<const Bf16> values) { require_finite(stored, values); });
}

std::size_t digest_of(const StoredTensor& stored) {
  std::string digests;
  for_each_run(stored, [&](std::span<const Bf16> values) {
    digests += std::format("{:016x}", std::hash<std::string_view>{}(bytes_of(values)));
  });
  return std::hash<std::string>{}(digests);
}

std::string sample_of(const StoredTensor& stored) {
  constexpr std::size_t kElements = 128;
  const std::size_t count = std::min(kElements, stored.elements());
  std::vector<std::byte> buffer;
  return std::string(bytes_of(read_values(stored, (stored.elements() - count) / 2, count, buffer)));
}

}  // namespace moebius
