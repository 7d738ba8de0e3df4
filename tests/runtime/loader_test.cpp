// Whatever the dialect, the sizes and the layout, each rank's arena holds exactly the checkpoint's values.
#include "runtime/loader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <format>
#include <functional>
#include <random>

#include "base/packed_values.h"
#include "model/quantized/names.h"
#include "model/quantized/waiting_parts.h"
#include "random_checkpoint.h"
#include "rig.h"
#include "runtime/bucket_reader.h"
#include "runtime/device_loader.h"
#include "runtime/piece_uploader.h"
#include "runtime/startup.h"
#include "support/backends.h"
#include "support/folder_test.h"

namespace moebius {
namespace {

using Truth = std::function<float(const Tensor&, int row, int column)>;

struct StoredCase {
  Dialect::Method method;
  Format format;
  bool fused = false;
};

std::vector<StoredCase> stored_cases() {
  using Method = Dialect::Method;
  using enum Encoding;
  return {{Method::kFp8, {kFp8Block, 128}},
          {Method::kFp8, {kFp8Block, 32}, true},
          {Method::kFp8, {kFp8Tensor}, true},
          {Method::kCompressedTensors, {kFp8Block, 96}},
          {Method::kCompressedTensors, {kFp8Channel}},
          {Method::kCompressedTensors, {kInt4, 32}},
          {Method::kCompressedTensors, {kInt4Fp16}},
          {Method::kCompressedTensors, {kInt4Wide, 128}},
          {Method::kCompressedTensors, {kInt4Wide, 64}, true},
          {Method::kCompressedTensors, {kMxfp4, 32}},
          {Method::kCompressedTensors, {kNvfp4, 16}},
          {Method::kModelOpt, {kFp8Channel}, true},
          {Method::kModelOpt, {kFp8Tensor}},
          {Method::kModelOpt, {kNvfp4, 16}},
          {Method::kMxfp4, {kMxfp4, 32}, true},
          {Method::kAwq, {kInt4Wide, 128}},
          {Method::kAwq, {kInt4Fp16, 96}},
          {Method::kGptq, {kInt4Fp16, 256}},
          {Method::kGptq, {kInt4Wide, 32}},
          {Method::kGptqV2, {kInt4Wide}}};
}

// Every matrix is quantized, the head and the routers too.
ModelSpec model_in(const StoredCase& stored, int expert_width) {
  ModelSpec model = tiny_model();
  model.family = "qwen2_moe";
  model.layers = 1;
  model.hidden = 192;
  model.experts = 3;
  model.experts_per_token = 2;
  model.expert_width = expert_width;
  model.shared_width = 300;
  model.shared_gate = true;
  model.dialect = {stored.method, stored.format.encoding == Encoding::kInt4Wide};
  for (const TensorKind& kind : tensor_kinds()) {
    set_format(model, kind.role, 0, kind.is_linear() ? stored.format : Format{});
  }
  return model;
}

// A copy in a device's memory, which says that it is on another card than any rank's.
class FarSource final : public TensorSource {
 public:
  FarSource(std::unique_ptr<TensorSource> on_host, Device& device) : on_host_(std::move(on_host)) {
    std::vector<std::byte> bytes(entries().back().offset + entries().back().bytes);
    read(0, bytes);
    memory_ = device.intake().allocate(bytes.size());
    device.intake().copy(memory_.get(), bytes.data(), bytes.size());
    device.wait();
  }

  [[nodiscard]] std::string name() const override { return on_host_->name(); }
  [[nodiscard]] const std::vector<Entry>& entries() const override { return on_host_->entries(); }
  [[noreturn]] void throw_damaged(std::string_view how) const override { throw Error(std::string(how)); }
  void read(std::uint64_t offset, std::span<std::byte> target) const override { on_host_->read(offset, target); }
  [[nodiscard]] DeviceAddress on_device(std::uint64_t offset, int /*rank*/) const override {
    return {memory_.get() + offset, kMaxRanks};
  }

 private:
  std::unique_ptr<TensorSource> on_host_;
  DeviceMemory memory_;
};

class Arenas {
 public:
  Arenas(std::unique_ptr<Backend> backend, const ModelSpec& model, Layout layout, bool switching, bool gathers = false)
      : backend_(std::move(backend)),
        layout_(layout),
        deployment_(start_backend(*backend_, model,
                                  {.first_layout = layout,
                                   .switching = switching,
                                   .max_num_seqs = 8,
                                   .max_num_batched_tokens = 16,
                                   .kv_cache_tokens = 256,
                                   .gathers = gathers})) {}

  void shuffle_experts(std::mt19937 random) {
    for (int layer = 0; layer < slots_.layers(); ++layer) {
      std::ranges::shuffle(slots_[layer], random);
    }
  }

  // From the first rank's memory, with every `odd`-th tensor at an odd address, or, for some `odd`, as if from another
  // card's. Returns how many took the host's way.
  std::size_t load_on_device(const std::map<std::string, RandomArray>& arrays, int odd) {
    const std::map<std::string, std::string> torch_types{{"BF16", "bfloat16"}, {"F16", "float16"},
                                                         {"F32", "float32"},   {"F8_E4M3", "float8_e4m3fn"},
                                                         {"U8", "uint8"},      {"I32", "int32"}};
    Device& first = backend_->device(0);
    DeviceBucket bucket;
    std::vector<DeviceMemory> memory;
    std::vector<const std::byte*> addresses;
    for (const auto& [name, array] : arrays) {
      bucket.add(name, torch_types.at(array.dtype), array.shape);
      std::byte* start = memory.emplace_back(first.intake().allocate(array.bytes.size() + 1)).get();
      start += memory.size() % odd == 0 ? 1 : 0;
      first.intake().copy(start, array.bytes.data(), array.bytes.size());
      addresses.push_back(start);
    }
    first.wait();
    BucketReader reader(*backend_, deployment_.model);
    const bool is_far = odd % 3 == 0 && first.intake().card();
    const auto checkpoint = is_far ? std::make_shared<const Checkpoint>(
                                         std::make_unique<FarSource>(source_of(arrays), first), deployment_.model)
                                   : reader.read(bucket, BucketAddresses(backend_->ranks(), addresses));
    std::size_t taken = 0;
    for (int rank = 0; rank < backend_->ranks(); ++rank) {
      backend_->device(rank).bind_thread();
      taken = DeviceLoader({deployment_, backend_->device(rank), rank}).load(checkpoint->tensors(), slots_, layout_);
    }
    load(*checkpoint);
    return checkpoint->tensors().size() - taken;
  }

  // All of the ranks' arenas, but for their workspaces.
  std::vector<std::byte> bytes() {
    std::vector<std::byte> all;
    for (int rank = 0; rank < backend_->ranks(); ++rank) {
      Device& device = backend_->device(rank);
      const std::span<std::byte> part = device.arena().subspan(deployment_.memory.weights);
      all.resize(all.size() + part.size());
      device.download(&all[all.size() - part.size()], part.data(), part.size());
      device.wait();
    }
    return all;
  }

  void load(const Checkpoint& checkpoint) { load_weights(checkpoint, deployment_, slots_, layout_, *backend_, {}); }

  // As a large model's tensors are.
  void load_in_pieces(const Checkpoint& checkpoint, std::size_t most_bytes) {
    constexpr std::size_t kRoomBytes = 4 << 20;
    const HostArray<std::byte> raw(*backend_, kRoomBytes);
    PieceUploader uploader(deployment_, slots_, layout_, *backend_, kRoomBytes);
    for (const StoredTensor& stored : checkpoint.tensors()) {
      const bool has_one_scale = stored.spelling == nullptr && stored.tensor.format.encoding == Encoding::kFp8Tensor;
      for (const TensorPiece& piece : cut_into_pieces(stored, most_bytes)) {
        stored.file->read(piece.offset, {raw.data(), piece.bytes});
        uploader.start(piece, {raw.data(), piece.bytes},
                       has_one_scale ? std::optional(largest_magnitude(stored)) : std::nullopt);
        uploader.wait();
      }
    }
  }

  void expect_values(const Checkpoint& checkpoint, const Truth& truth) {
    for (int rank = 0; rank < backend_->ranks(); ++rank) {
      std::vector<std::byte> arena(deployment_.memory.kv);
      Device& device = backend_->device(rank);
      const std::size_t start = deployment_.memory.weights;
      device.download(&arena[start], &device.arena()[start], arena.size() - start);
      device.wait();
      for (const StoredTensor& stored : checkpoint.tensors()) {
        const Placement placement = place_tensor(deployment_, stored.tensor, rank, layout_);
        ASSERT_EQ(stored.tensor.format.is_quantized()
                      ? count_wrong(stored.tensor, placement.share, placement.packed(arena.data()), truth)
                      : count_wrong_values(stored.tensor, placement, &arena[placement.offsets[0]], truth),
                  0)
            << stored.name << " on rank " << rank;
      }
    }
  }

 private:
  static int count_wrong_values(const Tensor& tensor, const Placement& placement, const std::byte* held,
                                const Truth& truth) {
    const bool is_fp32 = tensor_kind(tensor.role).is_fp32();
    int wrong = 0;
    for (int row = 0; row < placement.share.rows.count; ++row) {
      for (int column = 0; column < placement.share.columns.count; ++column) {
        const float value = truth(tensor, placement.share.rows.first + row, placement.share.columns.first + column);
        const int at = (row * placement.stride) + column;
        wrong += is_fp32 ? reinterpret_cast<const float*>(held)[at] != value
                         : reinterpret_cast<const Bf16*>(held)[at] != to_bf16(value);
      }
    }
    return wrong;
  }

  // Each slice is read by itself, as it will be after a switch. Rows that pad a band must be zero.
  static int count_wrong(const Tensor& tensor, const Share& share, const Packed& packed, const Truth& truth) {
    int wrong = 0;
    for (int row = 0; row < round_up(share.rows.count, kBand); ++row) {
      for (int column = row % 3; column < share.columns.count; column += 3) {
        const int slice = column - (column % packed.row_scales.run);
        const float value = packed.row_scales.data == nullptr
                                ? load_value(packed, row, column)
                                : load_value(packed_from(packed, 0, slice), row, column - slice);
        wrong += value !=
                 (row < share.rows.count ? truth(tensor, share.rows.first + row, share.columns.first + column) : 0.0F);
      }
    }
    return wrong;
  }

  std::unique_ptr<Backend> backend_;
  Layout layout_;
  Deployment deployment_;
  ExpertSlots slots_ = first_slots(deployment_.model.layers, deployment_.sharding.experts);
};

RandomArray random_values(std::uint64_t rows, std::uint64_t columns, std::mt19937& random) {
  RandomArray array{"BF16", {rows, columns}, std::vector<std::byte>(rows * columns * sizeof(Bf16))};
  for (std::size_t i = 0; i < rows * columns; ++i) {
    const auto bits = static_cast<std::uint16_t>(i < columns ? 0 : 0x3800 + (random() & 0x83FFU) + (i % 509));
    std::memcpy(&array.bytes[i * sizeof(Bf16)], &bits, sizeof(bits));
  }
  return array;
}

// The plainest way to quantize to FP8 and back.
std::vector<float> through_fp8(const RandomArray& array, const Tensor& tensor) {
  const Encoding encoding = tensor.format.encoding;
  const int width = encoding == Encoding::kFp8Block ? tensor.format.group : tensor.columns;
  const int height = encoding == Encoding::kFp8Tensor ? tensor.rows : std::max(tensor.format.group, 1);
  const std::span values(reinterpret_cast<const Bf16*>(array.bytes.data()), array.bytes.size() / sizeof(Bf16));
  const auto cell_of = [&](int i) {
    return (i / tensor.columns / height * ceil_div(tensor.columns, width)) + (i % tensor.columns / width);
  };
  std::vector<float> largest(cell_of(static_cast<int>(values.size()) - 1) + 1);
  for (int i = 0; i < std::ssize(values); ++i) {
    largest[cell_of(i)] = std::max(largest[cell_of(i)], std::abs(to_float(values[i])));
  }
  std::vector<float> result(values.size());
  for (int i = 0; i < std::ssize(values); ++i) {
    const float scale = largest[cell_of(i)] / 448.0F;
    result[i] = scale == 0.0F ? 0.0F : from_e4m3(to_e4m3(to_float(values[i]) / scale)) * scale;
  }
  return result;
}

class Loader : public BackendTest {
 protected:
  Arenas random_arenas(const ModelSpec& model) {
    const int ranks = 1 << (random_() % 4);
    const Layout layout = random_() % 2 == 0 ? Layout::kTp : Layout::kEp;
    return {make_backend({.ranks = ranks}), model, layout, random_() % 2 == 0};
  }

  // Returns how many tensors took the host's way.
  std::size_t expect_the_hosts_bytes(const ModelSpec& model, const std::map<std::string, RandomArray>& arrays,
                                     int most_ranks) {
    const int ranks = most_ranks >> (random_() % 3);
    const Layout layout = random_() % 2 == 0 ? Layout::kTp : Layout::kEp;
    const bool gathers = ranks > 1 && random_() % 3 == 0;
    const bool switching = gathers || random_() % 2 == 0;
    std::array<std::vector<std::byte>, 2> bytes;
    std::size_t by_host = 0;
    const int odd = 1 + static_cast<int>(random_() % 9);
    for (const bool on_device : {false, true}) {
      Arenas arenas(make_backend({.ranks = std::max(ranks, 1)}), model, layout, switching, gathers);
      arenas.shuffle_experts(random_);
      if (on_device) {
        by_host = arenas.load_on_device(arrays, odd);
      } else {
        arenas.load(Checkpoint(source_of(arrays), model));
      }
      bytes.at(on_device ? 1 : 0) = arenas.bytes();
    }
    EXPECT_EQ(std::memcmp(bytes[0].data(), bytes[1].data(), bytes[0].size()), 0)
        << ranks << " ranks in " << name(layout) << (gathers ? ", gathering" : "");
    return by_host;
  }

  // Rounds each of FP32 to BF16 or FP16, or leaves it.
  void vary_types(std::map<std::string, RandomArray>& arrays) {
    for (auto& [name, array] : arrays) {
      const auto choice = random_() % 4;
      if (array.dtype != "F32" || choice == 0) {
        continue;
      }
      auto* halves = reinterpret_cast<std::uint16_t*>(array.bytes.data());
      for (std::size_t i = 0; i < array.bytes.size() / sizeof(float); ++i) {
        float value = 0.0F;
        std::memcpy(&value, &array.bytes[i * sizeof(float)], sizeof(float));
        halves[i] = choice == 1 ? to_fp16(value) : to_bf16(value).bits;
      }
      array.dtype = choice == 1 ? "F16" : "BF16";
      array.bytes.resize(array.bytes.size() / 2);
    }
  }

  std::mt19937 random_{1};
};

TEST_P(Loader, KeepsEveryPublishedValue) {
  for (const StoredCase& stored : stored_cases()) {
    for (const bool in_pieces : {false, true}) {
      const int width =
          stored.fused ? 32 * (1 + static_cast<int>(random_() % 12)) : 1 + static_cast<int>(random_() % 400);
      SCOPED_TRACE(std::format("{}, {}, width {}", name_of(stored.method), describe(stored.format), width));
      const ModelSpec model = model_in(stored, width);
      const RandomCheckpoint written(model, stored.fused, random_);
      const Checkpoint checkpoint(source_of(written.arrays), model);
      ASSERT_EQ(checkpoint.tensors().size(), written.values.size());
      Arenas arenas = random_arenas(model);
      in_pieces ? arenas.load_in_pieces(checkpoint, 1 + (random_() % 20'000)) : arenas.load(checkpoint);
      arenas.expect_values(checkpoint, std::bind_front(&RandomCheckpoint::value, &written));
    }
  }
}

// Of two layers, the second with full attention. Sizes that a family does not read are ignored.
ModelSpec model_with_slices(std::string_view family) {
  const bool is_hybrid = family.starts_with("qwen");
  return parse_model_spec(std::format(
      R"({{"model_type": "{}", "num_hidden_layers": {}, "hidden_size": 64, "vocab_size": 64, "num_experts": 2,
           "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "full_attention_interval": 2,
           "linear_num_key_heads": 2, "linear_num_value_heads": 4, "q_lora_rank": 64, "qk_nope_head_dim": 64,
           "v_head_dim": 64, "index_n_heads": 3, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1,
           "num_experts_per_tok": 1, "intermediate_size": 96, "moe_intermediate_size": 32,
           "shared_expert_intermediate_size": 32}})",
      family, is_hybrid || family == "gpt_oss" ? 2 : 1));
}

TEST_P(Loader, PartsFusedTensorsWidensSomeAndKeepsFp32) {
  std::vector<std::pair<std::string_view, StoredCase>> cases = {{"gpt_oss", stored_cases()[14]}};
  for (const char* family : {"gpt_oss", "qwen3_next", "qwen3_5_moe", "deepseek_v32"}) {
    cases.emplace_back(family, StoredCase{});
  }
  for (const int index : {0, 4, 7, 10, 12, 15, 18}) {
    cases.emplace_back(index % 2 == 0 ? "qwen3_5_moe" : "qwen3_next", stored_cases()[index]);
    cases.emplace_back(index % 2 == 0 ? "qwen3_next" : "deepseek_v32", stored_cases()[index]);
  }
  cases.emplace_back("deepseek_v32", stored_cases()[0]);
  for (const auto& [family, stored] : cases) {
    SCOPED_TRACE(std::format("{}, {}, {}", family, name_of(stored.method), describe(stored.format)));
    ModelSpec model = model_with_slices(family);
    model.dialect = {stored.method, stored.format.encoding == Encoding::kInt4Wide};
    for (const TensorKind& kind : tensor_kinds()) {
      if (kind.is_linear() && (family != "gpt_oss" || kind.scope == Scope::kExpert)) {
        set_format(model, kind.role, 0, stored.format);
      }
    }
    RandomCheckpoint written(model, false, random_);
    written.add_unquantized(model, random_);
    const Checkpoint checkpoint(source_of(written.arrays), model);
    ASSERT_EQ(checkpoint.tensors().size(), list_tensors(model).size());
    checkpoint.screen_values();
    Arenas arenas(make_backend({.ranks = 2}), model, random_() % 2 == 0 ? Layout::kTp : Layout::kEp,
                  random_() % 2 == 0);
    random_() % 2 == 0 ? arenas.load_in_pieces(checkpoint, 1 + (random_() % 40'000)) : arenas.load(checkpoint);
    arenas.expect_values(checkpoint, std::bind_front(&RandomCheckpoint::value, &written));
  }
}

TEST_P(Loader, QuantizesAlikeOnAnyRanks) {
  for (int round = 0; round < 9; ++round) {
    const Format format =
        std::array<Format, 3>{{{Encoding::kFp8Block, 128}, {Encoding::kFp8Channel}, {Encoding::kFp8Tensor}}}.at(round %
                                                                                                                3);
    ModelSpec model = model_in({Dialect::Method::kFp8, format}, 1 + static_cast<int>(random_() % 400));
    model.vocabulary = round == 2 ? 45'000 : 300;  // a head of several reads that shares one scale
    std::map<std::string, RandomArray> arrays;
    std::map<std::pair<Role, int>, std::vector<float>> expected;
    for (const Tensor& tensor : list_tensors(model)) {
      if (tensor.format.is_quantized()) {
        RandomArray& array = arrays[weight_names(model, tensor)[0].name] =
            random_values(tensor.rows, tensor.columns, random_);
        array.bytes.back() = std::byte{0x3F};  // the largest comes last
        expected[{tensor.role, tensor.expert}] = through_fp8(array, tensor);
      }
    }
    const Checkpoint checkpoint(source_of(arrays), model);
    Arenas arenas = random_arenas(model);
    round < 6 ? arenas.load(checkpoint) : arenas.load_in_pieces(checkpoint, 1 + (random_() % 60'000));
    arenas.expect_values(checkpoint, [&](const Tensor& tensor, int row, int column) {
      return expected.at({tensor.role, tensor.expert})[(row * tensor.columns) + column];
    });
  }
}

TEST_P(Loader, TheDeviceQuantizesAndPlacesToTheHostsBytes) {
  for (const int index : {0, 0, 1, 2, 3, 4, 11}) {
    const StoredCase stored = stored_cases()[index];
    const int width = stored.fused ? 32 * (1 + static_cast<int>(random_() % 7)) : 1 + static_cast<int>(random_() % 300);
    SCOPED_TRACE(std::format("{}, {}, width {}", name_of(stored.method), describe(stored.format), width));
    const ModelSpec model = model_in(stored, width);
    EXPECT_EQ(expect_the_hosts_bytes(model, RandomCheckpoint(model, stored.fused, random_).arrays, 8), 0);

    ModelSpec plain = model;
    plain.formats.clear();
    RandomCheckpoint values(plain, false, random_);
    values.add_unquantized(plain, random_);
    vary_types(values.arrays);
    std::ranges::fill(values.arrays.at("model.layers.0.self_attn.k_proj.weight").bytes, std::byte{0x80});  // tiny
    EXPECT_EQ(expect_the_hosts_bytes(index == 3 ? plain : model, values.arrays, 8), 0);
  }
}

TEST_P(Loader, TheDevicePartsFusedTensorsAndLeavesFourBitsToTheHost) {
  for (const char* family : {"gpt_oss", "qwen3_next", "qwen3_5_moe", "deepseek_v32", "qwen3_moe"}) {
    SCOPED_TRACE(family);
    const ModelSpec model = model_with_slices(family);
    RandomCheckpoint values(model, false, random_);
    values.add_unquantized(model, random_);
    vary_types(values.arrays);
    EXPECT_EQ(expect_the_hosts_bytes(model, values.arrays, 2), 0);
  }
  const ModelSpec model = model_in(stored_cases()[5], 64);
  RandomCheckpoint mixed(model, false, random_);
  const std::size_t quantized = mixed.values.size();
  mixed.add_unquantized(model, random_);
  EXPECT_EQ(expect_the_hosts_bytes(model, mixed.arrays, 2), quantized);
}

TEST_P(Loader, TheDeviceFindsAnyValueOutOfRange) {
  const ModelSpec model = model_in(stored_cases()[0], 40);
  RandomCheckpoint written(model, false, random_);
  written.add_unquantized(model, random_);
  vary_types(written.arrays);
  Arenas arenas(make_backend({.ranks = 2}), model, Layout::kTp, true);
  for (int round = 0; round < 12; ++round) {
    auto arrays = written.arrays;
    auto& [name, array] = *std::next(arrays.begin(), static_cast<int>(random_() % arrays.size()));
    const std::size_t element = array.dtype == "F32" ? 4 : (array.dtype == "F8_E4M3" ? 1 : 2);
    std::fill_n(&array.bytes[random_() % array.bytes.size() / element * element], element, std::byte{0xFF});
    EXPECT_THAT([&] { arenas.load_on_device(arrays, 5); }, fails_with("tensor " + name + " holds a NaN"));
  }
}

TEST_P(Loader, AMatrixsTensorsMayComeInAnyParts) {
  for (const StoredCase& stored : {stored_cases()[0], stored_cases()[7], stored_cases()[10], stored_cases()[18]}) {
    const ModelSpec model = model_in(stored, 96);
    const RandomCheckpoint written(model, false, random_);
    std::vector<std::map<std::string, RandomArray>> parts(4);
    for (const auto& named : written.arrays) {
      parts[random_() % parts.size()].insert(named);
    }
    Arenas arenas = random_arenas(model);
    WaitingParts waiting;
    for (const auto& part : parts) {
      if (&part == &parts.back()) {
        EXPECT_THAT([&] { waiting.finish(); }, fails_with("is missing"));
      }
      arenas.load(Checkpoint(source_of(part), model, nullptr, &waiting));
    }
    waiting.finish();
    arenas.expect_values(Checkpoint(source_of(written.arrays), model),
                         std::bind_front(&RandomCheckpoint::value, &written));
  }
}

INSTANTIATE_TEST_SUITE_P(, Loader, testing::Values(BackendKind::kCpu, BackendKind::kCuda),
                         testing::PrintToStringParamName());

TEST(QuantizedCheckpoint, NamesATensorThatIsMissingOrMisshapen) {
  std::mt19937 random(2);
  for (const StoredCase& stored : stored_cases()) {
    const ModelSpec model = model_in(stored, 64);
    const RandomCheckpoint written(model, stored.fused, random);
    for (int round = 0; round < 12; ++round) {
      auto arrays = written.arrays;
      const auto chosen = std::next(arrays.begin(), static_cast<int>(random() % arrays.size()));
      const std::string name = chosen->first;
      if (round % 3 == 0) {
        arrays.erase(chosen);
      } else if (round % 3 == 1) {
        ++chosen->second.shape[random() % chosen->second.shape.size()];
      } else {
        chosen->second.dtype = "F8_E5M2";
      }
      EXPECT_THAT([&] { Checkpoint(source_of(arrays), model); }, fails_with("tensor " + name + " "))
          << describe(stored.format);
    }
  }
}

}  // namespace
}  // namespace moebius
