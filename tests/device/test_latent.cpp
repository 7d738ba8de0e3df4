#include "device/test_latent.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moebius {
namespace {

// The first input drives the channels that RoPE leaves alone, with no mean for the LayerNorm to spread to the others.
Tensor two_class_keys(int hidden) {
  Floats weights = widen(Tensor(21, 128, hidden, 0.01F / std::sqrt(static_cast<float>(hidden))).bits());
  for (int channel = 64; channel < 128; ++channel) {
    weights[channel * hidden] = channel % 2 == 0 ? 1.0F : -1.0F;
  }
  return {std::move(weights), hidden};
}

// A choice of tokens is compared unless the activations' roundings could tip it. That leaves no room for the rounding
// of scaled weights, which a back end may do, so a layer with an indexer gets weights that need none.
TestProjection projection(Rig& rig, const LatentCase& shape, int rows, int columns, std::uint64_t seed,
                          bool sliced = false) {
  return {rig, shape.format, rows, columns, seed, sliced, /*short_scales=*/shape.indexer.heads > 0};
}

}  // namespace

Mixer LatentCase::mixer() const {
  return {.kind = Mixer::Kind::kLatent,
          .query_heads = heads,
          .kv_heads = 1,
          .head_size = plain_size + 64,
          .value_size = value_size,
          .rope = {.size = 64, .interleaved = interleaved, .gain = gain},
          .scale = 1.5F / std::sqrt(static_cast<float>(plain_size + 64)),
          .query_rank = query_rank,
          .indexer = indexer};
}

TestIndexer::TestIndexer(Rig& rig, const LatentCase& shape, const TestRope& rope, IndexScores scores)
    : indexer_(shape.indexer),
      rope_(rope),
      query_(projection(rig, shape, indexer_.heads * 128, shape.query_rank, 20)),
      key_(scores == IndexScores::kTwoClasses ? TestProjection(rig, two_class_keys(shape.hidden))
                                              : projection(rig, shape, 128, shape.hidden, 21)),
      weights_(rig, Tensor(22, indexer_.heads, shape.hidden, scores == IndexScores::kAllZero ? 0.0F : 0.1F)),
      key_norm_(rig, 128, 23),
      key_bias_(24, 1, 128, scores == IndexScores::kTwoClasses ? 0.0F : 0.5F),
      on_{.query = query_.matrix,
          .key = key_.matrix,
          .key_norm = key_norm_.on(),
          .key_bias = rig.put(key_bias_.bits()).on(),
          .weights = weights_.matrix} {}

Floats TestIndexer::key(std::span<const float> input, int position) const {
  Floats key = key_.values.apply(input);
  add_scaled(-std::reduce(key.begin(), key.end()) / 128, Floats(128, 1.0F), key);
  key = key_norm_.apply(key);
  add_scaled(1.0F, key_bias_.row(0), key);
  rope_.turn(key, position, indexer_.interleaved);
  return key;
}

std::optional<Indices> TestIndexer::choose(std::span<const float> input, const Floats& reduced_query,
                                           const Indices& context, const std::vector<Floats>& keys) const {
  const int count = static_cast<int>(context.size());
  if (count <= indexer_.tokens) {
    return context;
  }
  Floats queries = query_.values.apply(reduced_query);
  const Floats weights = weights_.values.apply(input);
  Floats scores(count);
  float squares = 0.0F;
  for (int head = 0; head < indexer_.heads; ++head) {
    const std::span query(&queries[head * 128], 128);
    rope_.turn(query, count - 1, indexer_.interleaved);
    for (int position = 0; position < count; ++position) {
      const float product = dot(query, keys[context[position]]);
      scores[position] += weights[head] * std::max(product, 0.0F);
      squares += weights[head] * weights[head] * std::max(product, 0.0F) * product;
    }
  }
  Indices order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int position) { return scores[position]; });

  // A rounding to BF16 has a deviation of 2^-9 of its value at most. With eight of them in each of two scores, their
  // difference has four times that share of a score's terms. We ask for four such deviations.
  const float margin = 16 * 0x1p-9F * std::sqrt(squares / static_cast<float>(count));
  if (scores[order[indexer_.tokens - 1]] - scores[order[indexer_.tokens]] < margin) {
    return std::nullopt;
  }
  order.resize(indexer_.tokens);
  std::ranges::transform(order, order.begin(), [&](int position) { return context[position]; });
  return order;
}

TestLatent::TestLatent(Rig& rig, const Story& story, const LatentCase& shape, KvFormat format, const Tensor& inputs,
                       IndexScores scores, const TestLatent* chooser)
    : TestMixer(rig, story, shape.mixer(), format, inputs),
      chooser_(chooser),
      query_down_(projection(rig, shape, std::max(shape.query_rank, 32), shape.hidden, 2)),
      query_(projection(rig, shape, mixer_.query_width(), shape.query_rank > 0 ? shape.query_rank : shape.hidden, 3)),
      latent_down_(projection(rig, shape, 512 + 64, shape.hidden, 4)),
      latent_up_(rig, Tensor(5, shape.heads * (shape.plain_size + shape.value_size), 512, 0.044F)),
      output_(projection(rig, shape, shape.hidden, mixer_.output_width(), 6, true)),
      query_norm_(rig, query_down_.matrix.rows, 7),
      latent_norm_(rig, 512, 8),
      rope_(rig, mixer_.rope),
      latents_(story.tokens().size()),
      rope_keys_(story.tokens().size()),
      index_keys_(story.tokens().size()) {
  weights_ = {.mixer = mixer_,
              .query_down = shape.query_rank > 0 ? query_down_.matrix : Matrix{},
              .query_norm = shape.query_rank > 0 ? query_norm_.on() : Norm{},
              .query = query_.matrix,
              .latent_down = latent_down_.matrix,
              .latent_norm = latent_norm_.on(),
              .latent_up = latent_up_.matrix,
              .output = output_.matrix,
              .rope_frequencies = rope_.on()};
  if (shape.indexer.heads > 0) {
    weights_.indexer = indexer_.emplace(rig, shape, rope_, scores).on();
  }
  if (shape.indexer.tokens > 0) {
    weights_.chosen_tokens = rig.poisoned<std::int32_t>(rig.dimensions().max_tp_rows, shape.indexer.tokens).on();
  }
}

Branch TestLatent::run(const Bf16* inputs, const KvLayer& kv, const Batch& batch) {
  return rig_.ops().latent_attention(inputs, weights_, kv, batch);
}

void TestLatent::remember(int token, bool /*wrote_state*/) {
  const Floats projected = latent_down_.values.apply(inputs_.of_kind(token));
  latents_[token] = latent_norm_.apply(std::span(projected).first(512));
  rope_keys_[token].assign(projected.begin() + 512, projected.end());
  rope_.turn(rope_keys_[token], position_of(token), mixer_.rope.interleaved);
  if (indexer_) {
    index_keys_[token] = indexer_->key(inputs_.of_kind(token), position_of(token));
  }
  if (format_ == KvFormat::kFp8) {
    const std::size_t slot = position_of(token) % 16;
    const std::size_t scales = 16 * (512 + (2 * 64) + (indexer_ ? 2 * 128 : 0));
    latents_[token] = read_fp8(token, 0, slot * 512, scales + (2 * slot), latents_[token]);
  }
}

Floats TestLatent::reduced_query(int token) const {
  const auto input = inputs_.of_kind(token);
  return mixer_.query_rank > 0 ? query_norm_.apply(query_down_.values.apply(input))
                               : Floats(input.begin(), input.end());
}

std::optional<Indices> TestLatent::seen_by(int token) const {
  if (chooser_ != nullptr) {
    return chooser_->seen_by(token);
  }
  const Indices context = story_.context_of(token);
  return indexer_ ? indexer_->choose(inputs_.of_kind(token), reduced_query(token), context, index_keys_) : context;
}

// Every head's keys and values for every token would take too long, so the sums are taken in the other order.
std::optional<Floats> TestLatent::expected_output(int token) const {
  const std::optional<Indices> seen = seen_by(token);
  if (!seen) {
    return std::nullopt;
  }
  const int plain_size = mixer_.head_size - 64;
  Floats queries = query_.values.apply(reduced_query(token));
  Floats heads;
  for (int head = 0; head < mixer_.query_heads; ++head) {
    const std::span query(&queries[head * mixer_.head_size], mixer_.head_size);
    rope_.turn(query.last(64), position_of(token), mixer_.rope.interleaved);
    const int first_row = head * (plain_size + mixer_.value_size);
    Floats latent_query(512);
    for (int i = 0; i < plain_size; ++i) {
      add_scaled(query[i], latent_up_.values.row(first_row + i), latent_query);
    }
    Floats sum(512);
    float total = 0.0F;
    for (const int other : *seen) {
      const float weight =
          std::exp(mixer_.scale * (dot(latent_query, latents_[other]) + dot(query.last(64), rope_keys_[other])));
      add_scaled(weight, latents_[other], sum);
      total += weight;
    }
    for (const float value : latent_up_.values.apply(sum, {first_row + plain_size, mixer_.value_size})) {
      heads.push_back(value / total);
    }
  }
  return output_.values.apply(heads);
}

}  // namespace moebius
