// Takes a mixer through a story, from a cache full of NaN, and compares its outputs with a reference. It reads only
// FP8 lines from the cache, whose rounding a reference cannot repeat, so a back end may order all else as it likes.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "device/quantized.h"
#include "device/story.h"

namespace moebius {

// For twice as many roundings to BF16 as kRoundedStages, as independent errors add in squares. Here the cache's own
// rounding counts too, and tensor cores round the operands of latent attention's and the delta rule's inner products.
inline constexpr Tolerance kRoundedManyStages{.of_value = 0.008F, .of_row = 0.057F};

// A matrix on the device, whose products with inputs of size 1 have size 1.
struct TestProjection {
  // If it is in BF16 or is `sliced` by columns, as TP's output projections are, it is a view into a wider one.
  TestProjection(Rig& rig, const Format& format, int rows, int columns, std::uint64_t seed, bool sliced = false,
                 bool short_scales = false);
  TestProjection(Rig& rig, Tensor tensor) : values(std::move(tensor)), matrix(values.put(rig, 8)) {}

  Tensor values;
  Matrix matrix;

 private:
  explicit TestProjection(const TestMatrix& drawn) : values(drawn.values()), matrix(drawn.on()) {}
};

class TestRope {
 public:
  TestRope(Rig& rig, const RopeSettings& settings);

  [[nodiscard]] const float* on() const { return on_; }
  [[nodiscard]] const Floats& frequencies() const { return frequencies_; }
  // Turns the first values.
  void turn(std::span<float> values, int position, bool interleaved = false) const;

 private:
  float gain_;
  Floats frequencies_;
  const float* on_ = nullptr;
};

class TestMixer {
 public:
  // `mixer` has the rank's own heads, and `inputs` a row for each of the story's tokens.
  TestMixer(Rig& rig, const Story& story, const Mixer& mixer, KvFormat format, const Tensor& inputs);
  virtual ~TestMixer() = default;

  void play_step(int index, Tolerance tolerance);
  void play(Tolerance tolerance);
  // How many rows had an expected output.
  [[nodiscard]] int compared_rows() const { return compared_rows_; }

 protected:
  virtual Branch run(const Bf16* inputs, const KvLayer& kv, const Batch& batch) = 0;
  // Called after a step for each of its tokens in order, and whether it wrote a state.
  virtual void remember(int token, bool wrote_state) = 0;
  // Nothing, if rounding could change the output by much.
  [[nodiscard]] virtual std::optional<Floats> expected_output(int token) const = 0;

  // Expects an FP8 line near `computed`, and returns it. Its codes and scale lie at these bytes of the token's block.
  // The cache may hold it times any of `factors`, which is taken out.
  Floats read_fp8(int token, int head, std::size_t codes, std::size_t scale, std::span<const float> computed,
                  std::span<const float> factors = std::array{1.0F});
  [[nodiscard]] int position_of(int token) const { return story_.tokens()[token].position; }

  Rig& rig_;
  const Story& story_;
  Mixer mixer_;
  KvFormat format_;
  Inputs inputs_;

 private:
  void expect_others_unchanged(const StoryStep& step, std::vector<std::byte> before) const;
  [[nodiscard]] std::vector<bool> rows_to_compare(const StoryStep& step) const;
  [[nodiscard]] std::vector<std::optional<Floats>> expected_outputs(const StoryStep& step) const;

  std::size_t unit_bytes_;  // of a page or state
  Buffer<std::byte> pool_;
  std::vector<std::byte> cache_;  // as the last step left it
  const std::int32_t* table_;
  std::optional<Comparison> fp8_lines_;
  int compared_rows_ = 0;
};

}  // namespace moebius
