#include "bench/roofline.h"

#include <algorithm>
#include <initializer_list>

#include "layout/sharding.h"

namespace moebius {
namespace {

// A tensor in an operation: how many times over it is read, and by how many rows it is multiplied.
struct Use {
  Role role;
  double copies;
  double rows;
};

double products_seconds(const ModelSpec& model, int layer, const Ceilings& ceilings, std::initializer_list<Use> uses) {
  double bytes = 0.0;
  double flops = 0.0;
  for (const Use& use : uses) {
    const Tensor tensor = describe_tensor(model, use.role, layer);
    const double weights = 1.0 * tensor.rows * tensor.columns;
    bytes += weights == 0.0 ? 0.0 : use.copies * weights * bytes_per_weight(tensor.format, tensor.columns);
    flops += 2.0 * use.rows * weights / (tensor.format.fp8_inputs ? ceilings.fp8_speedup : 1.0);
  }
  return std::max(bytes / ceilings.read_bytes_per_second, flops / ceilings.flops_per_second);
}

}  // namespace

double roofline_seconds(const ModelSpec& model, int ranks, Layout layout, const StepWork& work,
                        const Ceilings& ceilings) {
  const bool tp = layout == Layout::kTp;
  const double busy_ranks = tp ? ranks : std::min(ranks, work.requests);
  const double copies = tp ? 1.0 : busy_ranks;  // of what EP does not divide
  const double kv_copies = tp ? shard_model(model, ranks).kv_replicas : 1.0;
  const double tokens = 1.0 * work.requests * work.new_tokens;
  const double pairs = tokens * model.experts_per_token;
  const double experts = work.experts_used * model.layers / std::max(model.expert_layers({0, model.layers}), 1);

  const double token_bytes = 1.0 * model.kv_heads * kv_block_bytes(work.kv_format, model.head_size) / kPageTokens;
  const double kv_bytes = kv_copies * token_bytes * work.requests * (work.cached_tokens + work.new_tokens);
  const double attention_flops =
      4.0 * model.query_heads * model.head_size * tokens * (work.cached_tokens + (work.new_tokens / 2.0));
  double seconds =
      model.layers * std::max(kv_bytes / ceilings.read_bytes_per_second, attention_flops / ceilings.flops_per_second);

  for (int layer = 0; layer < model.layers; ++layer) {
    const auto add = [&](std::initializer_list<Use> uses) {
      seconds += products_seconds(model, layer, ceilings, uses);
    };
    add({{Role::kQuery, copies, tokens},
         {Role::kKey, copies * kv_copies, tokens},
         {Role::kValue, copies * kv_copies, tokens}});
    add({{Role::kOutput, copies, tokens}});
    add({{Role::kMlpGate, copies, tokens}, {Role::kMlpUp, copies, tokens}, {Role::kMlpDown, copies, tokens}});
    if (model.has_experts(layer)) {
      add({{Role::kRouter, busy_ranks, tokens}});
      add({{Role::kGate, experts, pairs}, {Role::kUp, experts, pairs}, {Role::kDown, experts, pairs}});
    }
  }
  return seconds + products_seconds(model, 0, ceilings, {{Role::kHead, 1.0, 1.0 * work.requests}});
}

}  // namespace moebius
