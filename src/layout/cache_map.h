// Where each layer's pages or states lie.
#pragma once

#include <cstddef>
#include <vector>

#include "layout/capacity.h"
#include "layout/head_split.h"
#include "layout/sharding.h"
#include "model/spec.h"

namespace moebius {

// The layers of one of the model's mixers. Each has a position, which holds its gathered weights, if any, and then an
// array [page or state][the rank's cached heads] of blocks. A deployment that switches has one position more, which
// lies at the boundary between TP and EP.
struct CacheGroup {
  bool holds_states = false;
  HeadSplit split;
  int heads = 0;
  std::size_t block_bytes = 0;
  int layers = 0;

  int tp_entries = 0;  // the pool's pages or states
  int ep_entries = 0;
  std::size_t tp_room_bytes = 0;  // for a layer's gathered weights; whole blocks
  std::size_t ep_room_bytes = 0;
  std::size_t layer_bytes = 0;  // of a position
  std::size_t offset = 0;       // from the start of the cache

  [[nodiscard]] std::size_t room_bytes(Layout layout) const {
    return layout == Layout::kTp ? tp_room_bytes : ep_room_bytes;
  }
  // Of all heads and layers.
  [[nodiscard]] std::size_t entry_bytes() const { return block_bytes * heads * layers; }
  // How many blocks of a page or state TP has on all ranks together.
  [[nodiscard]] int tp_blocks(int ranks) const;
};

class CacheMap {
 public:
  CacheMap() = default;
  CacheMap(const ModelSpec& model, const Sharding& sharding, const Capacity& capacity);

  [[nodiscard]] const std::vector<CacheGroup>& groups() const { return groups_; }
  [[nodiscard]] int group_of(int layer) const { return places_[layer].group; }
  // Of a layer's gathered weights and of its array, from the start of the cache.
  [[nodiscard]] std::size_t position_of(int layer, Layout layout) const;
  [[nodiscard]] std::size_t offset_of(int layer, Layout layout) const;
  // Of all layers' gathered weights.
  [[nodiscard]] std::size_t room_bytes(Layout layout) const;
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  // Of one whole page or state.
  [[nodiscard]] std::size_t page_bytes() const { return entry_bytes(false); }
  [[nodiscard]] std::size_t state_bytes() const { return entry_bytes(true); }

 private:
  struct Place {
    int group = 0;
    int index = 0;
  };

  [[nodiscard]] std::size_t entry_bytes(bool of_states) const;

  std::vector<CacheGroup> groups_;
  std::vector<Place> places_;
  bool switches_ = false;
  std::size_t bytes_ = 0;
};

}  // namespace moebius
