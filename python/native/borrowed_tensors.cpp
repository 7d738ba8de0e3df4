#include "borrowed_tensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "base/error.h"
#include "launch/devices.h"
#include "model/weight_names.h"

namespace moebius::python {
namespace {

std::string dtype_of(const std::string& name, const Array& array) {
  using Code = nanobind::dlpack::dtype_code;
  struct Known {
    Code code;
    int bits;
    const char* name;
  };
  constexpr auto kKnown = std::to_array<Known>({{Code::Bfloat, 16, "BF16"},
                                                {Code::Float, 16, "F16"},
                                                {Code::Float, 32, "F32"},
                                                {Code::Float8_E4M3FN, 8, "F8_E4M3"},
                                                {Code::Float8_E8M0FNU, 8, "F8_E8M0"},
                                                {Code::UInt, 8, "U8"},
                                                {Code::Int, 32, "I32"},
                                                {Code::Int, 64, "I64"}});
  const auto [code, bits, lanes] = array.dtype();
  for (const Known& known : kKnown) {
    if (lanes == 1 && static_cast<Code>(code) == known.code && bits == known.bits) {
      return known.name;
    }
  }
  throw Error("tensor " + name +
              " is not of bfloat16, float16 or float32, nor of a type that quantized checkpoints have: convert it");
}

std::optional<int> card_of(const std::string& name, const Array& array) {
  namespace device = nanobind::device;
  switch (array.device_type()) {
    case device::cpu::value:
    case device::cuda_host::value:
      return std::nullopt;
    case device::cuda::value:
    case device::cuda_managed::value:
      return array.device_id();
    default:
      throw Error("tensor " + name + " is neither on the host nor on an NVIDIA GPU: move it there");
  }
}

void require_row_order(const std::string& name, const Array& array) {
  std::int64_t stride = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0; stride *= static_cast<std::int64_t>(array.shape(axis))) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) {
      throw Error("tensor " + name + " is not contiguous: pass a copy in C's order");
    }
  }
}

}  // namespace

// A trainer that gathers each tensor into one buffer would otherwise give them all the values of the last.
void BorrowedTensors::refuse_overlap(const std::string& name, const Array& array) {
  const auto may_be_tied = [](const std::string& one) {
    return plain_name(one) == kEmbeddingName || plain_name(one) == kHeadName;
  };
  const auto* first = static_cast<const std::byte*>(array.data());
  const std::byte* end = first + array.nbytes();
  if (const auto next = ends_.upper_bound(first); next != ends_.end()) {
    const std::string& other = entries_[next->second].name;
    if (places_[next->second].data < end && other != name && !(may_be_tied(name) && may_be_tied(other))) {
      throw Error("tensors " + other + " and " + name + " share memory: pass copies, or yield them from a generator");
    }
  }
  ends_.emplace(end, entries_.size());
}

void BorrowedTensors::add(std::string name, const Array& array) {
  require_row_order(name, array);
  refuse_overlap(name, array);
  places_.push_back({static_cast<const std::byte*>(array.data()), card_of(name, array)});
  // A gap after each keeps a read from spanning two.
  const std::uint64_t offset = entries_.empty() ? 0 : entries_.back().offset + entries_.back().bytes + 1;
  std::string dtype = dtype_of(name, array);
  entries_.push_back({.name = std::move(name),
                      .dtype = std::move(dtype),
                      .shape = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                      .offset = offset,
                      .bytes = array.nbytes()});
}

void BorrowedTensors::move_last_to(std::span<std::byte> copy) {
  read(entries_.back().offset, copy);
  ends_.erase(places_.back().data + copy.size());
  places_.back() = {copy.data()};
}

BorrowedTensors::Place BorrowedTensors::place_of(std::uint64_t offset, std::size_t bytes) const {
  const auto entry = std::ranges::upper_bound(entries_, offset, {}, &Entry::offset) - 1;
  check(offset + bytes <= entry->offset + entry->bytes, "a read lies within one borrowed tensor");
  const Place& start = places_[entry - entries_.begin()];
  return {start.data + (offset - entry->offset), start.card};
}

void BorrowedTensors::read(std::uint64_t offset, std::span<std::byte> target) const {
  if (const Place place = place_of(offset, target.size()); place.card) {
    read_gpu_memory(*place.card, place.data, target);
  } else {
    std::memcpy(target.data(), place.data, target.size());
  }
}

DeviceAddress BorrowedTensors::on_device(std::uint64_t offset, int /*rank*/) const {
  const Place place = place_of(offset, 0);
  return has_cards_ && place.card ? DeviceAddress{place.data, place.card} : DeviceAddress{};
}

// Reading a byte does that.
void BorrowedTensors::await_cards() const {
  std::set<int> awaited;
  for (std::size_t i = 0; has_cards_ && i < places_.size(); ++i) {
    if (const std::optional<int> card = places_[i].card;
        card && entries_[i].bytes > 0 && awaited.insert(*card).second) {
      std::array<std::byte, 1> unused{};
      read(entries_[i].offset, unused);
    }
  }
}

void BorrowedTensors::throw_damaged(std::string_view how) const { throw Error("tensor " + std::string(how)); }

}  // namespace moebius::python
