// New weights for tiny_model(), and ways to give them to an engine and to see whether it has them.
#pragma once

#include <cstring>
#include <format>
#include <numeric>

#include "base/error.h"
#include "client.h"

namespace moebius {

// Random FP32 weights for tiny_model(), under their checkpoint names: those whose names hold `part`.
class RandomWeights final : public TensorSource {
 public:
  explicit RandomWeights(std::uint64_t seed, std::string_view part = "", bool readable = true)
      : seed_(seed), part_(part), readable_(readable) {
    add("model.embed_tokens.weight", {500, 128});
    add("lm_head.weight", {500, 128});
    add("model.norm.weight", {128});
    for (int layer = 0; layer < 3; ++layer) {
      const std::string start = std::format("model.layers.{}.", layer);
      add(start + "input_layernorm.weight", {128});
      add(start + "post_attention_layernorm.weight", {128});
      add(start + "self_attn.q_proj.weight", {256, 128});
      add(start + "self_attn.k_proj.weight", {128, 128});
      add(start + "self_attn.v_proj.weight", {128, 128});
      add(start + "self_attn.o_proj.weight", {128, 256});
      add(start + "self_attn.q_norm.weight", {64});
      add(start + "self_attn.k_norm.weight", {64});
      add(start + "mlp.gate.weight", {8, 128});
      add(start + "mlp.experts.gate_up_proj", {8, 128, 128});
      add(start + "mlp.experts.down_proj", {8, 128, 64});
    }
  }

  [[nodiscard]] std::string name() const override { return "the test's weights"; }
  [[nodiscard]] const std::vector<Entry>& entries() const override { return entries_; }
  [[noreturn]] void throw_damaged(std::string_view how) const override { throw Error(std::string(how)); }

  void read(std::uint64_t offset, std::span<std::byte> target) const override {
    if (!readable_) {
      throw Error("the disk went away");
    }
    for (std::size_t at = 0; at < target.size(); at += sizeof(float)) {
      const float value = random_unit(seed_, offset + at) - 0.5F;
      std::memcpy(&target[at], &value, sizeof(value));
    }
  }

 private:
  void add(const std::string& name, const std::vector<std::uint64_t>& shape) {
    const std::uint64_t bytes = std::reduce(shape.begin(), shape.end(), sizeof(float), std::multiplies());
    if (name.find(part_) != std::string::npos) {
      entries_.push_back({name, "F32", shape, bytes_, bytes});
    }
    bytes_ += bytes;
  }

  std::uint64_t seed_;
  std::string part_;
  bool readable_;
  std::vector<Entry> entries_;
  std::uint64_t bytes_ = 0;
};

template <typename... Arguments>
std::shared_ptr<const Checkpoint> random_bucket(Arguments... arguments) {
  return std::make_shared<Checkpoint>(std::make_unique<RandomWeights>(arguments...), tiny_model());
}

// Calls engine.method(arguments..., done). The future holds the refusal, or an empty string.
template <typename Method, typename... Arguments>
std::future<std::string> ask(Engine& engine, Method method, Arguments... arguments) {
  auto promise = std::make_shared<std::promise<std::string>>();
  auto future = promise->get_future();
  (engine.*method)(std::move(arguments)...,
                   [promise](const std::optional<std::string>& refusal) { promise->set_value(refusal.value_or("")); });
  return future;
}

template <typename... Arguments>
std::future<std::string> update(Engine& engine, const std::string& version, Arguments... arguments) {
  return ask(engine, &Engine::update_weights, random_bucket(arguments...), UpdateOptions{version});
}

// Alone and unshared, it has the same bits whenever the weights and the layout are the same.
inline std::vector<float> fingerprint(Engine& engine) {
  Request request = seeded_request(7, 40, 8);
  request.prompt_logprobs = true;
  return start(engine, request).get().logprobs;
}

}  // namespace moebius
