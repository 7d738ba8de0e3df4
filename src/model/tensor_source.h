// Named tensors in one range of bytes: a file, or memory borrowed from a trainer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {

class TensorSource {
 public:
  // Its bytes lie inside the source and overlap no other entry's. Whether they suit the shape is the reader's to check.
  struct Entry {
    std::string name;
    std::string dtype;  // as safetensors spells it
    std::vector<std::uint64_t> shape;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
  };

  virtual ~TensorSource() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual const std::vector<Entry>& entries() const = 0;

  // Any thread. One read may span entries that touch.
  virtual void read(std::uint64_t offset, std::span<std::byte> target) const = 0;

  // Throws an Error if the entries, or what has been read, may no longer be the source's.
  virtual void verify_unchanged() const {}

  [[noreturn]] virtual void throw_damaged(std::string_view how) const = 0;
};

}  // namespace moebius
