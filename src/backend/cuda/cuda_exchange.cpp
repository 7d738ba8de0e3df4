// The direct transport: each exchange is one kernel that stores into its peers' arenas.
#include <numeric>

#include "backend/cuda/cuda_device.h"

namespace moebius::cuda {
namespace {

class DirectExchange final : public Exchange {
 public:
  DirectExchange(Queue& queue, const RankMemory& memory, const Peers& peers)
      : queue_(queue),
        memory_(memory),
        workspace_(memory.workspace),
        peers_(peers),
        hidden_(memory.dimensions.hidden) {}

  void barrier() override {
    cuda::barrier(queue_, peers_);
    turn_ = 0;
  }

  void embed(const Embedding& embedding, const Norm& norm, const Hidden& hidden,
             const std::optional<RowCounts>& /*rows*/) override {
    memory_.check_own({embedding.shard, embedding.tokens, embedding.last_tokens, hidden.residual, hidden.normed});
    cuda::embed(queue_, peers_, embedding, memory_.dimensions.vocabulary_shard, norm, hidden, hidden_);
  }

  void reduce_add_norm(const AddNorm& step) override {
    check_own(step);
    check(step.hidden.rows <= memory_.dimensions.max_tp_rows, "the step's rows fit the inbox");
    cuda::reduce_add_norm(queue_, peers_, step, hidden_, next_inbox());
  }

  Routed dispatch(const Routed& routed, const RowCounts& rows) override {
    memory_.check_own({routed.inputs, routed.experts, routed.weights});
    check(routed.rows == rows[peers_.rank] && routed.rows <= memory_.dimensions.max_ep_rows,
          "the rank's rows are as announced, and fit the inbox");
    const Arrivals arrivals{next_inbox(), workspace_.arriving_experts, workspace_.arriving_weights};
    combine_turn_ = turn_;
    cuda::dispatch(queue_, peers_, routed, rows, memory_.dimensions.experts_per_token, routed.input_width(hidden_),
                   arrivals, workspace_.sent);
    return {arrivals.inputs, arrivals.experts, arrivals.weights, std::reduce(rows.begin(), rows.begin() + peers_.ranks),
            routed.fp8};
  }

  void combine_add_norm(const AddNorm& step, const RowCounts& rows) override {
    check_own(step);
    turn_ = combine_turn_;  // whatever came between, peers may still be reading the dispatch's inbox
    cuda::combine_add_norm(queue_, peers_, step, rows, hidden_, next_inbox(), workspace_.sent);
  }

  void gather_rows(const Bf16* inputs, const RowCounts& rows, Bf16* joined) override {
    memory_.check_own({inputs, joined});
    cuda::gather_rows(queue_, peers_, inputs, rows, hidden_, joined);
  }

  void scatter_logits(const float* shard, const Owner* owners, int rows, const RowCounts& /*most*/,
                      float* logits) override {
    memory_.check_own({shard, owners, logits});
    cuda::scatter_logits(queue_, peers_, shard, memory_.dimensions.vocabulary_shard, owners, rows, logits);
  }

  void share_tokens(const SampleBatch& samples, TokenId* last_tokens) override {
    memory_.check_own({samples.samples, samples.count, samples.chosen, last_tokens});
    cuda::share_tokens(queue_, peers_, samples, last_tokens);
    turn_ = 0;
  }

  void transpose_blocks(std::byte* blocks, int groups, std::size_t block_bytes) override {
    memory_.check_own({blocks, blocks + (block_bytes * groups * peers_.ranks)});
    cuda::transpose_blocks(queue_, peers_, blocks, groups, block_bytes);
  }

  void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes, const BlockCopy* copies,
                   int count) override {
    memory_.check_own({sources, targets, copies});
    cuda::copy_blocks(queue_, peers_, sources, targets, block_bytes, copies, count);
  }

 private:
  void check_own(const AddNorm& step) const {
    memory_.check_own({step.hidden.residual, step.hidden.normed, step.branch.terms, step.norm.weight});
  }

  // Both inboxes are free once the ranks have passed a barrier, as they do at the end of every step. So each step
  // starts its turns anew, and a graph's inboxes are right whatever ran before it.
  Bf16* next_inbox() {
    turn_ ^= 1U;
    return workspace_.inboxes[turn_];
  }

  Queue& queue_;
  const RankMemory& memory_;
  const Workspace& workspace_;
  Peers peers_;
  int hidden_;
  unsigned turn_ = 0;
  unsigned combine_turn_ = 0;
};

}  // namespace

std::unique_ptr<Exchange> make_exchange(Queue& queue, const RankMemory& memory, const Peers& peers) {
  return std::make_unique<DirectExchange>(queue, memory, peers);
}

}  // namespace moebius::cuda
