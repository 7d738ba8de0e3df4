// Reads the keys that describe experts, their router and the dense layers among them.
#pragma once

#include <string_view>
#include <vector>

#include "model/config.h"
#include "model/spec.h"

namespace moebius {

// The rest need this to have been called.
void read_experts(const Config& config, ModelSpec& model, std::string_view count_key, std::string_view width_key);

// From n_group and topk_group, for the kind of score that the model has by now.
void read_expert_groups(const Config& config, ModelSpec& model);
// DeepSeek-V3's: sigmoids with a choice bias, groups, norm_topk_prob and routed_scaling_factor.
void read_sigmoid_routing(const Config& config, ModelSpec& model);

// So many of the usual width, which make one MLP.
void read_shared_experts(const Config& config, ModelSpec& model, std::string_view count_key);
// Qwen's.
void read_gated_shared_expert(const Config& config, ModelSpec& model);

// `has_experts` has a 0 or a 1 for each layer.
void set_dense_layers(ModelSpec& model, const std::vector<int>& has_experts);
// From mlp_layer_types, or else first_k_dense_replace.
void read_leading_dense_layers(const Config& config, ModelSpec& model);
// From mlp_only_layers and decoder_sparse_step.
void read_scattered_dense_layers(const Config& config, ModelSpec& model);

// The whole block, as DeepSeek-V3 and the families after it have it.
void read_deepseek_experts(const Config& config, ModelSpec& model);

}  // namespace moebius
