#include <algorithm>

#include "model/family.h"

namespace moebius::families {
namespace {

// 0 for a layer with an indexer, and 1 for one that shares the last choice.
std::vector<int> read_indexer_sharing(const Config& config, const ModelSpec& model) {
  const bool is_listed = config.has("indexer_types");
  const std::string_view key = is_listed ? "indexer_types" : "index_topk_pattern";
  std::vector<int> shares = read_layer_list(config, model, key, {"full", "shared", "F", "S"}, [&](int layer) {
    const int past = std::max(layer + 1 - config.count("index_skip_topk_offset", kMaxLayers), 0);
    return past % std::max(config.count("index_topk_freq", kMaxLayers), 1) != 0;
  });
  std::ranges::for_each(shares, [](int& word) { word %= 2; });
  config.expect(shares[0] == 0, config.has(key) ? key : "index_skip_topk_offset", "such that layer 0 has an indexer");
  return shares;
}

}  // namespace

Family glm_moe_dsa() {
  Family family{.architectures = {"GlmMoeDsaForCausalLM"}, .has_own_code = true};
  family.defaults = R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 2048,
                        "qk_nope_head_dim": 192, "v_head_dim": 256, "index_topk": 2048, "index_n_heads": 32,
                        "index_topk_freq": 1, "index_skip_topk_offset": 2, "n_shared_experts": 1,
                        "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
                        "first_k_dense_replace": 3})";
  family.synonyms = {{"num_local_experts", "n_routed_experts", "num_experts"}};
  family.read = [](const Config& config, ModelSpec& model) {
    const Mixer full = read_sparse_latent(config, model, /*interleaved_indexer=*/true);
    Mixer shared = full;
    shared.indexer.heads = 0;
    assign_mixers(model, read_indexer_sharing(config, model), {full, shared});
    read_deepseek_experts(config, model);
  };
  family.mtp = Family::Mtp::kFurtherLayer;
  return family;
}

}  // namespace moebius::families
