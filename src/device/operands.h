// What operations take. Every pointer is into the calling rank's arena and aligned to 16 bytes, or, for arrays of
// indices and plain structs, to their type. Activations are row-major, one row a token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/limits.h"
#include "base/logits_processors.h"
#include "base/numbers.h"
#include "base/packed_matrix.h"
#include "base/routing.h"
#include "base/sampling.h"

namespace moebius {

// A weight [rows][columns], applied as x * transpose(matrix). May be a view into a larger one.
struct Matrix {
  const Bf16* data = nullptr;  // null if it is quantized
  int rows = 0;                // 0 where a model has no such matrix
  int columns = 0;
  int stride = 0;  // elements from one row to the next
  Packed packed;   // in place of `data` and `stride`; its columns are a multiple of kBand

  [[nodiscard]] constexpr bool is_quantized() const { return packed.format.is_quantized(); }
  [[nodiscard]] constexpr const void* start() const {
    return is_quantized() ? static_cast<const void*>(packed.codes.data) : data;
  }
};

struct Norm {
  const Bf16* weight = nullptr;  // null where a model has no such norm
  float epsilon = 0.0F;
  float offset = 0.0F;  // added to each weight, in FP32
};

// The hidden state between blocks: the residual stream, and its RMSNorm, which the next block reads.
struct Hidden {
  float* residual = nullptr;  // [rows][hidden]
  Bf16* normed = nullptr;     // [rows][hidden]
  int rows = 0;               // may be 0 on an idle EP rank
};

// A block's output, left as a sum so that the operation that adds it to the residual can do the summing too.
// It lies in the back end's workspace and lasts until the next block runs.
struct Branch {
  const Bf16* terms = nullptr;            // [rows][terms_per_row][hidden]
  const std::int32_t* present = nullptr;  // [rows][terms_per_row]: a term counts unless negative; null if all do
  int terms_per_row = 1;

  // More terms, which lie elsewhere and always count: a shared expert's, or a bias. EP's combine takes none.
  const Bf16* extras = nullptr;  // a row's are [extras_per_row][hidden]
  int extras_per_row = 0;
  int extras_stride = 0;  // elements from one row's to the next's

  // This with the terms of `other`, all of which count, as its extras.
  [[nodiscard]] constexpr Branch plus(const Branch& other, int hidden) const {
    return {terms, present, terms_per_row, other.terms, other.terms_per_row, other.terms_per_row * hidden};
  }
};

// The second half of every block: residual += scale * branch, then normed = norm(residual).
struct AddNorm {
  Hidden hidden;
  Branch branch;
  float scale = 1.0F;
  Norm norm;
};

// Rows that pad a step to a graph's size have this position. They write no KV, route to no expert, and whatever
// they hold, NaN included, changes no other row.
inline constexpr std::int32_t kPadding = -1;

// Rows [first_row, first_row + rows) are consecutive tokens of one request.
struct Chunk {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
};

// A step's rows as attention sees them: first requests with one token each, then prefill chunks, each with any padding.
struct Batch {
  int rows = 0;
  int decode_rows = 0;
  int chunk_count = 0;
  // Whether a decode row may be followed by drafts: more decode rows of its request, at the next positions. All of
  // those rows then read and write one state.
  bool has_drafts = false;
  const std::int32_t* positions = nullptr;  // [rows]
  const std::int32_t* slots = nullptr;      // [rows]: the request's row of the page table
  const Chunk* chunks = nullptr;            // [chunk_count]: any padding ones, {decode_rows, 0}, then in row order

  // [rows], if the model has states. A decode row or a chunk starts from the state that its first row reads, or at
  // position 0 from none. Its last row writes a state, and so may others that end a page; the rest have -1. Only the
  // last may write the state that was read. No two rows write one state, and no other chunk or row reads it.
  const std::int32_t* read_states = nullptr;
  const std::int32_t* written_states = nullptr;

  // The host's copies, or null in a graph. A mixer may read them while it is called, to plan its work on long chunks.
  const std::int32_t* host_positions = nullptr;
  const Chunk* host_chunks = nullptr;
};

struct Router {
  Matrix weights;  // [experts][hidden]
  Routing routing;
  const float* bias = nullptr;         // [experts], added to the logits, or null
  const float* choice_bias = nullptr;  // [experts], or null
  std::int32_t* choices = nullptr;     // if given, gets the chosen experts, where they outlast the layer
};

// A row of FP8 activations is its codes, then an FP32 scale for each `run` of them, padded to whole cache lines.
constexpr int fp8_row_bytes(int columns, int run = kLongestRun) {
  return round_up(columns + (4 * ceil_div(columns, run)), 128);
}

// Tokens on their way to experts. Choices and weights lie in the back end's workspace.
struct Routed {
  const Bf16* inputs = nullptr;           // [rows][input_width(hidden)]
  const std::int32_t* experts = nullptr;  // [rows][experts_per_token]: an index into ExpertWeights, or -1 for none
  const float* weights = nullptr;         // [rows][experts_per_token]
  int rows = 0;
  bool fp8 = false;  // if so, the inputs are really rows of FP8 activations

  [[nodiscard]] constexpr int input_width(int hidden) const { return fp8 ? fp8_row_bytes(hidden) / 2 : hidden; }
};

inline constexpr float kClampedSlope = 1.702F;

// Given with a block's weights in exact mode's TP, and otherwise null. See device/exact.h.
struct Join;

// The matrices are the first expert's, and the others' follow: densely in BF16, or else by Plane::expert_stride. TP has
// a slice of every expert, EP every intermediate channel of a few. Any range of those channels is contiguous in all
// three matrices, because the down projection is transposed in BF16, and lies by columns if it is quantized.
// In exact mode it is neither, and TP has a slice of its rows.
struct ExpertWeights {
  Matrix gate;  // [width][hidden]
  Matrix up;    // as gate, and in its format
  Matrix down;  // [width][hidden] in BF16, and otherwise [hidden][width]
  int count = 0;
  int width = 0;
  // If given, it grows by the down projection's channels for each expert that has tokens, and wraps.
  std::uint32_t* expert_counter = nullptr;

  // Null if there are none. Each expert's lie a stride after the one before's, and are finite for padding channels.
  const Bf16* gate_up_bias = nullptr;  // [width][gate, up]
  int gate_up_bias_stride = 0;
  const Bf16* down_bias = nullptr;  // [hidden], added before the routing weight
  int down_bias_stride = 0;
  // If it is not 0, gates are at most this and ups within it either way, and the activation is
  // (up + 1) * gate * sigmoid(kClampedSlope * gate).
  float swiglu_limit = 0.0F;
  const Join* join = nullptr;
};

// Intermediate channels that every token takes: a dense layer's, or a shared expert's. Their number is a multiple
// of 64.
struct MlpWeights {
  Matrix gate;   // [intermediate channels][hidden]
  Matrix up;     // as gate
  Matrix down;   // [hidden][intermediate channels]
  Matrix scale;  // [1][hidden], or empty
  const Join* join = nullptr;
};

// A row's token is given, or is the one last sampled for a slot, which the host has not seen yet.
constexpr std::int32_t last_token_of(std::int32_t slot) { return -1 - slot; }

struct Embedding {
  const Bf16* shard = nullptr;           // [vocabulary_shard][hidden]; rank r has the r-th shard
  const std::int32_t* tokens = nullptr;  // [rows]: an id, or last_token_of(slot)
  const TokenId* last_tokens = nullptr;  // [slot]
  float scale = 1.0F;
};

// Where a row of logits is sampled: row `index` of rank `rank`. A negative rank marks padding.
struct Owner {
  std::int32_t rank = -1;
  std::int32_t index = 0;
};

inline constexpr TokenId kSample = -1;

// What to do with one row of logits.
struct SampleRow {
  Sampling sampling;
  // The winner is the allowed token t with the largest logit / temperature - log(-log(u)), where
  // u = random_unit(mix_seed(sampling.seed, position), t): exact sampling that small changes in logits rarely flip.
  std::int32_t position = 0;
  TokenId given = kSample;      // or the token to score instead, as for a prompt's logprobs
  std::int32_t slot = -1;       // whose last token the result becomes; negative for nobody's
  LogitsProcessors processors;  // within Samples::processor_words; none if the token is given

  // Whether its logprob can differ from the model's own.
  [[nodiscard]] constexpr bool is_processed() const {
    return sampling.processed_logprob && given == kSample &&
           (processors.any() || (sampling.temperature != 0.0F && sampling.temperature != 1.0F));
  }
};

// A rank's samples in a step. Their number changes from one replay of a graph to the next, so it is read on the device.
struct SampleBatch {
  const SampleRow* samples = nullptr;
  const std::int32_t* count = nullptr;
  int max_count = 0;
  TokenLogprob* chosen = nullptr;            // [max_count]; always a valid id, even from NaN logits
  TopTokens* top = nullptr;                  // [max_count]; written where the sample asks for them
  std::uint32_t* processor_words = nullptr;  // spoilt by the samples
  const TokenId* last_tokens = nullptr;      // [slot]
};

struct TableWrite {
  std::int32_t index = 0;
  std::int32_t value = 0;
};

// Copies block `source` of this rank to block `target` of rank `rank`.
struct BlockCopy {
  std::int32_t source = 0;
  std::int32_t rank = 0;
  std::int32_t target = 0;
};

// Part of a dummy tensor, the same however the tensor is cut up. Element (r, c) of the whole is
// dummy_value(*this, r, c); `data` gets the given rows and columns, densely, or else `packed` does.
struct DummyFill {
  Bf16* data = nullptr;
  Range rows;
  Range columns;
  std::uint64_t seed = 0;
  float center = 0.0F;
  float spread = 0.0F;  // values are uniform in center +- spread
  Packed packed;        // only around a center of 0
};

}  // namespace moebius
