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
        ranks_(context.deployment.sharding.ranks),
        most_copies_(max_kv_sends(memory_.cache, ranks_)),
        copies_(backend, most_copies_) {}

  std::vector<std::size_t> prepare(const SwitchPlan& plan) override {
    std::vector<std::size_t> sent;
    std::size_t count = 0;
    lists_.clear();
    for (const CacheGroup& group : memory_.cache.groups()) {
      const std::size_t first = count;
      for_each_kv_send(group, ranks_, moves_of(plan, group), plan.target(), context_.rank,
                       [&](int source, int rank, int target) {
                         check(count < most_copies_, "a switch moves each EP page once at most");
                         copies_[count++] = {.source = source, .rank = rank, .target = target};
                       });
      sent.push_back(count - first);
      lists_.push_back({static_cast<int>(first), static_cast<int>(count - first)});
    }
    context_.device.upload_in_pieces(context_.at(memory_.plan), copies_.data(), count * sizeof(BlockCopy));
    return sent;
  }

  void move_experts(std::byte* blocks, const ExpertArray& array) override {
    context_.device.exchange().transpose_blocks(blocks, array.groups, array.block_bytes);
  }

  void move_kv(int group, const std::byte* sources, std::byte* targets) override {
    Exchange& exchange = context_.device.exchange();
    exchange.copy_blocks(sources, targets, memory_.cache.groups()[group].block_bytes,
                         context_.at<BlockCopy>(memory_.plan) + lists_[group].first, lists_[group].count);
    exchange.barrier();
  }

 private:
  RankContext context_;
  const MemoryMap& memory_;
  int ranks_;
  std::size_t most_copies_;
  HostArray<BlockCopy> copies_;
  std::vector<Range> lists_;  // of copies, for each cache group
};

}  // namespace

std::unique_ptr<Mover> make_direct_mover(const RankContext& context, Backend& backend) {
  return std::make_unique<DirectMover>(context, backend);
}

}  // namespace moebius
