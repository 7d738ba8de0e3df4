#include "device/rig.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

constexpr std::byte kPoison{0xFF};
constexpr std::size_t kGuardBytes = 256;

}  // namespace

void poison_bytes(Backend& backend, std::size_t offset_bytes, std::size_t bytes) {
  const std::vector poison(bytes, kPoison);
  for (int rank = 0; rank < backend.ranks(); ++rank) {
    Buffer<std::byte>(backend, offset_bytes, bytes).write(poison, rank);
  }
}

Dimensions small_dimensions(int ranks) {
  return {.ranks = ranks,
          .hidden = 64,
          .mixers = {{.query_heads = 8, .kv_heads = 8, .head_size = 64, .value_size = 64, .rope = {.size = 64}}},
          .experts = 16,
          .experts_per_token = 2,
          .expert_width = 64,
          .vocabulary = (128 * ranks) - 5,
          .vocabulary_shard = 128,
          .max_tp_rows = kRowCounts.back(),
          .max_ep_rows = kRowCounts.back(),
          .max_samples = 8};
}

Rig::Rig(std::unique_ptr<Backend> backend, const Dimensions& dimensions, std::size_t buffer_bytes)
    : backend_(std::move(backend)), dimensions_(dimensions), used_bytes_(backend_->workspace_bytes(dimensions)) {
  backend_->start(dimensions, std::array{used_bytes_ + buffer_bytes});
  if (ranks() == 1) {
    device().bind_thread();
  }
}

std::size_t Rig::reserve_bytes(std::size_t bytes) {
  const std::size_t offset = used_bytes_;
  used_bytes_ = round_up(offset + bytes + kGuardBytes, 256);
  check(used_bytes_ <= device().arena().size(), "a test's buffers fit its arena");
  guards_.emplace_back(*backend_, offset + bytes, kGuardBytes).poison();
  return offset;
}

void Rig::expect_guards_intact() const {
  for (int rank = 0; rank < ranks(); ++rank) {
    for (std::size_t i = 0; i < guards_.size(); ++i) {
      EXPECT_EQ(std::ranges::count(guards_[i].read(rank), kPoison), kGuardBytes)
          << "something wrote past the end of buffer " << i << " on rank " << rank;
    }
  }
}

}  // namespace moebius
