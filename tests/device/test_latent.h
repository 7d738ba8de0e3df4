// A layer of latent attention, with or without an indexer, and its reference.
#pragma once

#include <optional>
#include <vector>

#include "device/test_mixer.h"

namespace moebius {

struct LatentCase {
  int heads = 3;
  int plain_size = 128;
  int value_size = 128;
  int query_rank = 64;
  bool interleaved = true;
  float gain = 1.0F;
  Indexer indexer;
  int hidden = 64;
  Format format;

  [[nodiscard]] Mixer mixer() const;
};

// What an indexer's scores depend on.
enum class IndexScores : std::uint8_t {
  kRandom,
  kTwoClasses,  // almost only on the sign of a token's first input, so that a large choice can be far from a tie
  kAllZero,
};

class TestIndexer {
 public:
  TestIndexer(Rig& rig, const LatentCase& shape, const TestRope& rope, IndexScores scores);

  [[nodiscard]] const IndexerWeights& on() const { return on_; }
  [[nodiscard]] Floats key(std::span<const float> input, int position) const;
  // Those of `context` that its last token sees, or nothing if rounding could change them. `keys` are by token.
  [[nodiscard]] std::optional<Indices> choose(std::span<const float> input, const Floats& reduced_query,
                                              const Indices& context, const std::vector<Floats>& keys) const;

 private:
  Indexer indexer_;
  const TestRope& rope_;
  TestProjection query_;
  TestProjection key_;
  TestProjection weights_;
  TestNorm key_norm_;
  Tensor key_bias_;
  IndexerWeights on_;
};

class TestLatent final : public TestMixer {
 public:
  // A sparse layer with no indexer takes the choices of `chooser`.
  TestLatent(Rig& rig, const Story& story, const LatentCase& shape, KvFormat format, const Tensor& inputs,
             IndexScores scores = IndexScores::kRandom, const TestLatent* chooser = nullptr);

  [[nodiscard]] std::int32_t* chosen_tokens() const { return weights_.chosen_tokens; }

 private:
  Branch run(const Bf16* inputs, const KvLayer& kv, const Batch& batch) override;
  void remember(int token, bool wrote_state) override;
  [[nodiscard]] std::optional<Floats> expected_output(int token) const override;

  [[nodiscard]] Floats reduced_query(int token) const;
  [[nodiscard]] std::optional<Indices> seen_by(int token) const;

  const TestLatent* chooser_;
  TestProjection query_down_;
  TestProjection query_;
  TestProjection latent_down_;
  TestProjection latent_up_;
  TestProjection output_;
  TestNorm query_norm_;
  TestNorm latent_norm_;
  TestRope rope_;
  std::optional<TestIndexer> indexer_;
  LatentWeights weights_;
  std::vector<Floats> latents_;  // of each token
  std::vector<Floats> rope_keys_;
  std::vector<Floats> index_keys_;
};

}  // namespace moebius
