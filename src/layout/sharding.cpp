#include "layout/sharding.h"

#include <algorithm>
#include <format>
#include <numeric>
#include <ranges>
#include <string>

#include "base/error.h"
#include "base/limits.h"

namespace moebius {
namespace {

bool heads_split(const ModelSpec& model, int ranks) {
  return model.query_heads % ranks == 0 && (model.kv_heads % ranks == 0 || ranks % model.kv_heads == 0);
}

bool has_quantized_experts(const ModelSpec& model) {
  return std::ranges::any_of(std::views::iota(0, model.layers), [&](int layer) {
    return format_of(model, Role::kGate, layer).is_quantized() || format_of(model, Role::kDown, layer).is_quantized();
  });
}

Range cut_off(Range range, int end) { return {range.first, std::clamp(end - range.first, 0, range.count)}; }

// With its padding.
Range part_of(Axis axis, int size, const ModelSpec& model, const Sharding& sharding, int rank, Layout layout) {
  const bool tp = layout == Layout::kTp;
  const Range whole{0, size};
  const auto slice = [rank](int length) { return Range{rank * length, length}; };
  const auto heads = [&](Range own) {
    return tp ? Range{own.first * model.head_size, own.count * model.head_size} : whole;
  };
  // A norm across heads needs all of them. Under TP every rank projects them all: that takes about as long as one
  // more all-reduce would, and needs no exchange.
  const auto normed_heads = [&](Range own) { return model.norms_span_heads ? whole : heads(own); };
  switch (axis) {
    case Axis::kVocabulary:
      return slice(sharding.vocabulary_shard);
    case Axis::kQueries:
      return normed_heads(sharding.query_heads_of(rank));
    case Axis::kKeys:
      return normed_heads(sharding.kv_heads_of(rank));
    case Axis::kValues:
      return heads(sharding.kv_heads_of(rank));
    case Axis::kAttended:
      return heads(sharding.query_heads_of(rank));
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
      .expert_width = round_up(model.expert_width, (has_quantized_experts(model) ? kBand : 8) * ranks),
      .vocabulary_shard = round_up(ceil_div(model.vocabulary, ranks), 64),
      .tp_query_heads = model.query_heads / ranks,
      .tp_kv_heads = std::max(1, model.kv_heads / ranks),
      .kv_replicas = std::max(1, ranks / model.kv_heads),
  };
}

int most_tp_ranks(const ModelSpec& model, int limit) {
  int ranks = 1;
  while (2 * ranks <= limit && heads_split(model, 2 * ranks)) {
    ranks *= 2;
  }
  return ranks;
}

void require_tp(const ModelSpec& model, int ranks) {
  if (heads_split(model, ranks)) {
    return;
  }
  std::string working = "1";
  for (int count = 2; count <= std::max(ranks, kMaxLocalRanks); count *= 2) {
    if (heads_split(model, count)) {
      working += std::format(" or {}", count);
    }
  }
  throw Error(
      std::format("TP cannot split {} query heads and {} KV heads among {} ranks; make --ranks, or a launcher's "
                  "processes, {}, or use --layout ep --no-switching",
                  model.query_heads, model.kv_heads, ranks, working));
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
  return {
      .rows = part_of(tensor.transposed ? kind.columns : kind.rows, tensor.rows, model, sharding, rank, layout),
      .columns = part_of(tensor.transposed ? kind.rows : kind.columns, tensor.columns, model, sharding, rank, layout)};
}

Packing pack_share(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor, Layout layout) {
  const Share share = padded_share_of(model, sharding, tensor, 0, layout);
  if (!tensor.format.is_quantized()) {
    return {.bytes = {sizeof(Bf16) * share.rows.count * share.columns.count}};
  }
  int cut = 0;
  for (int rank = 1; rank < sharding.ranks; ++rank) {
    cut = std::gcd(cut, padded_share_of(model, sharding, tensor, rank, Layout::kTp).columns.first);
  }
  return pack_matrix(tensor.format, share.rows.count, share.columns.count, cut, tensor_kind(tensor.role).by_columns());
}

}  // namespace moebius
