// A trainer's tensors, read where they lie, on the host or on a card.
#pragma once

#include <nanobind/ndarray.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/tensor_source.h"

namespace moebius::python {

using Array = nanobind::ndarray<nanobind::ro>;

inline constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";

// It owns nothing of Python's, so the engine's threads may drop it without the GIL.
class BorrowedTensors final : public TensorSource {
 public:
  // `array` must stay alive until the last read. Throws an Error if it cannot be read, or overlaps another.
  void add(std::string name, const Array& array);
  // Copies the tensor added last, and reads the copy from now on. Its own memory may then be used for another.
  void move_last_to(std::span<std::byte> copy);

  [[nodiscard]] std::string name() const override { return "this update"; }
  [[nodiscard]] const std::vector<Entry>& entries() const override { return entries_; }
  void read(std::uint64_t offset, std::span<std::byte> target) const override;
  [[noreturn]] void throw_damaged(std::string_view how) const override;

 private:
  struct Place {
    const std::byte* data = nullptr;
    std::optional<int> card;
  };

  void refuse_overlap(const std::string& name, const Array& array);

  std::vector<Entry> entries_;
  std::map<const std::byte*, std::size_t> ends_;  // and whose they are
  std::vector<Place> places_;                     // of each entry
};

}  // namespace moebius::python
