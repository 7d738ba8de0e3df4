#include "collective/collective_exchange.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "collective/buffers.h"

namespace moebius {
namespace {

class CollectiveExchange final : public Exchange {
 public:
  CollectiveExchange(int rank, const Dimensions& dimensions, std::byte* buffers, std::unique_ptr<Packer> packer,
                     std::unique_ptr<Links> links)
      : rank_(rank),
        ranks_(dimensions.ranks),
        hidden_(dimensions.hidden),
        dimensions_(dimensions),
        buffers_(dimensions, buffers),
        packer_(std::move(packer)),
        links_(std::move(links)) {}

  Links* links() override { return links_.get(); }

  void barrier() override {
    add_gather(buffers_.greetings + rank_, each(1), 1, buffers_.greetings);
    swap();
  }

  // All shares of a token are zero but one, so their sum is exact.
  void embed(const Embedding& embedding, const Norm& norm, const Hidden& hidden,
             const std::optional<RowCounts>& rows) override {
    const AddNorm step{.hidden = hidden, .scale = embedding.scale, .norm = norm};
    if (!rows) {
      check_tp_rows(hidden.rows);
      packer_->look_up(embedding, hidden.rows, buffers_.leaving);
      packer_->add_norm(step, send_to_all(hidden.rows), /*replaces=*/true);
      return;
    }
    check_ep_rows(*rows, hidden.rows);
    add_gather(embedding.tokens, *rows, 1, buffers_.tokens);
    swap();
    Embedding joined = embedding;
    joined.tokens = buffers_.tokens;
    packer_->look_up(joined, first_of(*rows, ranks_), buffers_.leaving);
    packer_->add_norm(step, send_to_owners(*rows), /*replaces=*/true);
  }

  void reduce_add_norm(const AddNorm& step) override {
    check_tp_rows(step.hidden.rows);
    packer_->sum_terms(step.branch, step.hidden.rows, buffers_.leaving);
    packer_->add_norm(step, send_to_all(step.hidden.rows), /*replaces=*/false);
  }

  // Only the device knows the routing, so every token goes to every rank.
  Routed dispatch(const Routed& routed, const RowCounts& rows) override {
    check_ep_rows(rows, routed.rows);
    const int choices = dimensions_.experts_per_token;
    const int all_rows = first_of(rows, ranks_);
    add_gather(routed.inputs, rows, routed.input_width(hidden_), buffers_.arriving);
    add_gather(routed.experts, rows, choices, buffers_.experts);
    add_gather(routed.weights, rows, choices, buffers_.weights);
    swap();
    packer_->keep_own_experts(buffers_.experts, all_rows * choices);
    return {.inputs = buffers_.arriving,
            .experts = buffers_.experts,
            .weights = buffers_.weights,
            .rows = all_rows,
            .fp8 = routed.fp8};
  }

  void combine_add_norm(const AddNorm& step, const RowCounts& rows) override {
    check_ep_rows(rows, step.hidden.rows);
    packer_->sum_terms(step.branch, first_of(rows, ranks_), buffers_.leaving);
    packer_->add_norm(step, send_to_owners(rows), /*replaces=*/false);
  }

  void gather_rows(const Bf16* inputs, const RowCounts& rows, Bf16* joined) override {
    add_gather(inputs, rows, hidden_, joined);
    swap();
  }

  void scatter_logits(const float* shard, const Owner* owners, int rows, const RowCounts& most,
                      float* logits) override {
    auto* leaving = reinterpret_cast<float*>(buffers_.leaving);
    auto* arriving = reinterpret_cast<float*>(buffers_.arriving);
    const std::size_t columns = dimensions_.vocabulary_shard;
    const int quota = buffers_.logit_rows;
    for (int first = 0; first < *std::max_element(most.begin(), most.begin() + ranks_); first += quota) {
      const LogitRound round{.owners = owners, .rows = rows, .indices = {first, quota}};
      const auto bytes_for = [&](int owner) {
        return std::clamp(most[owner] - first, 0, quota) * columns * sizeof(float);
      };
      packer_->pack_logits(round, shard, leaving);
      for (int peer = 0; peer < ranks_; ++peer) {
        swap_.send(peer, leaving + (columns * quota * peer), bytes_for(peer));
        swap_.receive(peer, arriving + (columns * quota * peer), bytes_for(rank_));
      }
      swap();
      packer_->unpack_logits(round, arriving, logits);
    }
  }

  void share_tokens(const SampleBatch& samples, TokenId* last_tokens) override {
    const int most = dimensions_.max_samples;
    TableWrite* own = buffers_.chosen + (std::ptrdiff_t{most} * rank_);
    packer_->pack_tokens(samples, own);
    add_gather(own, each(most), 1, buffers_.chosen);
    swap();
    packer_->unpack_tokens(buffers_.chosen, most * ranks_, last_tokens);
  }

  void transpose_blocks(std::byte* /*blocks*/, int /*groups*/, std::size_t /*block_bytes*/) override {
    throw_broken_invariant("ranks with links stage their switches", std::source_location::current());
  }

  void copy_blocks(const std::byte* sources, std::byte* targets, std::size_t block_bytes, const BlockCopy* copies,
                   int count) override {
    packer_->copy_blocks(sources, targets, block_bytes, copies, count);
  }

 private:
  static RowCounts each(int rows) {
    RowCounts counts{};
    counts.fill(rows);
    return counts;
  }

  static int first_of(const RowCounts& rows, int rank) { return std::accumulate(rows.begin(), rows.begin() + rank, 0); }

  void check_tp_rows(int rows) const { check(rows <= dimensions_.max_tp_rows, "the step's rows fit the buffers"); }

  void check_ep_rows(const RowCounts& rows, int own) const {
    check(own == rows[rank_] && *std::max_element(rows.begin(), rows.begin() + ranks_) <= dimensions_.max_ep_rows,
          "the rank's rows are as announced, and every rank's fit the buffers");
  }

  void swap() {
    links_->run(swap_);
    swap_.clear();
  }

  // Adds an all-gather to the next swap. `own` may already lie at its place in `joined`.
  template <typename T>
  void add_gather(const T* own, const RowCounts& rows, std::size_t columns, T* joined) {
    for (int peer = 0; peer < ranks_; ++peer) {
      if (T* place = joined + (first_of(rows, peer) * columns); peer != rank_ || place != own) {
        swap_.send(peer, own, rows[rank_] * columns * sizeof(T));
        swap_.receive(peer, place, rows[peer] * columns * sizeof(T));
      }
    }
  }

  // `leaving` has terms for all ranks' rows. Returns every rank's terms for this one's.
  Shares send_to_owners(const RowCounts& rows) {
    const std::size_t own = rows[rank_] * hidden_;
    for (int peer = 0; peer < ranks_; ++peer) {
      swap_.send(peer, buffers_.leaving + (first_of(rows, peer) * hidden_), rows[peer] * hidden_ * sizeof(Bf16));
      swap_.receive(peer, buffers_.arriving + (peer * own), own * sizeof(Bf16));
    }
    swap();
    return {.terms = buffers_.arriving, .count = ranks_, .rows = rows[rank_]};
  }

  // `leaving` has terms for the rows that all ranks have. Returns shares that add up to every rank's.
  Shares send_to_all(int rows) {
    if (rows <= buffers_.one_swap_rows) {
      add_gather(buffers_.leaving, each(rows), hidden_, buffers_.arriving);
      swap();
      return {.terms = buffers_.arriving, .count = ranks_, .rows = rows};
    }
    RowCounts slices{};
    for (int rank = 0; rank < ranks_; ++rank) {
      slices[rank] = (rows + rank) / ranks_;
    }
    Bf16* own = buffers_.leaving + (first_of(slices, rank_) * hidden_);
    packer_->sum_shares(send_to_owners(slices), own);
    add_gather(own, slices, hidden_, buffers_.leaving);
    swap();
    return {.terms = buffers_.leaving, .count = 1, .rows = rows};
  }

  int rank_;
  int ranks_;
  std::size_t hidden_;
  Dimensions dimensions_;
  CollectiveBuffers buffers_;
  std::unique_ptr<Packer> packer_;
  std::unique_ptr<Links> links_;
  Swap swap_;
};

}  // namespace

std::unique_ptr<Exchange> make_collective_exchange(int rank, const Dimensions& dimensions, std::byte* buffers,
                                                   std::unique_ptr<Packer> packer, std::unique_ptr<Links> links) {
  return std::make_unique<CollectiveExchange>(rank, dimensions, buffers, std::move(packer), std::move(links));
}

}  // namespace moebius
