#include "model/kv_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"

namespace moebius {
namespace {

struct KvScaleName {
  std::string_view name;
  Range sides;
};

// compressed-tensors' come first, then ModelOpt's and AngelSlim's, then that of old files.
constexpr auto kKvScaleNames = std::to_array<KvScaleName>({{"k_scale", {0, 1}},
                                                           {"v_scale", {1, 1}},
                                                           {"k_proj.k_scale", {0, 1}},
                                                           {"v_proj.v_scale", {1, 1}},
                                                           {"k_cache.scale", {0, 1}},
                                                           {"v_cache.scale", {1, 1}},
                                                           {"kv_scale", {0, 2}},
                                                           {"q_scale", {}},
                                                           {"q_proj.q_scale", {}},
                                                           {"q.scale", {}},
                                                           {"prob_scale", {}},
                                                           {"q_zero_point", {}},
                                                           {"k_zero_point", {}},
                                                           {"v_zero_point", {}}});

// ModelOpt has a word for the cache, AutoFP8 says "static", and compressed-tensors describes the numbers.
bool is_fp8_cache(const nlohmann::json& scheme) {
  if (scheme.is_object()) {
    return scheme.value("type", nlohmann::json()) == "float" && scheme.value("num_bits", nlohmann::json(8)) == 8;
  }
  return scheme == "FP8" || scheme == "fp8" || scheme == "static";
}

bool declares_another_cache(const nlohmann::json& file, std::initializer_list<std::string> sections) {
  return std::ranges::any_of(sections, [&](const std::string& section) {
    return std::ranges::any_of(std::array{"/kv_cache_scheme", "/kv_cache_quant_algo"}, [&](const char* key) {
      const nlohmann::json::json_pointer place(section + key);
      return file.contains(place) && !file.at(place).is_null() && !is_fp8_cache(file.at(place));
    });
  });
}

// One for all heads, or one for each.
std::vector<Bf16> read_kv_scale(const FoundEntry& found, std::uint64_t heads) {
  const std::array shapes{Shape{heads, 1, 1}, Shape{heads}, Shape{1}, Shape{}};
  const StoredArray array = found.checked(kFloatDtypes, shapes, "an FP8 KV cache's scale, if it is not one number,");
  std::vector<std::byte> bytes = array.read({0, 1});
  const std::span<const Bf16> scales = convert_to_bf16(bytes, array.dtype);
  for (const Bf16 scale : scales) {
    if (!std::isfinite(to_float(scale)) || to_float(scale) <= 0.0F) {
      throw Error(
          std::format("tensor {} holds {}, but a scale must be positive and finite; remove it, or leave out "
                      "--kv-cache-dtype",
                      array.name, to_float(scale)));
    }
  }
  return {scales.begin(), scales.end()};
}

}  // namespace

std::vector<StoredKvScale> take_kv_scales(Directory& directory, const ModelSpec& model) {
  std::vector<StoredKvScale> stored;
  for (int layer = 0; layer < model.own_layers(); ++layer) {
    // A window stays in BF16, and a latent is neither keys nor values.
    const bool uses_them = model.mixer(layer).kind == Mixer::Kind::kAttention && !model.mixer(layer).has_state();
    for (const auto& [name, sides] : kKvScaleNames) {
      const FoundEntry* found = directory.take(std::format("model.layers.{}.self_attn.{}", layer, name));
      for (int side = sides.first; uses_them && found != nullptr && side < sides.end(); ++side) {
        stored.push_back({layer, side, *found});
      }
    }
  }
  return stored;
}

bool has_foreign_kv_scales(const std::filesystem::path& folder) {
  return declares_another_cache(read_optional_json(folder / "config.json"),
                                {"/quantization_config", "/text_config/quantization_config", "/compression_config"}) ||
         declares_another_cache(read_optional_json(folder / "hf_quant_config.json"), {"", "/quantization"});
}

std::vector<Bf16> read_kv_scales(std::span<const StoredKvScale> stored, const ModelSpec& model) {
  const std::size_t heads = model.paged_mixer().kv_heads;
  std::vector<Bf16> all(model.layers * heads * 2);
  std::map<std::pair<int, int>, std::string_view> names;
  for (const auto& [layer, side, found] : stored) {
    if (const auto [first, fresh] = names.try_emplace({layer, side}, found.entry->name); !fresh) {
      throw Error(std::format("tensors {} and {} are two forms of the same scale; keep only one", first->second,
                              found.entry->name));
    }
    const std::vector<Bf16> scales = read_kv_scale(found, heads);
    for (std::size_t head = 0; head < heads; ++head) {
      all[(((layer * heads) + head) * 2) + side] = scales[head % scales.size()];
    }
  }
  return all;
}

}  // namespace moebius
