#include "layout/memory_map.h"

#include <algorithm>
#include <cstdint>

#include "base/bump_allocator.h"
#include "base/limits.h"
#include "base/sampling.h"

namespace moebius {
namespace {

constexpr std::size_t kAlignment = 1024;

void map_activations(const ModelSpec& model, const Sharding& sharding, const Capacity& capacity, BumpAllocator& arena,
                     MemoryMap& map) {
  const std::size_t tp_rows = capacity.runs(Layout::kTp) ? capacity.tp_step_tokens : 0;
  const std::size_t ep_rows = capacity.runs(Layout::kEp) ? capacity.ep_step_tokens : 0;
  const std::size_t rows = std::max(tp_rows, ep_rows);
  const std::size_t kept_rows = std::min(tp_rows, ep_rows);
  map.residual = arena.reserve(rows * model.hidden * sizeof(float));
  map.normed = arena.reserve(rows * model.hidden * sizeof(Bf16));
  map.kept_residual = arena.reserve(kept_rows * model.hidden * sizeof(float));
  map.kept_normed = arena.reserve(kept_rows * model.hidden * sizeof(Bf16));

  const std::size_t own_scores = capacity.logits_rows_per_rank;
  const std::size_t all_scores = own_scores * sharding.ranks;
  const std::size_t exchanged_scores = sharding.ranks > 1 ? all_scores : 0;
  map.scored = arena.reserve(all_scores * model.hidden * sizeof(Bf16));
  map.joined = arena.reserve(ep_rows > 0 ? exchanged_scores * model.hidden * sizeof(Bf16) : 0);
  map.logit_shard = arena.reserve(exchanged_scores * sharding.vocabulary_shard * sizeof(float));
  map.logits = arena.reserve(all_scores * sharding.vocabulary_shard * sizeof(float));
  map.expert_counter = arena.reserve((1 + own_scores) * sizeof(TokenLogprob));
  map.chosen = map.expert_counter + sizeof(TokenLogprob);
  map.top = arena.reserve(own_scores * sizeof(TopTokens));
  map.routed_experts = arena.reserve(rows * capacity.routed_experts_per_row * sizeof(std::int32_t));
}

void map_attention(const ModelSpec& model, const Sharding& sharding, Layout held, BumpAllocator& layer, LayerMap& map) {
  const auto bytes = [&](Role role, bool present = true) {
    const Share share = share_of(model, sharding, describe_tensor(model, role), 0, held);
    return present ? sizeof(Bf16) * share.rows.count * share.columns.count : 0;
  };
  map.attention_norm = layer.reserve(bytes(Role::kAttentionNorm));
  map.query = layer.reserve(bytes(Role::kQuery) + bytes(Role::kKey) + bytes(Role::kValue));
  map.key = map.query + bytes(Role::kQuery);
  map.value = map.key + bytes(Role::kKey);
  map.output = layer.reserve(bytes(Role::kOutput));
  map.query_bias = layer.reserve(bytes(Role::kQueryBias, model.qkv_bias));
  map.key_bias = layer.reserve(bytes(Role::kKeyBias, model.qkv_bias));
  map.value_bias = layer.reserve(bytes(Role::kValueBias, model.qkv_bias));
  map.output_bias = layer.reserve(bytes(Role::kOutputBias, model.output_bias));
  map.query_norm = layer.reserve(bytes(Role::kQueryNorm, model.head_norms));
  map.key_norm = layer.reserve(bytes(Role::kKeyNorm, model.head_norms));
}

void map_layers(const ModelSpec& model, const Sharding& sharding, Layout held, BumpAllocator& arena, MemoryMap& map) {
  const std::size_t row_bytes = model.hidden * sizeof(Bf16);
  const auto map_mlp = [&](BumpAllocator& layer, int width) {
    const std::size_t bytes = row_bytes * sharding.mlp_intermediate(width, held);
    return MlpMap{.gate = layer.reserve(bytes), .up = layer.reserve(bytes), .down = layer.reserve(bytes)};
  };
  BumpAllocator dense(nullptr, kAlignment);
  map_attention(model, sharding, held, dense, map.layer);
  map.layer.expert_norm = dense.reserve(row_bytes);
  BumpAllocator sparse = dense;
  map.layer.dense = map_mlp(dense, model.dense_width);

  map.expert_block_bytes = expert_block_bytes(model, sharding);
  map.layer.router = sparse.reserve(model.experts * row_bytes);
  map.layer.experts = sparse.reserve(3 * map.expert_block_bytes * sharding.experts);
  map.layer.shared = map_mlp(sparse, model.shared_width);
  map.layer.shared_scale = sparse.reserve(model.shared_width > 0 ? row_bytes : 0);

  for (int layer = 0; layer < model.layers; ++layer) {
    map.layers.push_back(arena.reserve((model.has_experts(layer) ? sparse : dense).used_bytes()));
  }
}

}  // namespace

MemoryMap map_memory(const ModelSpec& model, const Sharding& sharding, const Capacity& capacity,
                     const Reserved& reserved) {
  MemoryMap map;
  BumpAllocator arena(nullptr, kAlignment);
  arena.reserve(reserved.workspace_bytes);
  map.plan = arena.reserve(reserved.plan_bytes);
  map_activations(model, sharding, capacity, arena, map);

  const std::size_t tables = capacity.switches() ? 2 : 1;
  map.last_tokens = arena.reserve(capacity.slots * sizeof(TokenId));
  map.page_tables = arena.reserve(tables * capacity.slots * capacity.pages_per_slot() * sizeof(std::int32_t));

  const std::size_t row_bytes = model.hidden * sizeof(Bf16);
  map.weights = arena.used_bytes();
  map.rope_frequencies = arena.reserve(model.head_size / 2 * sizeof(float));
  map.embedding = arena.reserve(sharding.vocabulary_shard * row_bytes);
  map.head = model.tied_embeddings ? map.embedding : arena.reserve(sharding.vocabulary_shard * row_bytes);
  map.final_norm = arena.reserve(row_bytes);
  map_layers(model, sharding, held_layout(capacity), arena, map);

  map.kv_block_bytes = sizeof(Bf16) * 2 * kPageTokens * model.head_size;
  map.kv_layer_bytes = std::max(map.kv_block_bytes * capacity.tp_pages * sharding.tp_kv_heads,
                                map.kv_block_bytes * capacity.ep_pages * model.kv_heads);
  map.kv = arena.reserve((model.layers + (capacity.switches() ? 1 : 0)) * map.kv_layer_bytes);
  map.total_bytes = arena.used_bytes();
  return map;
}

}  // namespace moebius
