// Headers written by hand, to damage them at will. tests/e2e reads every form that transformers writes.
#include "model/checkpoint.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <functional>
#include <limits>
#include <map>
#include <set>
#include <string>

#include "base/error.h"
#include "model/safetensors.h"

namespace moebius {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::string_view kConfig = R"({
  "model_type": "granitemoe", "num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 10, "num_attention_heads": 1,
  "num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 3, "tie_word_embeddings": true,
  "eos_token_id": 4})";
constexpr int kSpacing = 8192;  // each tensor starts at a multiple of this

std::string entry(const std::string& shape, int first, int bytes, const std::string& dtype = "BF16") {
  return R"({"dtype": ")" + dtype + R"(", "shape": )" + shape + R"(, "data_offsets": [)" + std::to_string(first) +
         ", " + std::to_string(first + bytes) + "]}";
}

class CheckpointTest : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void write(const std::string& name, std::string_view bytes) const { std::ofstream(folder_ / name) << bytes; }

  // Returns the offset of the data.
  std::uint64_t write_tensors(const std::string& name = "model.safetensors") const {
    std::string header = R"({"__metadata__": {"format": "pt"})";
    for (const auto& [tensor, text] : entries_) {
      header.append(", \"").append(tensor).append("\": ").append(text);
    }
    header += "}";
    const std::uint64_t length = header.size();
    write(name, std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(12 * kSpacing, '\0'));
    return 8 + length;
  }

  void spoil(std::uint64_t offset) const {
    std::fstream(folder_ / "model.safetensors").seekp(static_cast<std::streamoff>(offset)).put('?');
  }

  template <typename T>
  void put(std::uint64_t offset, T value) const {
    std::fstream(folder_ / "model.safetensors")
        .seekp(static_cast<std::streamoff>(offset))
        .write(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  // The tensors of model.safetensors, as a trainer would send them.
  [[nodiscard]] std::unique_ptr<TensorSource> sent() const {
    return std::make_unique<SafetensorsFile>(folder_ / "model.safetensors");
  }

  void expect_refusal(const std::string& message) const {
    EXPECT_THAT([&] { Checkpoint(folder_, model_); }, ThrowsMessage<Error>(HasSubstr(message))) << message;
  }

  std::filesystem::path folder_ = testing::TempDir() + "moebius-checkpoint-" + std::to_string(::getpid());
  ModelSpec model_ = parse_model_spec(kConfig);
  std::map<std::string, std::string> entries_ = {
      {"model.norm.weight", entry("[64]", 0, 128)},
      {"model.layers.0.block_sparse_moe.input_linear.weight", entry("[2, 6, 64]", kSpacing, 3072, "F32")},
      {"model.layers.0.block_sparse_moe.output_linear.weight", entry("[2, 64, 3]", 2 * kSpacing, 768)},
      {"model.layers.0.block_sparse_moe.router.layer.weight", entry("[2, 64]", 3 * kSpacing, 256)},
      {"model.layers.0.input_layernorm.weight", entry("[64]", 4 * kSpacing, 128)},
      {"model.layers.0.post_attention_layernorm.weight", entry("[64]", 5 * kSpacing, 128)},
      {"model.layers.0.self_attn.q_proj.weight", entry("[64, 64]", 6 * kSpacing, 8192)},
      {"model.layers.0.self_attn.k_proj.weight", entry("[64, 64]", 7 * kSpacing, 8192)},
      {"model.layers.0.self_attn.v_proj.weight", entry("[64, 64]", 8 * kSpacing, 8192)},
      {"model.layers.0.self_attn.o_proj.weight", entry("[64, 64]", 9 * kSpacing, 8192)},
      {"model.embed_tokens.weight", entry("[10, 64]", 10 * kSpacing, 1280)},
      {"visual.position_ids", entry("[1]", 11 * kSpacing, 8, "I64")},
  };
};

TEST_F(CheckpointTest, FindsEachExpertInsideFusedTensors) {
  const std::uint64_t data = write_tensors();
  const Checkpoint checkpoint(folder_, model_);
  ASSERT_EQ(checkpoint.tensors().size(), list_tensors(model_).size());
  std::map<Role, std::uint64_t> offsets;
  for (const StoredTensor& stored : checkpoint.tensors()) {
    EXPECT_EQ(stored.transposed, stored.tensor.role == Role::kDown);
    if (stored.tensor.expert == 1) {
      offsets[stored.tensor.role] = stored.offset - data;
    }
  }
  EXPECT_EQ(offsets[Role::kGate], kSpacing + (6 * 64 * 4));
  EXPECT_EQ(offsets[Role::kUp], kSpacing + (9 * 64 * 4));
  EXPECT_EQ(offsets[Role::kDown], (2 * kSpacing) + (64 * 3 * 2));
}

TEST_F(CheckpointTest, DistrustsEveryFieldOfAnEntry) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {entry("[65]", 0, 130), "model.norm.weight has shape [65], but the config implies [64]"},
      {entry("[64]", 0, 64), "has 64 bytes where its shape needs 128"},
      {entry("[64]", 0, 64, "F8_E4M3"), "dtype F8_E4M3"},
      {entry("[-64]", 0, 128), "malformed"},
      {entry("[64]", -128, 128), "malformed"},
      {entry("[64]", 128, -128), "malformed"},
      {entry("[64]", kSpacing - 2, 128), "overlap"},
      {entry("[64]", 12 * kSpacing, 128), "cut short"},
      {R"({"dtype": "BF16", "shape": [64], "data_offsets": [0, 18446744073709551615]})", "cut short"},
      {R"({"dtype": "BF16", "shape": [64], "data_offsets": [0]})", "malformed"},
      {R"({"shape": [64], "data_offsets": [0, 128]})", "malformed"},
      {"7", "malformed"},
      {"}", "its header is not valid JSON"},
  };
  for (const auto& [text, message] : cases) {
    entries_["model.norm.weight"] = text;
    write_tensors();
    expect_refusal(message);
  }
}

TEST_F(CheckpointTest, NamesEverySpellingOfAMissingTensor) {
  entries_.erase("model.layers.0.block_sparse_moe.output_linear.weight");
  write_tensors();
  expect_refusal("output_linear.weight or model.layers.0.block_sparse_moe.experts.down_proj");
}

TEST_F(CheckpointTest, RefusesEveryTensorThatItDoesNotKnow) {
  for (const std::string name :
       {"model.layers.0.self_attn.q_proj.bias", "lm_head.bias", "model.norm.bias", "score.weight", "model.layers.",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight", "model.layers.1.input_layernorm.weight",
        "model.layers.-1.x", "model.layers.99999999999.x", "model.layers.0.self_attn.sinks", "model.layers.0.visual.x",
        "model.layers.0.eh_proj.weight", "model.layers.0.self_attn.q_proj.weight_scale",
        "model.embed_tokens.inv_freq"}) {
    entries_[name] = entry("[1]", 128, 2);
    write_tensors();
    expect_refusal("the model has no tensor " + name + ";");
    EXPECT_THAT([&] { Checkpoint(sent(), model_); }, ThrowsMessage<Error>(HasSubstr(name)));
    entries_.erase(name);
  }
  entries_[R"(a\nb)"] = entry("[1]", 128, 2);
  entries_["c"] = entry("[1]", 130, 2);
  write_tensors();
  expect_refusal("no tensor a?b (nor 1 more");
}

TEST_F(CheckpointTest, SkipsKnownExtras) {
  int offset = 128;
  for (const char* name :
       {"model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.cos_cached", "mtp.fc.weight",
        "model.vision_tower.patch.weight", "v_head.summary.bias", "model.layers.1.eh_proj.weight",
        "model.layers.1.input_layernorm.weight", "model.layers.0.self_attn.o_proj._extra_state"}) {
    entries_[name] = entry("[1]", offset += 2, 2);
  }
  write_tensors();
  EXPECT_EQ(Checkpoint(folder_, model_).tensors().size(), list_tensors(model_).size());
  EXPECT_EQ(Checkpoint(sent(), model_).tensors().size(), list_tensors(model_).size());
}

TEST_F(CheckpointTest, TakesKvScalesOnlyIfTheyAreForAnFp8Cache) {
  entries_["model.layers.0.self_attn.k_scale"] = entry("[1]", 128, 2);
  entries_["model.layers.0.self_attn.k_zero_point"] = entry("[1]", 130, 1, "I8");
  write_tensors();
  const auto count_with = [&](const std::string& file, const std::string& section, const std::string& setting) {
    write(file, "{\"" + section + "\": {" + setting + "}}");
    return Checkpoint(folder_, model_).kv_scales().size();
  };
  for (const auto& [scheme, count] : {std::pair(R"({"type": "int", "num_bits": 8})", 0U),
                                      {R"({"type": "float", "num_bits": 4})", 0U},
                                      {R"({"num_bits": 8})", 0U},
                                      {R"("NVFP4")", 0U},
                                      {R"({"type": "float", "num_bits": 8})", 1U},
                                      {R"("static")", 1U},
                                      {"null", 1U}}) {
    EXPECT_EQ(count_with("config.json", "quantization_config", std::string(R"("kv_cache_scheme": )") + scheme), count)
        << scheme;
  }
  EXPECT_EQ(count_with("hf_quant_config.json", "quantization", R"("kv_cache_quant_algo": "FP8")"), 1U);
  EXPECT_EQ(count_with("hf_quant_config.json", "quantization", R"("kv_cache_quant_algo": "INT8")"), 0U);
}

TEST_F(CheckpointTest, SkipsOnlyTheLayersThatAnOverrideCuts) {
  std::string deeper(kConfig);
  deeper.replace(deeper.find(": 1,"), 4, ": 3,");
  model_ = parse_model_spec(deeper, R"({"num_hidden_layers": 1})");
  entries_["model.layers.2.input_layernorm.weight"] = entry("[1]", 128, 2);
  write_tensors();
  EXPECT_NO_THROW(Checkpoint(folder_, model_));
  entries_["model.layers.3.input_layernorm.weight"] = entry("[1]", 130, 2);
  write_tensors();
  expect_refusal("model.layers.3.input_layernorm.weight; make num_hidden_layers");
}

TEST_F(CheckpointTest, RefusesTwoFormsOfOneTensor) {
  entries_["model.layers.0.block_sparse_moe.router.weight"] = entry("[2, 64]", 128, 256);
  write_tensors();
  expect_refusal("router.layer.weight and model.layers.0.block_sparse_moe.router.weight are two forms");
}

TEST_F(CheckpointTest, ATiedHeadMustEqualTheEmbeddingEverywhere) {
  entries_["lm_head.weight"] = entry("[10, 64]", 128, 2560, "F32");
  write_tensors();
  EXPECT_NO_THROW(Checkpoint(folder_, model_));
  EXPECT_NO_THROW(Checkpoint(sent(), model_));
  for (const int element : {0, 320, 639}) {
    put(write_tensors() + 128 + (element * sizeof(float)), 0.5F);
    expect_refusal(R"({"tie_word_embeddings": false})");
    EXPECT_THAT([&] { Checkpoint(sent(), model_); }, ThrowsMessage<Error>(HasSubstr("lm_head.weight differs")));
  }
}

TEST_F(CheckpointTest, ATiedHeadAloneStandsForTheEmbeddingOnlyInAFolder) {
  entries_["lm_head.weight"] = entries_.extract("model.embed_tokens.weight").mapped();
  write_tensors();
  EXPECT_EQ(Checkpoint(folder_, model_).tensors().back().name, "lm_head.weight");
  EXPECT_THAT([&] { Checkpoint(sent(), model_); }, ThrowsMessage<Error>(HasSubstr("lm_head.weight alone")));
}

TEST_F(CheckpointTest, ATiedHeadIsComparedAcrossParts) {
  const auto send = [&](const std::string& name, float last, TiedHead& tied) {
    entries_ = {{name, entry("[10, 64]", 0, 2560, "F32")}};
    put(write_tensors() + 2556, last);
    return Checkpoint(sent(), model_, &tied).tensors().size();
  };
  TiedHead tied;
  EXPECT_EQ(send("lm_head.weight", 1.0F, tied), 0);
  EXPECT_THROW(tied.finish(), Error);
  EXPECT_EQ(send("model.embed_tokens.weight", 1.0F, tied), 1);
  EXPECT_NO_THROW(tied.finish());
  EXPECT_THROW(send("lm_head.weight", 2.0F, tied), Error);
}

TEST_F(CheckpointTest, ScreeningNamesATensorThatIsNotFiniteAsBf16) {
  for (const float value :
       {std::nanf(""), -std::numeric_limits<float>::infinity(), std::numeric_limits<float>::max()}) {
    put(write_tensors() + kSpacing + 3068, value);
    EXPECT_THAT([&] { Checkpoint(folder_, model_).screen_values(); },
                ThrowsMessage<Error>(HasSubstr("input_linear.weight holds a NaN or an infinity")));
  }
  put(write_tensors() + kSpacing, 3e38F);
  EXPECT_NO_THROW(Checkpoint(folder_, model_).screen_values());
}

TEST_F(CheckpointTest, NoticesEveryChangeToItsFiles) {
  const std::filesystem::path file = folder_ / "model.safetensors";
  const std::vector<std::function<void()>> changes = {
      [&] { write_tensors(); },
      [&] { spoil(9000); },
      [&] {
        const auto time = std::filesystem::last_write_time(file);
        spoil(9000);
        std::filesystem::last_write_time(file, time);
      },
      [&] { std::filesystem::resize_file(file, 9000); },
      [&] {
        write_tensors("new");
        std::filesystem::rename(folder_ / "new", file);
      },
      [&] { std::filesystem::remove(file); },
      [&] { write_tensors("model-00001-of-00001.safetensors"); },
  };
  for (const auto& change : changes) {
    write_tensors();
    const Checkpoint checkpoint(folder_, model_);
    EXPECT_NO_THROW(checkpoint.verify_unchanged());
    change();
    EXPECT_THAT([&] { checkpoint.verify_unchanged(); }, ThrowsMessage<Error>(HasSubstr("model.safetensors")));
  }
}

TEST_F(CheckpointTest, NoticesAnIndexThatNamesOtherShards) {
  write_tensors("a");
  write("model.safetensors.index.json", R"({"weight_map": {"x": "a"}})");
  const Checkpoint checkpoint(folder_, model_);
  write("model.safetensors.index.json", R"({"weight_map": {"x": "b"}})");
  EXPECT_THAT([&] { checkpoint.verify_unchanged(); }, ThrowsMessage<Error>(HasSubstr("has other shards")));
}

TEST_F(CheckpointTest, RefusesOtherWeightsInTheFolder) {
  write_tensors("model-00001-of-00001.safetensors");
  write("model.safetensors.index.json", R"({"weight_map": {"x": "model-00001-of-00001.safetensors"}})");
  for (const char* harmless : {"consolidated.safetensors", "optimizer.pt", "pytorch_model-00001-of-00002.bin"}) {
    write(harmless, "");
  }
  EXPECT_NO_THROW(Checkpoint(folder_, model_));
  for (const std::string name : {"adapter_model.safetensors", "adapter_model.bin", "adapter_config.json",
                                 "model-00001-of-00002.safetensors", "model.safetensors"}) {
    write(name, "");
    expect_refusal(name);
    std::filesystem::remove(folder_ / name);
  }
}

TEST_F(CheckpointTest, AnAdapterAloneIsNamedAsOne) {
  write("adapter_config.json", "{}");
  EXPECT_THAT([&] { read_model_spec(folder_); }, ThrowsMessage<Error>(HasSubstr("belongs to an adapter")));
}

TEST_F(CheckpointTest, EveryTensorCountsInTheFingerprint) {
  write_tensors();
  const Checkpoint checkpoint(folder_, model_);
  std::set<std::string> fingerprints = {checkpoint.fingerprint()};
  for (const StoredTensor& stored : checkpoint.tensors()) {
    spoil(stored.offset + (element_bytes(stored.dtype) * stored.tensor.rows * stored.tensor.columns / 2) - 1);
    EXPECT_TRUE(fingerprints.insert(checkpoint.fingerprint()).second);
  }
}

TEST_F(CheckpointTest, RefusesWhatIsNotSafetensors) {
  expect_refusal("has neither model.safetensors nor");
  write("model.safetensors", "");
  expect_refusal("cut short");
  write("model.safetensors", std::string(100, '\xFF'));
  expect_refusal("does not start with a whole safetensors header");
}

TEST_F(CheckpointTest, ReadsOnlyShardsInsideTheFolder) {
  const auto index = [&](const std::string& map) {
    write("model.safetensors.index.json", R"({"weight_map": )" + map + "}");
  };
  write_tensors("a");
  index(R"({"x": "a", "y": "a"})");
  EXPECT_NO_THROW(Checkpoint(folder_, model_));
  for (const std::string name : {R"("../a")", R"("b/../../a")", R"("/a")", R"("")", R"(".")", R"("a\u0000b")", "1"}) {
    index(R"({"x": )" + name + "}");
    expect_refusal("not a file in the model's folder");
  }
  index("[]");
  expect_refusal("no weight_map");
  index(R"({"x": "a", "y": "b"})");
  expect_refusal("cannot open");
  write_tensors("b");
  expect_refusal("is also in");
}

TEST_F(CheckpointTest, TheSpecComesFromTheFoldersConfig) {
  EXPECT_THAT([&] { read_model_spec(folder_); }, ThrowsMessage<Error>(HasSubstr("config.json is missing")));
  write("config.json", kConfig);
  EXPECT_THAT(read_model_spec(folder_).end_tokens, ElementsAre(4));
}

TEST(RequireFinite, AgreesWithTheStandardLibraryOnEveryValue) {
  for (std::uint32_t bits = 0; bits <= 0xFFFFU; ++bits) {
    std::vector<Bf16> values(37, to_bf16(-3e38F));
    const Bf16 value = values[bits % values.size()] = {static_cast<std::uint16_t>(bits)};
    if (std::isfinite(to_float(value))) {
      ASSERT_NO_THROW(require_finite({}, values)) << bits;
    } else {
      ASSERT_THROW(require_finite({}, values), Error) << bits;
    }
  }
}

TEST(ConvertToBf16, WidensFp16) {
  std::vector<std::uint16_t> halves = {0x3C00, 0xC100, 0x0001, 0x7BFF, 0xFC00, 0x7E00};
  const auto values = convert_to_bf16(std::as_writable_bytes(std::span(halves)), Dtype::kFp16);
  EXPECT_EQ(to_float(values[0]), 1.0F);
  EXPECT_EQ(to_float(values[1]), -2.5F);
  EXPECT_EQ(to_float(values[2]), 0x1p-24F);
  EXPECT_EQ(to_float(values[3]), 65536.0F);
  EXPECT_EQ(to_float(values[4]), -std::numeric_limits<float>::infinity());
  EXPECT_TRUE(std::isnan(to_float(values[5])));
}

TEST(ConvertToBf16, RoundsFp32InPlace) {
  std::vector<float> floats;
  std::vector<Bf16> expected(1000);
  for (int i = 0; i < std::ssize(expected); ++i) {
    expected[i] = to_bf16(floats.emplace_back(0.37F * i));
  }
  const auto values = convert_to_bf16(std::as_writable_bytes(std::span(floats)), Dtype::kFp32);
  EXPECT_EQ(std::vector(values.begin(), values.end()), expected);
}

}  // namespace
}  // namespace moebius
