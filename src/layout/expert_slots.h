// Where each expert lies. Weights and kernels know only slots: under EP, slot s is on rank s % ranks, and under TP
// every rank has a slice of each. The experts that pad a layer take slots too, and get no tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace moebius {

// A value for each expert of each layer, with those that pad it. Dense layers have rows too.
template <typename T>
class ExpertTable {
 public:
  ExpertTable() = default;
  ExpertTable(int layers, int experts)
      : layers_(layers), experts_(experts), values_(std::size_t{1} * layers * experts) {}

  [[nodiscard]] int layers() const { return layers_; }
  [[nodiscard]] int experts() const { return experts_; }
  [[nodiscard]] std::span<T> operator[](int layer) {
    return all().subspan(std::size_t{1} * layer * experts_, experts_);
  }
  [[nodiscard]] std::span<const T> operator[](int layer) const {
    return all().subspan(std::size_t{1} * layer * experts_, experts_);
  }
  [[nodiscard]] std::span<T> all() { return values_; }
  [[nodiscard]] std::span<const T> all() const { return values_; }

  template <typename Other>
  void add(std::span<const Other> others) {
    for (std::size_t i = 0; i < values_.size(); ++i) {
      values_[i] += static_cast<T>(others[i]);
    }
  }

 private:
  int layers_ = 0;
  int experts_ = 0;
  std::vector<T> values_;
};

using ExpertSlots = ExpertTable<std::int32_t>;

// Every expert in the slot of its own number.
inline ExpertSlots first_slots(int layers, int experts) {
  ExpertSlots slots(layers, experts);
  for (int i = 0; std::int32_t& slot : slots.all()) {
    slot = i++ % experts;
  }
  return slots;
}

// Two slots exchange their experts.
struct SlotSwap {
  std::int32_t one = 0;
  std::int32_t other = 0;

  bool operator==(const SlotSwap&) const = default;
};

inline void apply_swaps(std::span<const SlotSwap> swaps, std::span<std::int32_t> slots) {
  for (const auto [one, other] : swaps) {
    for (std::int32_t& slot : slots) {
      if (slot == one || slot == other) {
        slot = one + other - slot;
      }
    }
  }
}

// Between two steps, the ranks report the tokens that they have counted, and make these swaps, if any, in order.
struct BalancePlan {
  int layer = 0;
  std::vector<SlotSwap> swaps;
};

struct BalanceResult {
  ExpertTable<std::uint32_t> tokens;  // that chose each expert since the last plan
  double seconds = 0.0;               // of the slowest rank
};

}  // namespace moebius
