#include "layout/cache_map.h"

#include <algorithm>

#include "base/cache_blocks.h"

namespace moebius {

int CacheGroup::tp_blocks(int ranks) const {
  int blocks = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    blocks += split.cached_heads_of(rank).count;
  }
  return blocks;
}

CacheMap::CacheMap(const ModelSpec& model, const Sharding& sharding, const Capacity& capacity)
    : switches_(capacity.switches()) {
  for (const Mixer& mixer : model.mixers) {
    const auto block_bytes = static_cast<std::size_t>(cache_block_bytes(mixer, capacity.kv_format));
    const auto room_bytes = [&](Layout layout) {
      return round_up(sharding.gathering.room_bytes(groups_.size(), layout), block_bytes);
    };
    groups_.push_back({.holds_states = mixer.has_state(),
                       .split = HeadSplit(mixer, capacity.ranks),
                       .heads = cached_heads(mixer),
                       .block_bytes = block_bytes,
                       .tp_entries = mixer.has_state() ? capacity.tp_states : capacity.tp_pages,
                       .ep_entries = mixer.has_state() ? capacity.ep_states : capacity.ep_pages,
                       .tp_room_bytes = room_bytes(Layout::kTp),
                       .ep_room_bytes = room_bytes(Layout::kEp)});
  }
  for (int layer = 0; layer < model.layers; ++layer) {
    const int group = model.mixer_index(layer);
    places_.push_back({group, groups_[group].layers++});
  }
  for (CacheGroup& group : groups_) {
    group.layer_bytes =
        std::max(group.tp_room_bytes + (group.block_bytes * group.tp_entries * group.split.cached_heads_of(0).count),
                 group.ep_room_bytes + (group.block_bytes * group.ep_entries * group.heads));
    if (!sharding.gathering.empty()) {
      group.layer_bytes = round_up(group.layer_bytes, Gathering::kAlignment);
    }
    group.offset = bytes_;
    bytes_ += group.layer_bytes * (group.layers + (switches_ ? 1 : 0));
  }
}

std::size_t CacheMap::position_of(int layer, Layout layout) const {
  const auto [group, index] = places_[layer];
  return groups_[group].offset + ((index + (switches_ && layout == Layout::kEp ? 1 : 0)) * groups_[group].layer_bytes);
}

std::size_t CacheMap::offset_of(int layer, Layout layout) const {
  return position_of(layer, layout) + groups_[places_[layer].group].room_bytes(layout);
}

std::size_t CacheMap::room_bytes(Layout layout) const {
  std::size_t bytes = 0;
  for (const CacheGroup& group : groups_) {
    bytes += group.room_bytes(layout) * group.layers;
  }
  return bytes;
}

std::size_t CacheMap::entry_bytes(bool of_states) const {
  std::size_t bytes = 0;
  for (const CacheGroup& group : groups_) {
    bytes += group.holds_states == of_states ? group.entry_bytes() : 0;
  }
  return bytes;
}

}  // namespace moebius
