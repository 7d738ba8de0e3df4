// The experts. Choices are sorted by expert, so that an expert's weights are read once for a whole block of its tokens.
#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/project.h"
#include "backend/cpu/rows.h"
#include "base/error.h"
#include "device/exact.h"

namespace moebius::cpu {
namespace {

// Leaves a gate and an up whose plain SwiGLU is the clamped activation.
void clamp_swiglu(float limit, std::span<float> gate, float* up) {
  for (std::size_t i = 0; i < gate.size(); ++i) {
    gate[i] = kClampedSlope * std::min(gate[i], limit);
    up[i] = (std::min(std::max(up[i], -limit), limit) + 1.0F) * (1.0F / kClampedSlope);
  }
}

// Some of one expert's entries in Workspace::choices_by_expert.
struct Block {
  int expert = 0;
  Range choices;
};

class Experts {
 public:
  Experts(Rank& rank, const Routed& routed, const ExpertWeights& weights)
      : rank_(rank),
        routed_(routed),
        weights_(weights),
        hidden_(rank.dimensions.hidden),
        is_transposed_(!weights.down.is_quantized() && !rank.dimensions.exact),
        features_(is_transposed_ ? hidden_ : std::min(weights.down.rows, hidden_)),
        channels_(weights.join != nullptr ? weights.down.columns : weights.width) {}

  void run() {
    const Starts starts = sort_choices();
    for (int expert = 0; expert < weights_.count && weights_.expert_counter != nullptr; ++expert) {
      *weights_.expert_counter += starts[expert + 1] > starts[expert] ? channels_ : 0;
    }
    if (!rank_.dimensions.exact) {
      for_each_wave(starts, [&] {
        activate_wave();
        project_wave();
      });
      return;
    }
    for_each_wave(starts, [&] { activate_wave(); });
    joined_ = all_columns(weights_.join, rank_.workspace.exact_activations,
                          routed_.rows * rank_.dimensions.experts_per_token);
    for_each_wave(starts, [&] { project_wave(); });
  }

 private:
  using Starts = std::array<int, kMaxExperts + 1>;

  void for_each_wave(const Starts& starts, const auto& body) {
    const auto run_wave = [&] {
      body();
      wave_size_ = 0;
    };
    for (int expert = 0; expert < weights_.count; ++expert) {
      const int count = starts[expert + 1] - starts[expert];
      const int blocks = ceil_div(count, kBlockRows);
      for (int block = 0; block < blocks; ++block) {
        const Range part = even_part(count, blocks, block);
        wave_[wave_size_++] = {.expert = expert, .choices = {starts[expert] + part.first, part.count}};
        if (wave_size_ == kWaveBlocks) {
          run_wave();
        }
      }
    }
    run_wave();
  }

  [[nodiscard]] Starts sort_choices() const {
    const std::span choices(routed_.experts, std::size_t{1} * routed_.rows * rank_.dimensions.experts_per_token);
    Starts starts{};
    for (const std::int32_t expert : choices) {
      check(expert < weights_.count, "tokens are routed to experts that the rank has");
      if (expert >= 0) {
        ++starts[expert + 1];
      }
    }
    std::partial_sum(starts.begin(), starts.begin() + weights_.count + 1, starts.begin());
    Starts next = starts;
    for (int choice = 0; choice < std::ssize(choices); ++choice) {
      if (choices[choice] >= 0) {
        rank_.workspace.choices_by_expert[next[choices[choice]]++] = choice;
      }
    }
    return starts;
  }

  void activate_wave() {
    for_each_piece(rank_, wave_size_, weights_.width, 32, [&](int block, Range intermediate, const Scratch& scratch) {
      activate(wave_[block], intermediate, scratch);
    });
  }

  void project_wave() {
    for_each_piece(rank_, wave_size_, features_, 256, [&](int block, Range columns, const Scratch& scratch) {
      if (is_transposed_) {
        project_down_transposed(wave_[block], columns, scratch);
      } else {
        project_down(wave_[block], columns, scratch);
      }
    });
  }

  [[nodiscard]] int choice(const Block& block, int i) const {
    return rank_.workspace.choices_by_expert[block.choices.first + i];
  }

  [[nodiscard]] FloatRows activations(const Block& block) const {
    return {row_of(rank_.workspace.activations, block.choices.first - wave_[0].choices.first, weights_.width),
            block.choices.count, weights_.width};
  }

  void activate(const Block& block, Range intermediate, const Scratch& scratch) const {
    const int count = block.choices.count;
    const FloatRows x{scratch.inputs, count, hidden_ + kRowPadding};
    const FloatRows gate{scratch.outputs, count, intermediate.count};
    const FloatRows up{gate[count], count, intermediate.count};
    for (int i = 0; i < count; ++i) {
      const int row = choice(block, i) / rank_.dimensions.experts_per_token;
      kernels().packer_for(weights_.gate)(row_of(routed_.inputs, row, hidden_), hidden_, x[i]);
    }
    multiply(x, some_rows(weights_.gate, intermediate, block.expert), gate, scratch);
    multiply(x, some_rows(weights_.up, intermediate, block.expert), up, scratch);
    for (int i = 0; i < count; ++i) {
      if (weights_.gate_up_bias != nullptr) {
        const Bf16* pair =
            row_of(weights_.gate_up_bias, block.expert, weights_.gate_up_bias_stride) + (2 * intermediate.first);
        for (int j = 0; j < intermediate.count; ++j, pair += 2) {
          gate[i][j] += to_float(pair[0]);
          up[i][j] += to_float(pair[1]);
        }
      }
      if (weights_.swiglu_limit != 0.0F) {
        clamp_swiglu(weights_.swiglu_limit, std::span(gate[i], intermediate.count), up[i]);
      }
      const std::span activated(activations(block)[i] + intermediate.first, intermediate.count);
      kernels().activate(gate[i], up[i], intermediate.count, activated.data());
      if (rank_.dimensions.exact) {
        narrow(activated,
               row_of(rank_.workspace.exact_activations, choice(block, i), weights_.width) + intermediate.first);
      }
    }
  }

  [[nodiscard]] const Bf16* down_bias(const Block& block) const {
    return weights_.down_bias != nullptr ? row_of(weights_.down_bias, block.expert, weights_.down_bias_stride)
                                         : nullptr;
  }

  void project_down_transposed(const Block& block, Range columns, const Scratch& scratch) const {
    const FloatRows y{scratch.outputs, block.choices.count, columns.count + kRowPadding};
    std::fill(y[0], y[y.count], 0.0F);
    Matrix down = some_rows(weights_.down, {0, weights_.width}, block.expert);
    down.data += columns.first;
    down.columns = columns.count;
    scratch.products->axpy(activations(block), down, nullptr, y);
    if (const Bf16* bias = down_bias(block)) {  // as one more channel that is always 1, because y is split
      float one = 1.0F;
      scratch.products->axpy({&one, y.count, 0}, {bias + columns.first, 1, columns.count, columns.count}, nullptr, y);
    }
    for (int i = 0; i < y.count; ++i) {
      Bf16* term = row_of(rank_.workspace.terms, choice(block, i), hidden_);
      kernels().unsplit(y[i], columns.count, routed_.weights[choice(block, i)], term + columns.first);
    }
  }

  void project_down(const Block& block, Range columns, const Scratch& scratch) const {
    const FloatRows x{scratch.inputs, block.choices.count, channels_ + kRowPadding};
    const FloatRows y{scratch.outputs, x.count, columns.count};
    for (int i = 0; i < x.count; ++i) {
      if (joined_ == nullptr) {
        narrow(std::span(activations(block)[i], channels_), scratch.widened.weights);
      }
      kernels().packer_for(weights_.down)(
          joined_ != nullptr ? row_of(joined_, choice(block, i), channels_) : scratch.widened.weights, channels_, x[i]);
    }
    multiply(x, some_rows(weights_.down, columns, block.expert), y, scratch);
    for (int i = 0; i < y.count; ++i) {
      add_bias(down_bias(block), columns.first, std::span(y[i], columns.count));
      std::transform(y[i], y[i] + columns.count,
                     row_of(rank_.workspace.terms, choice(block, i), features_) + columns.first,
                     [weight = routed_.weights[choice(block, i)]](float sum) { return to_bf16(weight * sum); });
    }
  }

  Rank& rank_;
  const Routed& routed_;
  const ExpertWeights& weights_;
  int hidden_;
  bool is_transposed_;  // these three are of the down projection
  int features_;
  int channels_;
  const Bf16* joined_ = nullptr;  // in exact mode, all channels' activations, by choice
  std::array<Block, kWaveBlocks> wave_;
  int wave_size_ = 0;
};

}  // namespace

Branch CpuOps::experts(const Routed& routed, const ExpertWeights& weights) {
  check(routed.rows <= rank_.workspace.max_joined_rows, "a step has no more rows than the workspace was sized for");
  Experts(rank_, routed, weights).run();
  return {
      .terms = rank_.workspace.terms, .present = routed.experts, .terms_per_row = rank_.dimensions.experts_per_token};
}

}  // namespace moebius::cpu
