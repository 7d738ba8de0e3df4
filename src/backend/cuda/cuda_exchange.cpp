// The direct transport: each exchange is one kernel that stores into its peers' arenas.
#include <algorithm>
#include <memory>
#include <numeric>

#include "backend/cuda/cuda_device.h"
#include "backend/cuda/kernels/exact/sums.h"
#include "backend/cuda/side_exchange.h"
#include "backend/cuda_memory/exact_buffers.h"

namespace moebius::cuda {
namespace {

class DirectExchange final : public Exchange {
 public:
  DirectExchange(Queue& queue, const RankMemory& memory, const Peers& peers)
      : queue_(queue), memory_(memory), workspace_(memory.workspace), peers_(peers), hidden_(memory.dimensions.hidden) {
    if (peers.ranks > 1 && peers.overlap_rows > 0) {
      side_ = std::make_unique<SideExchange>(queue, memory.dimensions, peers);
    }
  }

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
    if (memory_.dimensions.exact) {
      exact::join_add_norm(queue_, peers_, step, hidden_, memory_.dimensions.hidden_slice, exact_.terms);
      joins_ = 0;
    } else if (is_aside_) {
      side_->reduce_add_norm(step, next_inbox());
    } else {
      cuda::reduce_add_norm(queue_, peers_, step, hidden_, next_inbox());
    }
  }

  const Bf16* join_columns(const Bf16* own, int rows, const ColumnCuts& cuts) override {
    const Dimensions& dimensions = memory_.dimensions;
    const int width = cuts[peers_.ranks];
    memory_.check_own({own});
    check(std::int64_t{rows} * width <= std::int64_t{dimensions.max_tp_rows} * dimensions.joined_width,
          "the joined columns fit their buffer");
    Bf16* joined = exact_.joined.at(joins_++);
    exact::join_columns(queue_, peers_, own, rows, {cuts[peers_.rank], cuts[peers_.rank + 1] - cuts[peers_.rank]},
                        width, joined);
    return joined;
  }

  Routed dispatch(const Routed& routed, const RowCounts& rows) override {
    memory_.check_own({routed.inputs, routed.experts, routed.weights});
    if (!is_aside_) {
      dispatch_inbox_ = next_inbox();
      combine_turn_ = turn_;
    }
    place_ = is_aside_ ? next_place_ : Place{};
    const int all_rows = std::reduce(rows.begin(), rows.begin() + peers_.ranks);
    next_place_ = {place_.row + *std::max_element(rows.begin(), rows.begin() + peers_.ranks),
                   place_.joined_row + all_rows};
    check(routed.rows == rows[peers_.rank] && next_place_.row <= memory_.dimensions.max_ep_rows,
          "the rank's rows are as announced, and fit the inbox");
    const Arrivals arrivals = arrivals_at(place_);
    if (is_aside_) {
      side_->dispatch(routed, rows, arrivals, sent_at(place_));
    } else {
      cuda::dispatch(queue_, peers_, routed, rows, memory_.dimensions.experts_per_token, routed.input_width(hidden_),
                     arrivals, sent_at(place_));
    }
    return {arrivals.inputs, arrivals.experts, arrivals.weights, all_rows, routed.fp8};
  }

  void combine_add_norm(const AddNorm& step, const RowCounts& rows) override {
    check_own(step);
    turn_ = combine_turn_;  // whatever came between, peers may still be reading the dispatch's inbox
    if (memory_.dimensions.exact) {
      exact::return_add_norm(queue_, peers_, step, rows, hidden_, exact_.terms);
      next_inbox();
    } else if (is_aside_) {
      side_->combine_add_norm(step, rows, arrivals_at({}), next_inbox(), sent_at({}));
    } else {
      cuda::combine_add_norm(queue_, peers_, step, rows, hidden_, next_inbox() + (place_.row * peers_.ranks * hidden_),
                             sent_at(place_));
    }
  }

  [[nodiscard]] bool overlaps(int rows) const override { return side_ && rows >= peers_.overlap_rows; }

  void overlap(const std::function<void()>& exchange, const std::function<void()>& work) override {
    check(side_ != nullptr, "only an exchange that overlaps is asked to");
    is_aside_ = true;
    exchange();
    is_aside_ = false;
    work();
    side_->finish();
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
  // Where a dispatch and its combine lie in the buffers: after the first half's, if they are the second's.
  struct Place {
    std::ptrdiff_t row = 0;
    std::ptrdiff_t joined_row = 0;
  };

  [[nodiscard]] Arrivals arrivals_at(Place place) const {
    const std::ptrdiff_t pair = place.joined_row * memory_.dimensions.experts_per_token;
    return {dispatch_inbox_ + (place.joined_row * hidden_), workspace_.arriving_experts + pair,
            workspace_.arriving_weights + pair};
  }

  [[nodiscard]] std::int32_t* sent_at(Place place) const { return workspace_.sent + (place.row * peers_.ranks); }

  void check_own(const AddNorm& step) const {
    memory_.check_own(
        {step.hidden.residual, step.hidden.normed, step.branch.terms, step.branch.extras, step.norm.weight});
  }

  // Both inboxes are free once the ranks have passed a barrier, as they do at the end of every step. So each step
  // starts its turns anew, and a graph's inboxes are right whatever ran before it. So are a span's, because a layer
  // takes an even number of turns.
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
  Bf16* dispatch_inbox_ = nullptr;
  Place place_;  // of the last dispatch
  Place next_place_;
  std::unique_ptr<SideExchange> side_;
  bool is_aside_ = false;
  // Some other exchange always comes between two that use the same one of these.
  ExactBuffers exact_ = exact_buffers(workspace_.exact, memory_.dimensions);
  std::size_t joins_ = 0;  // since the last reduction
};

}  // namespace

std::unique_ptr<Exchange> make_exchange(Queue& queue, const RankMemory& memory, const Peers& peers) {
  return std::make_unique<DirectExchange>(queue, memory, peers);
}

}  // namespace moebius::cuda
