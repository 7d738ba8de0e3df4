// Attention for rows of one token, with their norms, RoPE and KV write.
//
// The pages of every row are laid end to end and cut into equal stretches, so the card is evenly loaded by one long
// request or thousands of uneven ones, from the same graph. A block takes one KV head of a stretch, and its neighbours
// the other heads, which lie beside it in memory. Its warps take turns at the pages, each with a ring of its own. A row
// that spans stretches is merged by a second kernel.
#include <algorithm>

#include "backend/cuda/kernels/decode_pages.cuh"

namespace moebius::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kHeadOverheadPages = 4;  // what starting and finishing a head costs
constexpr int kMinStretchPages = kWarps;

template <int kHead, typename Pages>
struct Shared {
  static constexpr int kStages = Pages::kStages;
  static constexpr int kPageBytes = kv_block_bytes(Pages::kFormat, kHead);
  static constexpr int kRingBytes = kStages * kPageBytes;  // a warp's; afterwards its outputs and their statistics
  static constexpr int kOutputStride = kHead + 8;
  static constexpr int kQueries = kWarps * kRingBytes;
  static constexpr int kNewToken = kQueries + (kMaxHeadGroup * kHead * 2);
  static constexpr int kBytes = kNewToken + sizeof(typename Pages::Token) + kSharedSlack;
  static_assert(kMaxHeadGroup * kOutputStride * 4 <= kRingBytes);
};

__device__ int pages_up_to(int position) { return position == kPadding ? 0 : (position / kPageTokens) + 1; }
__device__ int head_length(int position) {
  return position == kPadding ? 0 : pages_up_to(position) + kHeadOverheadPages;
}

struct Stretch {
  int length;  // of every one
  int row;     // in which this block's begins; past the last if it is empty
  int row_start;
};

__device__ Stretch find_stretch(const Attention& attention, int index, int count) {
  __shared__ int2 found;
  const Batch& batch = attention.batch;
  const auto row_length = [&](int row) { return head_length(batch.positions[row]); };
  const int rows_a_thread = ceil_div(batch.decode_rows, kThreads);
  int row = threadIdx.x * rows_a_thread;
  int mine = 0;
  for (int i = row; i < min(row + rows_a_thread, batch.decode_rows); ++i) {
    mine += row_length(i);
  }
  if (threadIdx.x == 0) {
    found = {batch.decode_rows, 0};
  }
  const Scan scan = scan_block(mine);
  const int length = max(kMinStretchPages, ceil_div(scan.total, count));
  const int begin = index * length;
  if (int start = scan.before; start <= begin && begin < start + mine) {
    for (; start + row_length(row) <= begin; ++row) {
      start += row_length(row);
    }
    found = {row, start};
  }
  __syncthreads();
  return {length, found.x, found.y};
}

// Some pages of one row's KV head.
template <int kHead, typename Pages>
class Piece {
  using S = Shared<kHead, Pages>;
  static constexpr int kStages = S::kStages;
  static constexpr int kVectors = kHead / 8;
  static constexpr int kAtOnce = kThreads / kVectors;

 public:
  __device__ Piece(const Attention& attention, int row, int position, int kv_head, Range pages)
      : attention_(attention), row_(row), position_(position), kv_head_(kv_head), pages_(pages) {}

  __device__ void attend() {
    const int first = pages_.first + warp_index();
    int ahead[kStages + 1];
#pragma unroll
    for (int i = 0; i <= kStages; ++i) {
      ahead[i] = look_up(first + (i * kWarps));
    }
    const int last_page = table_[position_ / kPageTokens];
    const Rope<kHead> rope(attention_, position_);
    const typename Pages::Writer writer(attention_, head_at(line_at(0)));
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      fetch(first + (stage * kWarps), ahead[stage], stage);
    }
    await_inputs();
    prepare_token(rope, writer, last_page);
    __syncthreads();

    Pages flash;
    flash.load_queries(base_ + S::kQueries, new_token(), group_);
    int next_page = ahead[kStages];
    for (int index = first, stage = 0; index < pages_.end(); index += kWarps, stage = (stage + 1) % kStages) {
      const SharedAddress tile = ring_ + (stage * S::kPageBytes);
      const int last = position_ - (index * kPageTokens);
      await_copies<kStages - 1>();
      __syncwarp();
      if (last < kPageTokens) {
        Pages::insert(new_token(), tile, last);
      }
      __syncwarp();
      flash.attend(tile, attention_.scale_log2, last);
      __syncwarp();
      fetch(index + (kStages * kWarps), next_page, stage);
      next_page = look_up(index + ((kStages + 1) * kWarps));
    }
    flash.share(shared_pointer<float>(ring_), S::kOutputStride, group_);
    __syncthreads();
  }

  // Joins the warps' results, into the outputs or, if `partial` is not negative, into that.
  __device__ void write(const DecodePartials& partials, int partial) const {
    for (int i = threadIdx.x; i < group_ * kVectors; i += kThreads) {
      const int head = i / kVectors;
      const auto line = [&](int warp) {
        return shared_pointer<float>(base_ + (warp * S::kRingBytes)) + (head * S::kOutputStride);
      };
      float highest = -INFINITY;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        highest = fmaxf(highest, line(warp)[kHead]);
      }
      Floats total;
      float sum = 0.0F;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float weight = fast_exp2(line(warp)[kHead] - highest);
        total.add(Floats::load(line(warp), i % kVectors), weight);
        sum += weight * line(warp)[kHead + 1];
      }
      Floats output;
      output.add(total, __frcp_rn(sum));
      if (partial < 0) {
        store_vector(row_of(attention_.outputs, row_, attention_.query_heads * kHead) + (kv_head_ * group_ * kHead), i,
                     output.packed());
      } else {
        output.store(partials.outputs + (partial * kMaxHeadGroup * kHead), i);
        if (i % kVectors == 0) {
          partials.log_sums[(partial * kMaxHeadGroup) + head] = highest + __log2f(sum);
        }
      }
    }
    __syncthreads();
  }

 private:
  __device__ int look_up(int index) const { return index < pages_.end() ? table_[index] : 0; }

  __device__ void fetch(int index, int page, int stage) const {
    if (index < pages_.end()) {
      Pages::fetch(cached_block<kHead, Pages::kFormat>(attention_, page, kv_head_), ring_ + (stage * S::kPageBytes),
                   position_ - (index * kPageTokens));
    }
    commit_copies();
  }

  __device__ Pages::Token& new_token() const { return *shared_pointer<typename Pages::Token>(base_ + S::kNewToken); }

  // The block takes the token's heads in rounds, as lines: its key, its value, and then its queries.
  __device__ static int line_at(int round) { return (round * kAtOnce) + static_cast<int>(threadIdx.x / kVectors); }
  __device__ int head_at(int line) const {
    return line < 2 ? attention_.query_heads + (line * attention_.kv_heads) + kv_head_
                    : (kv_head_ * group_) + min(line - 2, group_ - 1);
  }

  // Brings them to shared memory; the piece with the token's page also caches it.
  __device__ void prepare_token(const Rope<kHead>& rope, const Pages::Writer& writer, int last_page) const {
    constexpr int kRounds = ceil_div(kMaxHeadGroup + 2, kAtOnce);
    uint4 raw[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      raw[round] = load_vector(projected_head<kHead>(attention_, row_, head_at(line_at(round))), rope.vector());
    }
#pragma unroll
    for (int round = 0; round < kRounds && round * kAtOnce < group_ + 2; ++round) {
      const int line = line_at(round);
      const auto part = writer.turn(rope, raw[round], head_at(line), round == 0 && warp_index() == 0);
      if (line < 2) {
        writer.keep(part, line, new_token());
        if (pages_.end() == pages_up_to(position_)) {
          writer.cache(attention_, part, last_page, position_, head_at(line));
        }
      } else if (line - 2 < group_) {
        *shared_pointer<uint4>(base_ + S::kQueries + tile_offset<kMaxHeadGroup>(line - 2, rope.vector())) =
            writer.query(part, line - 2, new_token());
      }
    }
  }

  const Attention& attention_;
  int row_;
  int position_;
  int kv_head_;
  Range pages_;
  const int group_ = attention_.query_heads / attention_.kv_heads;
  const std::int32_t* table_ = pages_of_row(attention_, row_);
  const SharedAddress base_ = shared_base();
  const SharedAddress ring_ = base_ + (warp_index() * S::kRingBytes);
};

// Everything before the QKV projection has finished when this starts, so split_heads may be written without waiting.
template <int kHead, typename Pages>
__global__ __launch_bounds__(kThreads, kDecodeBlocksPerMultiprocessor) void decode_kernel(
    const __grid_constant__ Attention attention, const DecodePartials partials) {
  release_next_kernel();
  const int kv_head = blockIdx.x;
  const int index = blockIdx.y;
  const int block = (index * gridDim.x) + kv_head;
  const Stretch stretch = find_stretch(attention, index, gridDim.y);
  const int begin = index * stretch.length;
  const int end = begin + stretch.length;
  SplitHead split;

  for (int row = stretch.row, start = stretch.row_start; row < attention.batch.decode_rows && start < end; ++row) {
    const int position = attention.batch.positions[row];
    const int pages = pages_up_to(position);
    const int first = max(begin - start, 0);
    if (const Range mine{first, min(end - start, pages) - first}; mine.count > 0) {
      Piece<kHead, Pages> piece(attention, row, position, kv_head, mine);
      piece.attend();
      piece.write(partials, mine.count == pages ? -1 : (2 * block) + (first == 0 ? 1 : 0));
      if (mine.end() < pages) {
        const int first_stretch = start / stretch.length;
        split = {row, first_stretch, ((start + pages - 1) / stretch.length) - first_stretch + 1};
      }
    }
    start += head_length(position);
  }
  if (threadIdx.x == 0) {
    partials.split_heads[block] = split;
  }
  if (block == 0) {
    await_inputs();
  }
}

// The parts of a split head are shared out to `lanes` neighbouring lanes for every four of its group's numbers, and
// those threads to the first `lanes` of the blocks that it runs past the end of. So many parts take no longer than few.
__global__ void merge_kernel(const __grid_constant__ Attention attention, const DecodePartials partials, int quads) {
  constexpr int kAtOnce = 4;
  release_next_kernel();
  const auto block_of = [](int stretch) {
    return (stretch * static_cast<int>(gridDim.x)) + static_cast<int>(blockIdx.x);
  };
  const int head_shift = attention.head_size == 64 ? 4 : 5;
  await_inputs();
  const SplitHead split = partials.split_heads[block_of(blockIdx.y)];
  const int lane_shift = min(32 - __clz((split.parts - 1) / kAtOnce), 5);
  const int lanes = 1 << lane_shift;
  const int slice = blockIdx.y - split.first_stretch;
  if (split.parts == 0 || slice >= lanes) {
    return;
  }
  const int thread = (slice * blockDim.x) + threadIdx.x;
  const int quad = min(thread >> lane_shift, quads - 1);
  float4 total{};
  float highest = -1e30F;
  float sum = 0.0F;
  for (int first = thread % lanes; first < split.parts; first += kAtOnce * lanes) {
    float4 outputs[kAtOnce];
    float log_sums[kAtOnce];
    float top = highest;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int part = min(first + (i * lanes), split.parts - 1);
      const int line = ((2 * block_of(split.first_stretch + part)) + (part == 0 ? 1 : 0)) * kMaxHeadGroup;
      outputs[i] = reinterpret_cast<const float4*>(partials.outputs)[(line << head_shift) + quad];
      log_sums[i] = partials.log_sums[line + (quad >> head_shift)];
      top = fmaxf(top, log_sums[i]);
    }
    const float decay = fast_exp2(highest - top);
    total = {total.x * decay, total.y * decay, total.z * decay, total.w * decay};
    sum *= decay;
    highest = top;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = first + (i * lanes) < split.parts ? fast_exp2(log_sums[i] - top) : 0.0F;
      total = {total.x + (outputs[i].x * weight), total.y + (outputs[i].y * weight), total.z + (outputs[i].z * weight),
               total.w + (outputs[i].w * weight)};
      sum += weight;
    }
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
    const float top = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
    const float decay = fast_exp2(highest - top);
    const auto join = [&](float mine) { return (mine * decay) + __shfl_xor_sync(kAllLanes, mine * decay, distance); };
    total = {join(total.x), join(total.y), join(total.z), join(total.w)};
    sum = join(sum);
    highest = top;
  }
  if (thread == quad << lane_shift) {
    const float scale = __frcp_rn(sum);
    Bf16* target = row_of(attention.outputs, (split.row * attention.kv_heads) + blockIdx.x, quads * 4);
    reinterpret_cast<uint2*>(target)[quad] = {pack_pair(total.x * scale, total.y * scale),
                                              pack_pair(total.z * scale, total.w * scale)};
  }
}

template <int kHead, typename Pages>
void run(Queue& queue, dim3 blocks, const Attention& attention, const DecodePartials& partials) {
  launch<decode_kernel<kHead, Pages>>(queue, {blocks, kThreads, Shared<kHead, Pages>::kBytes}, attention, partials);
}

}  // namespace

void attend_decode(Queue& queue, const Attention& attention, const DecodePartials& partials) {
  // With few rows, more stretches would only mean more parts to merge. Older cards have no room for more blocks.
  const int rows = attention.batch.decode_rows;
  // A block has fewer bytes of FP8 in flight, so it needs company sooner.
  const int enough = attention.kv.format == KvFormat::kFp8 ? queue.multiprocessors() / 2 : 2 * queue.multiprocessors();
  const bool many = queue.hopper() && rows * attention.kv_heads > enough;
  const int per_multiprocessor = many ? kDecodeBlocksPerMultiprocessor : 2;
  const dim3 blocks(attention.kv_heads,
                    rows == 0 ? 0 : std::max(per_multiprocessor * queue.multiprocessors() / attention.kv_heads, 1));
  specialize(attention, [&]<int kHead, KvFormat kFormat>() {
    if constexpr (kFormat == KvFormat::kBf16) {
      run<kHead, Bf16Pages<kHead>>(queue, blocks, attention, partials);
    } else if (attention.query_heads <= 8 * attention.kv_heads) {
      run<kHead, Fp8Pages<kHead, 1>>(queue, blocks, attention, partials);
    } else {
      run<kHead, Fp8Pages<kHead, 2>>(queue, blocks, attention, partials);
    }
  });
  const int quads = attention.query_heads / attention.kv_heads * attention.head_size / 4;
  launch<merge_kernel>(queue, {blocks, round_up(quads, 32)}, attention, partials, quads);
}

}  // namespace moebius::cuda
