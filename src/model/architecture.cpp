#include "model/architecture.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "model/quantized/names.h"

namespace moebius {

std::vector<std::pair<std::string, std::string>> architecture_of(const ModelSpec& model) {
  std::vector<std::pair<std::string, std::string>> facts;
  const auto add = [&](std::string_view name, const auto& value) {
    facts.emplace_back(name, std::format("{}", value));
  };
  const Mixer& mixer = model.paged_mixer();
  add("model_type", model.family);
  add("num_hidden_layers", model.layers);
  add("hidden_size", model.hidden);
  add("vocab_size", model.vocabulary);
  add("num_attention_heads", mixer.query_heads);
  add("num_key_value_heads", mixer.kv_heads);
  add("head_dim", mixer.head_size);
  add("attention_bias", mixer.qkv_bias);
  add("rope_theta", mixer.rope.base);
  add("rope_scaling's factor", mixer.rope.scaling.factor);
  add("RoPE's frequencies", nlohmann::json(rope_frequencies(mixer.rope)).dump());
  add("num_experts", model.experts);
  add("num_experts_per_tok", model.experts_per_token);
  add("an expert's width", model.expert_width);
  add("norm_topk_prob", model.routing.renormalize);
  add("shared_expert_intermediate_size", model.shared_width);
  add("the dense layers", nlohmann::json(model.dense_layers).dump());
  add("a dense layer's width", model.dense_width);
  add("rms_norm_eps", model.norm_epsilon);
  add("tie_word_embeddings", model.tied_embeddings);
  add("embedding_multiplier", model.embedding_scale);
  add("the attention's scale", mixer.scale);
  add("residual_multiplier", model.branch_scale);
  add("logits_scaling", 1.0F / model.logit_scale);
  return facts;
}

void require_same_architecture(const ModelSpec& given, const ModelSpec& served) {
  const auto theirs = architecture_of(given);
  const auto ours = architecture_of(served);
  if (const auto [their, our] = std::ranges::mismatch(theirs, ours); their != theirs.end()) {
    throw Error(std::format("its config.json makes {} {}, and the running model's is {}; restart to change that",
                            their->first, their->second, our->second));
  }
  if (given.dialect.method != Dialect::Method::kNone && given.dialect.method != served.dialect.method) {
    throw Error(std::format("its quant_method is {}, and the running model's is {}; restart to change that",
                            name_of(given.dialect.method), name_of(served.dialect.method)));
  }
  // Groups of two sizes can have scales of one shape. Any other difference shows in the tensors.
  for (std::size_t i = 0; i < std::min(given.formats.size(), served.formats.size()); ++i) {
    const Format& their = given.formats[i];
    const Format& our = served.formats[i];
    if (their.is_quantized() && our.is_quantized() && their.group != our.group) {
      throw Error(std::format("it has {} where the running model has {}; restart to change that", describe(their),
                              describe(our)));
    }
  }
}

}  // namespace moebius
