#include "layout/sharding.h"

#include <algorithm>
#include <bit>
#include <format>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "base/limits.h"

namespace moebius {
namespace {

int fewest_heads(const ModelSpec& model) { return std::ranges::min(model.mixers, {}, &Mixer::query_heads).query_heads; }

bool has_quantized_experts(const ModelSpec& model) {
  return std::ranges::any_of(std::views::iota(0, model.layers), [&](int layer) {
    return format_of(model, Role::kGate, layer).is_quantized() || format_of(model, Role::kDown, layer).is_quantized();
  });
}

Range cut_off(Range range, int end) { return {range.first, std::clamp(end - range.first, 0, range.count)}; }

// With its padding.
Range part_of(Axis axis, int size, const Mixer& mixer, const Sharding& sharding, int rank, Layout layout) {
  const bool tp = layout == Layout::kTp;
  const Range whole{0, size};
  const HeadSplit split(mixer, sharding.ranks);
  const auto slice = [rank](int length) { return Range{rank * length, length}; };
  const auto heads = [&](Range own, int all) {
    return tp ? Range{own.first * (size / all), own.count * (size / all)} : whole;
  };
  const Range by_query_heads = heads(split.query_heads_of(rank), mixer.query_heads);
  const Range by_kv_heads = heads(split.kv_heads_of(rank), mixer.kv_heads);
  switch (axis) {
    case Axis::kVocabulary:
      return slice(sharding.vocabulary_shard);
    // A norm across heads needs all of them. Under TP every rank projects them all: that takes about as long as one
    // more all-reduce would, and needs no exchange.
    case Axis::kQueries:
      return mixer.norms_span_heads ? whole : by_query_heads;
    case Axis::kKeys:
      return mixer.norms_span_heads ? whole : by_kv_heads;
    case Axis::kValues:
      return by_kv_heads;
    case Axis::kAttended:
    case Axis::kExpanded:
      return by_query_heads;
    case Axis::kGatesAndUps:
      return {0, 2 * sharding.expert_width};
    case Axis::kExpertChannels:
      return tp ? slice(sharding.expert_width / sharding.ranks) : Range{0, sharding.expert_width};
    case Axis::kMlpChannels:
      return sharding.mlp_intermediate_of(size, rank, layout);
    default:
      return whole;
  }
}

}  // namespace

Range Sharding::mlp_intermediate_of(int width, int rank, Layout layout) const {
  if (layout == Layout::kEp) {
    return {0, padded_mlp(width)};
  }
  const auto start = [&](int of) { return kMlpBlock * ceil_div(padded_mlp(width) / kMlpBlock * of, ranks); };
  return {start(rank), start(rank + 1) - start(rank)};
}

Sharding shard_model(const ModelSpec& model, int ranks) {
  check(ranks >= 1 && ranks <= kMaxRanks, "the back end has a supported number of ranks");
  return {
      .ranks = ranks,
      .experts = round_up(model.experts, ranks),
      .expert_width = round_up(model.expert_width, (model.exact || has_quantized_experts(model) ? kBand : 8) * ranks),
      .vocabulary_shard = round_up(ceil_div(model.vocabulary, ranks), 64),
      .hidden_slice = model.exact ? round_up(ceil_div(model.hidden, ranks), kBand) : 0,
  };
}

int most_tp_ranks(const ModelSpec& model, int limit) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::min(limit, fewest_heads(model)))));
}

void require_tp(const ModelSpec& model, int ranks) {
  if (ranks > fewest_heads(model)) {
    throw Error(
        std::format("TP cannot split {} heads among {} ranks; make --ranks, or a launcher's processes, at most {}, or "
                    "use --layout ep --no-switching",
                    fewest_heads(model), ranks, most_tp_ranks(model)));
  }
}

Share share_of(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, int rank, Layout layout) {
  const TensorKind& kind = tensor_kind(tensor.role);
  if (kind.scope == Scope::kExpert && layout == Layout::kEp && tensor.expert % sharding.ranks != rank) {
    return {.columns = {0, tensor.columns}};
  }
  const Share padded = padded_share_of(model, sharding, tensor, rank, layout);
  return {.rows = cut_off(padded.rows, tensor.rows), .columns = cut_off(padded.columns, tensor.columns)};
}

Share padded_share_of(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, int rank, Layout layout) {
  const TensorKind& kind = tensor_kind(tensor.role);
  const Mixer& mixer = model.mixer(tensor.layer);
  const int rows = kind.by_slots() ? sharding.experts : tensor.rows;
  const Range all_slices{0, sharding.ranks * sharding.hidden_slice};
  if (model.exact && kind.ends_block()) {
    return {.rows = layout == Layout::kTp ? Range{rank * sharding.hidden_slice, sharding.hidden_slice} : all_slices,
            .columns = part_of(kind.columns, tensor.columns, mixer, sharding, rank, Layout::kEp)};
  }
  if (model.exact && kind.purpose == Purpose::kBranchBias) {
    return {.rows = {0, rows}, .columns = all_slices};
  }
  return {
      .rows = part_of(tensor.transposed ? kind.columns : kind.rows, rows, mixer, sharding, rank, layout),
      .columns = part_of(tensor.transposed ? kind.rows : kind.columns, tensor.columns, mixer, sharding, rank, layout)};
}

Packing pack_share(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, Layout layout) {
  const Share share = padded_share_of(model, sharding, tensor, 0, layout);
  if (!tensor.format.is_quantized()) {
    const std::size_t element_bytes = tensor_kind(tensor.role).is_fp32() ? sizeof(float) : sizeof(Bf16);
    return {.bytes = {element_bytes * share.rows.count * share.columns.count}};
  }
  int cut = 0;
  for (int rank = 1; rank < sharding.ranks; ++rank) {
    cut = std::gcd(cut, padded_share_of(model, sharding, tensor, rank, Layout::kTp).columns.first);
  }
  return pack_matrix(tensor.format, share.rows.count, share.columns.count, cut, tensor.by_columns);
}

}  // namespace moebius
