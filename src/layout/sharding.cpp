#include "layout/sharding.h"

#include <algorithm>
#include <format>
#include <string>

#include "base/error.h"
#include "base/limits.h"

namespace moebius {
namespace {

bool heads_split(const ModelSpec& model, int ranks) {
  return model.query_heads % ranks == 0 && (model.kv_heads % ranks == 0 || ranks % model.kv_heads == 0);
}

Range cut_off(Range range, int end) { return {range.first, std::clamp(end - range.first, 0, range.count)}; }

// Slice `index` of those `size` long, without what lies past `end`.
Range slice(int index, int size, int end) { return cut_off({index * size, size}, end); }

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
      .expert_width = round_up(model.expert_width, 8 * ranks),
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
  Share share{.rows = {0, tensor.rows}, .columns = {0, tensor.columns}};
  const bool tp = layout == Layout::kTp;
  const auto split_heads = [&](Range& whole, Range heads) {
    if (tp) {
      whole = {heads.first * model.head_size, heads.count * model.head_size};
    }
  };
  // A norm across heads needs all of them. Under TP every rank projects them all: that takes about as long as one
  // more all-reduce would, and needs no exchange.
  const auto split_normed_heads = [&](Range& whole, Range heads) {
    if (!model.norms_span_heads) {
      split_heads(whole, heads);
    }
  };
  const auto split_intermediate = [&](Range& whole) {
    whole = cut_off(sharding.mlp_intermediate_of(whole.count, rank, layout), whole.count);
  };
  switch (tensor.role) {
    case Role::kEmbedding:
    case Role::kHead:
      share.rows = slice(rank, sharding.vocabulary_shard, tensor.rows);
      break;
    case Role::kQuery:
      split_normed_heads(share.rows, sharding.query_heads_of(rank));
      break;
    case Role::kKey:
      split_normed_heads(share.rows, sharding.kv_heads_of(rank));
      break;
    case Role::kValue:
      split_heads(share.rows, sharding.kv_heads_of(rank));
      break;
    case Role::kQueryBias:
      split_normed_heads(share.columns, sharding.query_heads_of(rank));
      break;
    case Role::kKeyBias:
      split_normed_heads(share.columns, sharding.kv_heads_of(rank));
      break;
    case Role::kValueBias:
      split_heads(share.columns, sharding.kv_heads_of(rank));
      break;
    case Role::kOutput:
      split_heads(share.columns, sharding.query_heads_of(rank));
      break;
    case Role::kGate:
    case Role::kUp:
    case Role::kDown:
      if (tp) {
        share.rows = slice(rank, sharding.expert_width / sharding.ranks, tensor.rows);
      } else if (tensor.expert % sharding.ranks != rank) {
        share.rows = {};
      }
      break;
    case Role::kMlpGate:
    case Role::kMlpUp:
      split_intermediate(share.rows);
      break;
    case Role::kMlpDown:
      split_intermediate(share.columns);
      break;
    default:  // norms, routers and the output's bias are whole everywhere
      break;
  }
  return share;
}

}  // namespace moebius
