#include "cli/bench/machine/papers_model.h"

#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace moebius {

ReportJson papers_config(const std::string& overrides) {
  ReportJson config{{"model_type", "qwen3_moe"},
                    {"num_hidden_layers", 94},
                    {"hidden_size", 4096},
                    {"num_attention_heads", 64},
                    {"num_key_value_heads", 4},
                    {"head_dim", 128},
                    {"num_experts", 128},
                    {"num_experts_per_tok", 8},
                    {"moe_intermediate_size", 1536},
                    {"norm_topk_prob", true},
                    {"vocab_size", 151936},
                    {"rope_theta", 5e6},
                    {"max_position_embeddings", 262144}};
  parse_model_spec(config.dump(), overrides);
  if (!overrides.empty()) {
    config.merge_patch(ReportJson::parse(overrides));
  }
  return config;
}

DummyCheckpoint::DummyCheckpoint(const ReportJson& config) {
  std::string name = std::filesystem::temp_directory_path() / "moebius-XXXXXX";
  if (mkdtemp(name.data()) == nullptr || !(std::ofstream(name + "/config.json") << config << std::flush)) {
    throw Error("cannot write to " + name + "; set TMPDIR to a folder that can be written");
  }
  folder_ = name;
}

DummyCheckpoint::~DummyCheckpoint() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

LaunchOptions DummyCheckpoint::launch(LaunchOptions options) const {
  options.model = folder_;
  options.hf_overrides.clear();
  options.dummy_weights = true;
  return options;
}

}  // namespace moebius
