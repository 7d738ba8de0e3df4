#include "device/test_mixer.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <thread>

namespace moebius {

TestProjection::TestProjection(Rig& rig, const Format& format, int rows, int columns, std::uint64_t seed, bool sliced,
                               bool short_scales)
    : TestProjection(TestMatrix(rig, format,
                                {.rows = rows,
                                 .columns = columns,
                                 .cut = sliced ? columns : (format.is_quantized() ? 0 : 8),
                                 .first_column = sliced ? columns : 0,
                                 .short_scales = short_scales},
                                seed)) {}

TestRope::TestRope(Rig& rig, const RopeSettings& settings) : gain_(settings.gain), frequencies_(settings.size / 2) {
  for (std::size_t i = 0; i < frequencies_.size(); ++i) {
    frequencies_[i] = std::pow(3e4F, -static_cast<float>(i) / static_cast<float>(frequencies_.size()));
  }
  on_ = rig.put(frequencies_).on();
}

void TestRope::turn(std::span<float> values, int position, bool interleaved) const {
  for (std::size_t i = 0; i < frequencies_.size(); ++i) {
    float& x = values[interleaved ? 2 * i : i];
    float& y = values[interleaved ? (2 * i) + 1 : i + frequencies_.size()];
    const float angle = static_cast<float>(position) * frequencies_[i];
    const float old_x = x;
    x = gain_ * ((x * std::cos(angle)) - (y * std::sin(angle)));
    y = gain_ * ((old_x * std::sin(angle)) + (y * std::cos(angle)));
  }
}

TestMixer::TestMixer(Rig& rig, const Story& story, const Mixer& mixer, KvFormat format, const Tensor& inputs)
    : rig_(rig),
      story_(story),
      mixer_(mixer),
      format_(format),
      inputs_(inputs),
      unit_bytes_(std::size_t{1} * cached_heads(mixer) * cache_block_bytes(mixer, format)),
      pool_(rig.poisoned<std::byte>(mixer.has_state() ? story.states() : story.pages(), unit_bytes_)),
      cache_(pool_.read()),
      table_(rig.put(story.table()).on()) {}

void TestMixer::play(Tolerance tolerance) {
  for (int index = 0; index < std::ssize(story_.steps()); ++index) {
    play_step(index, tolerance);
  }
  rig_.expect_guards_intact();
}

void TestMixer::play_step(int index, Tolerance tolerance) {
  const StoryStep& step = story_.steps()[index];
  SCOPED_TRACE(describe({{"step", index},
                         {"rows", step.rows()},
                         {"decode rows", step.decode_rows},
                         {"query heads", mixer_.query_heads},
                         {"KV heads", mixer_.kv_heads},
                         {"head size", mixer_.head_size},
                         {"window", mixer_.window},
                         {"FP8 cache", format_ == KvFormat::kFp8}}));
  Batch batch{.rows = step.rows(),
              .decode_rows = step.decode_rows,
              .chunk_count = static_cast<int>(step.chunks.size()),
              .positions = rig_.put(step.positions).on(),
              .slots = rig_.put(step.slots).on(),
              .chunks = rig_.put(step.chunks).on()};
  if (!step.chunks.empty()) {
    batch.host_positions = step.positions.data();
    batch.host_chunks = step.chunks.data();
  }
  KvLayer kv{.pages = pool_.on(), .format = format_};
  if (mixer_.has_state()) {
    batch.read_states = rig_.put(step.read_states).on();
    batch.written_states = rig_.put(step.written_states).on();
  } else {
    kv.page_table = table_;
    kv.pages_per_slot = story_.pages_per_slot();
  }
  const Bf16* inputs = rig_.put(inputs_.bits(step.tokens)).on();
  if (index == 0) {
    run(inputs, kv, {});
  }
  const Floats actual = read_branch(rig_, run(inputs, kv, batch), step.rows());
  expect_others_unchanged(step, std::exchange(cache_, pool_.read()));

  // E4M3 rounds by up to 2^-4, after whatever the projection has lost.
  fp8_lines_.emplace("FP8 lines, by token", Tolerance{tolerance.of_value + 0.0625F, tolerance.of_row});
  for (int row = 0; row < step.rows(); ++row) {
    if (step.tokens[row] >= 0) {
      remember(step.tokens[row], step.written_states[row] >= 0);
    }
  }
  fp8_lines_.reset();

  const std::vector<std::optional<Floats>> expected = expected_outputs(step);
  Comparison output("output", tolerance);
  int not_finite = 0;
  for (int row = 0; row < step.rows(); ++row) {
    const auto got = row_of(actual, row, rig_.dimensions().hidden);
    if (step.tokens[row] < 0) {
      continue;
    }
    not_finite += std::ranges::all_of(got, [](float x) { return std::isfinite(x); }) ? 0 : 1;
    if (const std::optional<Floats>& wanted = expected[row]) {
      output.row(row, *wanted, got);
      ++compared_rows_;
    }
  }
  EXPECT_EQ(not_finite, 0) << "rows of the output";
}

std::vector<std::optional<Floats>> TestMixer::expected_outputs(const StoryStep& step) const {
  const std::vector<bool> is_compared = rows_to_compare(step);
  std::vector<std::optional<Floats>> outputs(step.rows());
  std::atomic<int> next_row = 0;
  std::vector<std::jthread> threads(std::min<std::size_t>(std::thread::hardware_concurrency(), outputs.size()));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int row = next_row++; row < step.rows(); row = next_row++) {
        if (is_compared[row] && step.tokens[row] >= 0) {
          outputs[row] = expected_output(step.tokens[row]);
        }
      }
    });
  }
  threads.clear();
  return outputs;
}

void TestMixer::expect_others_unchanged(const StoryStep& step, std::vector<std::byte> before) const {
  for (int row = 0; row < step.rows(); ++row) {
    const int token = step.tokens[row];
    const int unit = mixer_.has_state() || token < 0 ? step.written_states[row] : story_.page_of(token);
    if (unit >= 0) {
      std::ranges::copy(row_of(cache_, unit, unit_bytes_), &before[unit * unit_bytes_]);
    }
  }
  expect_same("pages or states that the step should leave alone", before, cache_, unit_bytes_);
}

// The ends of each chunk, and as many random rows as are cheap.
std::vector<bool> TestMixer::rows_to_compare(const StoryStep& step) const {
  std::vector<bool> rows(step.rows());
  const int cached_size = mixer_.kind == Mixer::Kind::kLatent ? kLatentSize : mixer_.head_size;
  double products = 0.0;
  for (int taken = 0; const int row : shuffled(step.rows(), 1)) {
    const int context = mixer_.kind == Mixer::Kind::kDelta ? 0 : step.positions[row];
    products += 2.0 * mixer_.query_heads * cached_size * (context + mixer_.head_size);
    rows[row] = products < 2e8 || ++taken <= 8;
  }
  for (const Chunk& chunk : step.chunks) {
    rows[chunk.first_row] = rows[chunk.first_row + chunk.rows - 1] = true;
  }
  return rows;
}

Floats TestMixer::read_fp8(int token, int head, std::size_t codes, std::size_t scale, std::span<const float> computed,
                           std::span<const float> factors) {
  const std::byte* block = &cache_[(story_.page_of(token) * unit_bytes_) + (head * (unit_bytes_ / mixer_.kv_heads))];
  Bf16 line_scale;
  std::memcpy(&line_scale.bits, block + scale, sizeof(Bf16));
  Floats line(computed.size());
  std::transform(block + codes, block + codes + line.size(), line.begin(),
                 [&](std::byte code) { return to_float(line_scale) * from_e4m3(std::to_integer<std::uint8_t>(code)); });
  const float ratio = dot(line, computed) / dot(computed, computed);
  const float factor = std::ranges::min(factors, {}, [&](float allowed) { return std::abs(allowed - ratio); });
  std::ranges::transform(line, line.begin(), [&](float x) { return x / factor; });
  fp8_lines_->row(token, computed, line);
  return line;
}

}  // namespace moebius
