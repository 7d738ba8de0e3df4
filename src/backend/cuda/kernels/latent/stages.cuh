// The shared memory of Hopper's absorbed attention: a ring of stages of tokens, and what its warpgroups tell each
// other.
#pragma once

#include "backend/cuda/kernels/latent/problem.cuh"
#include "backend/cuda/kernels/latent/tokens.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace moebius::cuda::latent::wide {

// A stage is a tile of eight latents for each warp that fetches, and then one tile of all the turned keys. Once those
// are scored, the weights take their place, unswizzled.
inline constexpr int kStageTokens = 48;  // the scores of 64 would not fit in registers beside the queries
inline constexpr int kOctets = kStageTokens / 8;
inline constexpr int kOctetBytes = 8 * kLatentSize * 2;
inline constexpr int kStageRopeKeys = kStageTokens * kLatentSize * 2;
inline constexpr int kStageSize = kStageTokens * kAbsorbedSize * 2;
inline constexpr int kEightWeightLines = 8 * kStageTokens * 2;
inline constexpr int kStageOverhead = 1;
inline constexpr int kStageScaleBytes = kStageTokens * 4;  // no copy is smaller than a pair

// What a fetching warp seldom needs, and so keeps in shared memory.
struct FetchNotes {
  Walk<kStageOverhead> walk;
  int slot;
  int chooser;  // the row, if it sees only the tokens that it chose, or else -1
};

inline constexpr int kLines = kMostBlockLines;
inline constexpr int kStages = 4;

// Where the outputs go after a piece's last turn.
struct alignas(16) Ending {
  Bf16* outputs;
  int lines;
  unsigned turn;
};

// After the stages come the queries' turned parts, and for each stage its lines' factors, its Ending and its barriers.
inline constexpr int kRopeQueries = kStages * kStageSize;
inline constexpr int kFactors = kRopeQueries + (kLines * kLatentRopeSize * 2);
inline constexpr int kEndings = kFactors + (kStages * kLines * 4);
inline constexpr int kBarriers = kEndings + (kStages * sizeof(Ending));
inline constexpr int kScales = kBarriers + (kStages * 24);  // of the two stages that may be waiting to be widened
inline constexpr int kNotes = kScales + (2 * kStageScaleBytes);
inline constexpr int kSharedBytes = kNotes + (8 * sizeof(FetchNotes));
static_assert(kSharedBytes + kSharedSlack + 256 <= 227 * 1024);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Read anew each time. Else the compiler works out every address before the loop, and has no registers for them.
__device__ inline int fresh_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread >= 0);
  return thread;
}
__device__ inline int fresh_lane() { return fresh_thread() % 32; }

// The stage of a block's `turn`th tokens. It is filled, then scored, then drained.
struct Stage {
  unsigned turn;

  __device__ int index() const { return turn % kStages; }
  __device__ SharedAddress tokens() const { return shared_base() + (index() * kStageSize); }
  __device__ Barrier filled() const { return {shared_base() + kBarriers + (index() * 24)}; }
  __device__ Barrier scored() const { return {filled().address + 8}; }
  __device__ Barrier drained() const { return {filled().address + 16}; }
  __device__ SharedAddress scales() const { return shared_base() + kScales + (turn % 2 * kStageScaleBytes); }
  __device__ int lap() const { return turn / kStages % 2; }
  __device__ Ending& ending() const { return shared_pointer<Ending>(shared_base() + kEndings)[index()]; }
  // By which the outputs of the lane's upper and lower line are multiplied before this stage's are added.
  __device__ float2& factors() const {
    return shared_pointer<float2>(shared_base() + kFactors)[(index() * kLines / 2) + (fresh_thread() % kWarpgroup / 4)];
  }
};

__device__ inline bool has_passed(Barrier barrier, int parity) {
  int done;
  asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(done)
               : "r"(barrier.address), "r"(parity)
               : "memory");
  return done != 0;
}

// Without a branch, which may not come between a batch's products.
__device__ inline void arrive_if(bool condition, Barrier barrier) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared.b64 _, [%0];\n}" ::"r"(barrier.address),
      "r"(int{condition})
      : "memory");
}

__device__ inline int upper_line() { return (fresh_thread() / 32 % 4 * 16) + (fresh_lane() / 4); }

// As describe(), for a stage's latents, in which eight rows have all their slabs together.
__device__ inline std::uint64_t describe_latents(SharedAddress start) {
  return describe(start, 8 * 128) + (std::uint64_t{(kOctetBytes - 1024) / 16} << 32U);
}

#endif

}  // namespace moebius::cuda::latent::wide
