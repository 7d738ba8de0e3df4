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
  // Unless the engine `has_cards`, what lies on one is read through the host.
  explicit BorrowedTensors(bool has_cards) : has_cards_(has_cards) {}

  // `array` must stay alive until the last read. Throws an Error if it cannot be read, or overlaps another.
  void add(std::string name, const Array& array);
  // Copies the tensor added last, and reads the copy from now on. Its own memory may then be used for another.
  void move_last_to(std::span<std::byte> copy);
  // Whether the ranks will read the tensor added last where it lies.
  [[nodiscard]] bool is_last_on_device() const { return has_cards_ && places_.back().card; }
  // Waits for the default stream of each card, behind which DLPack has put the tensors' writes.
  void await_cards() const;

  [[nodiscard]] std::string name() const override { return "this update"; }
  [[nodiscard]] const std::vector<Entry>& entries() const override { return entries_; }
  void read(std::uint64_t offset, std::span<std::byte> target) const override;
  [[nodiscard]] DeviceAddress on_device(std::uint64_t offset, int rank) const override;
  [[noreturn]] void throw_damaged(std::string_view how) const override;

 private:
  struct Place {
    const std::byte* data = nullptr;
    std::optional<int> card;
  };

  void refuse_overlap(const std::string& name, const Array& array);
  [[nodiscard]] Place place_of(std::uint64_t offset, std::size_t bytes) const;

  bool has_cards_;
  std::vector<Entry> entries_;
  std::map<const std::byte*, std::size_t> ends_;  // and whose they are
  std::vector<Place> places_;                     // of each entry
};

}  // namespace moebius::python
