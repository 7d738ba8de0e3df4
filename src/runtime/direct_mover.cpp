// Experts trade blocks in place, and KV is written straight into peers' pages.
#include <algorithm>

#include "base/error.h"
#include "layout/kv_moves.h"
#include "runtime/host_array.h"
#include "runtime/mover.h"

namespace moebius {
namespace {

class DirectMover final : public Mover {
 public:
  DirectMover(const RankContext& context, Backend& backend)
      : context_(context),
        memory_(context.deployment.memory),
        most_copies_(max_kv_sends(context.deployment.sharding, context.deployment.capacity)),
        copies_(backend, most_copies_) {}

  std::size_t prepare(std::span<const PagePair> moves, Layout to) override {
    std::size_t count = 0;
    for_each_kv_send(context_.deployment, moves, to, context_.rank, [&](int source, int rank, int target) {
      check(count < most_copies_, "a switch moves each EP page once at most");
      copies_[count++] = {.source = source, .rank = rank, .target = target};
    });
    context_.device.upload_in_pieces(context_.at(memory_.plan), copies_.data(), count * sizeof(BlockCopy));
    count_ = static_cast<int>(count);
    return count;
  }

  void move_experts(std::byte* blocks, const ExpertArray& array) override {
    context_.device.exchange().transpose_blocks(blocks, array.groups, array.block_bytes);
  }

  void move_kv(const std::byte* sources, std::byte* targets) override {
    Exchange& exchange = context_.device.exchange();
    exchange.copy_blocks(sources, targets, memory_.kv_block_bytes, context_.at<BlockCopy>(memory_.plan), count_);
    exchange.barrier();
  }

 private:
  RankContext context_;
  const MemoryMap& memory_;
  std::size_t most_copies_;
  HostArray<BlockCopy> copies_;
  int count_ = 0;
};

}  // namespace

std::unique_ptr<Mover> make_direct_mover(const RankContext& context, Backend& backend) {
  return std::make_unique<DirectMover>(context, backend);
}

}  // namespace moebius
