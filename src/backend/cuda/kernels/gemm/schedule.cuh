// Which tiles each block of the Hopper GEMM works on, and when.
//
// Neighbouring tiles read the same weights or tokens, but L2 remembers only the last few microseconds of a busy card:
// blocks that drift further apart than that each go to memory, and stay apart. Experts' tiles are uneven, so a block
// claims the next one in order as it starts on the last. A linear's are equal, so its blocks keep in step.
//
// The two blocks of a cluster work on one tile: both need its weights, and each takes half of its tokens.
#pragma once

#include "backend/cuda/kernels/cluster.cuh"
#include "backend/cuda/kernels/gemm/gemm.cuh"

namespace moebius::cuda {

inline constexpr int kSlab = 64;  // weight rows, and also the depth of a step in BF16

struct alignas(16) Work {
  TokenTile tile;  // of no tokens after the block's last
  int first_feature;
  int split;
  Range steps;
};

// A ring of up to two tiles' Work, then one of the claims that the first block passes to the second.
inline constexpr int kWorkRingBytes = 2 * (sizeof(Work) + 16);
inline constexpr int kRelayedClaims = 4;
inline constexpr int kScheduleBytes = kWorkRingBytes + (kRelayedClaims * (sizeof(int) + 16));

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A tile's weights are slabs one below another. Those of gate-up are gate and up by turns.
template <GemmKind kKind>
__device__ StackedRow slab_start(const Gemm& gemm, const Work& work, int slab) {
  if constexpr (kKind == GemmKind::kGateUp) {
    return {slab % 2, work.first_feature + (slab / 2 * kSlab)};
  }
  const int row = work.first_feature + (slab * kSlab);
  return kKind == GemmKind::kLinear ? find_feature(gemm, row) : StackedRow{0, row};
}

template <GemmKind kKind, int kFeatures, bool kClustered, int kStepDepth = kSlab>
class Schedule {
  static constexpr bool kLinear = kKind == GemmKind::kLinear;
  static constexpr int kSweep = kLinear ? 16 : 1;  // token tiles that go through the features together
  static constexpr int kAhead = kKind == GemmKind::kGateUp ? 1 : 2;  // down's tiles can be shorter than its ring
  static constexpr int kBlocks = kClustered ? 2 : 1;                 // on one tile
  using Relay = Ring<kRelayedClaims>;

 public:
  __device__ static void init(SharedAddress memory, int reading_warps) {
    Ring<kAhead>{memory}.init(1, reading_warps);
    if constexpr (kClustered) {
      Relay{memory + kWorkRingBytes}.init(1, 1);
    }
  }

  __device__ Schedule(const Gemm& gemm, int tile_tokens, SharedAddress memory)
      : gemm_(gemm), tile_tokens_(tile_tokens), ring_{memory} {}

  // For one thread, after await_inputs(): hands out all of the block's tiles but the first.
  __device__ void lead() {
    const int count = token_tiles() * columns();
    Relay relay{ring_.barriers + kWorkRingBytes};
    for (int index = blockIdx.x / kBlocks; index < count; ring_.advance(), relay.advance()) {
      ring_.await_drained();
      index = (gridDim.x / kBlocks) + (kLinear ? index : claim(count, relay));
      *slot() = index < count ? work_at(index) : Work{};
      ring_.filled(ring_.stage).arrive();
    }
  }

  // For a whole warp, or with kAlone its only thread.
  template <bool kAlone = false, typename Visit>
  __device__ void for_each(Visit visit) {
    const auto shared = [](int value) { return kAlone ? value : uniform(value); };
    if (blockIdx.x / kBlocks >= shared(token_tiles()) * columns()) {
      return;
    }
    for (Work work = work_at(blockIdx.x / kBlocks); (work.tile.count = shared(work.tile.count)) > 0; ring_.advance()) {
      work.first_feature = shared(work.first_feature);
      work.steps = {shared(work.steps.first), shared(work.steps.count)};
      visit(kClustered ? half_of(work) : work);
      ring_.await_filled();
      work = *slot();
      if constexpr (kAlone) {
        ring_.drained(ring_.stage).arrive();
      } else {
        __syncwarp();
        ring_.drain(ring_.stage);
      }
    }
  }

  // For one thread of a linear, after await_inputs() and before each tile: waits a little for the other blocks.
  __device__ void keep_in_step(int round) const {
    constexpr int kMaxPolls = 32;
    const int whole_rounds = token_tiles() * columns() / gridDim.x;
    if (round == 0 || round >= whole_rounds || gemm_.early) {  // an earlier GEMM may still have the counter
      return;
    }
    const unsigned arrivals = round * gridDim.x;
    unsigned seen = atomicInc(gemm_.counter, ((whole_rounds - 1) * gridDim.x) - 1) + 1;
    for (int poll = 0; poll < kMaxPolls && seen != 0 && seen < arrivals; ++poll) {
      seen = *static_cast<volatile unsigned*>(gemm_.counter);
    }
  }

 private:
  __device__ int token_tiles() const {
    return kLinear ? ceil_div(gemm_.rows, tile_tokens_) : gemm_.groups.totals->tiles;
  }
  __device__ int splits() const { return kLinear ? gemm_.splits : 1; }
  __device__ int columns() const { return ceil_div(gemm_.features, kFeatures) * splits(); }
  __device__ Work* slot() const { return shared_pointer<Work>(ring_.barriers + Ring<kAhead>::kBytes) + ring_.stage; }

  // Every block's last claim fails, so there are as many as tiles, and the counter is left at zero.
  //
  // The first block claims for both. It cannot finish a tile that the second has not begun, so it is never a lap of the
  // relay ahead. Only these two threads synchronise: an arrival at the other block's barrier would not wait for a
  // warp's reads.
  __device__ int claim(int count, const Relay& relay) const {
    static_assert(kRelayedClaims > kAhead + 1);
    const SharedAddress place = relay.barriers + Relay::kBytes + (relay.stage * sizeof(int));
    if (kClustered && cluster_rank() == 1) {
      relay.await_filled();
      return *shared_pointer<int>(place);
    }
    const int claimed = atomicInc(gemm_.counter, count - 1);
    if constexpr (kClustered) {
      send_to_cluster_block(1, place, claimed, relay.filled(relay.stage));
    }
    return claimed;
  }

  // A block with no tokens left must still fetch and drain, so it repeats the last one, and writes the same bits.
  __device__ static Work half_of(Work work) {
    const int whole = work.tile.count;
    const int first_half = min(round_up(ceil_div(whole, 2), 16), whole);
    work.tile.count = cluster_rank() == 0 ? first_half : max(whole - first_half, 1);
    work.tile.first += cluster_rank() * (whole - work.tile.count);
    return work;
  }

  __device__ Work work_at(int index) const {
    const int sweep_start = index / (kSweep * columns()) * kSweep;
    const int sweep = kLinear ? min(kSweep, token_tiles() - sweep_start) : 1;
    const int within = index - (sweep_start * columns());
    const int column = within / sweep;
    const int split = column % splits();
    return {token_tile<kKind>(gemm_, sweep_start + (within % sweep), tile_tokens_), column / splits() * kFeatures,
            split, steps_of_split(gemm_.depth, splits(), split, kStepDepth)};
  }

  const Gemm& gemm_;
  int tile_tokens_;
  Ring<kAhead> ring_;
};

#endif

}  // namespace moebius::cuda
