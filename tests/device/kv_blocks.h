// Blocks of a KV cache on the host. It spells their layout out afresh, so as not to share a mistake with a back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "base/kv_format.h"
#include "device/reference.h"

namespace moebius {

// Lines count through all blocks, of which each has 16 keys and then 16 values.
class KvBlocks {
 public:
  // Every number and every scale is a NaN.
  KvBlocks(KvFormat format, int head_size, std::size_t blocks)
      : is_fp8_(format == KvFormat::kFp8), head_size_(head_size), bytes_(blocks * block_bytes(), std::byte{0xFF}) {}

  [[nodiscard]] std::size_t block_bytes() const { return (32 * line_bytes()) + (is_fp8_ ? 128 : 0); }
  [[nodiscard]] std::vector<std::byte>& bytes() { return bytes_; }
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

  [[nodiscard]] float scale(std::size_t line) const { return is_fp8_ ? to_float(get<Bf16>(scale_at(line))) : 1.0F; }

  [[nodiscard]] Floats read(std::size_t line) const {
    Floats values(head_size_);
    const std::size_t first = line_at(line);
    const float factor = scale(line);
    for (std::size_t i = 0; i < head_size_; ++i) {
      values[i] = is_fp8_ ? factor * from_e4m3(get<std::uint8_t>(first + i)) : to_float(get<Bf16>(first + (2 * i)));
    }
    return values;
  }

  // [line][head_size]
  [[nodiscard]] Floats read_all() const {
    Floats all;
    for (std::size_t line = 0; line < bytes_.size() / block_bytes() * 32; ++line) {
      const Floats values = read(line);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  // BF16 has no use for the scale.
  void write(std::size_t line, std::span<const float> values, Bf16 scale) {
    for (std::size_t i = 0; i < head_size_; ++i) {
      is_fp8_ ? set(line_at(line) + i, to_e4m3(values[i] / to_float(scale)))
              : set(line_at(line) + (2 * i), to_bf16(values[i]));
    }
    if (is_fp8_) {
      set(scale_at(line), scale);
    }
  }

  void copy(std::size_t line, const KvBlocks& source, std::size_t source_line) {
    std::copy_n(&source.bytes_[source.line_at(source_line)], line_bytes(), &bytes_[line_at(line)]);
    if (is_fp8_) {
      set(scale_at(line), source.get<Bf16>(source.scale_at(source_line)));
    }
  }

 private:
  [[nodiscard]] std::size_t line_bytes() const { return is_fp8_ ? head_size_ : 2 * head_size_; }
  [[nodiscard]] std::size_t line_at(std::size_t line) const {
    return (line / 32 * block_bytes()) + (line % 32 * line_bytes());
  }
  [[nodiscard]] std::size_t scale_at(std::size_t line) const {
    return (line / 32 * block_bytes()) + (32 * line_bytes()) + (line % 32 * 2);
  }

  template <typename T>
  [[nodiscard]] T get(std::size_t offset) const {
    T value{};
    std::memcpy(static_cast<void*>(&value), &bytes_[offset], sizeof(T));
    return value;
  }
  template <typename T>
  void set(std::size_t offset, T value) {
    std::memcpy(&bytes_[offset], &value, sizeof(T));
  }

  bool is_fp8_;
  std::size_t head_size_;
  std::vector<std::byte> bytes_;
};

}  // namespace moebius
