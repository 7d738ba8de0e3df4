// Quantized matrices in the operations that are one product: the LM head and the router. And their dummy values.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/dummy_values.h"
#include "device/quantized.h"

namespace moebius {
namespace {

class OpsQuantizedLogits : public QuantizedTest {
 protected:
  static constexpr float kScale = 0.75F;

  static Floats logits(Rig& rig, const std::vector<Bf16>& inputs, const Matrix& head) {
    const int rows = static_cast<int>(inputs.size()) / head.columns;
    const auto output = rig.poisoned<float>(rows, head.rows);
    rig.ops().logits(rig.put(inputs).on(), rows, head, kScale, output.on());
    Floats values = output.read();
    std::ranges::transform(values, values.begin(), [](float x) { return x / kScale; });
    return values;
  }

  // Rows of the identity bring out each weight by itself, however small it is beside its neighbours.
  static void read_every_weight(std::span<const Format> formats) {
    constexpr int kHidden = 320;
    Rig rig = make_rig(dimensions_for(formats, kHidden));
    const Inputs identity(Tensor::identity(kHidden));
    for (const Format& format : formats) {
      const TestMatrix head(rig, format, {.rows = on_cpu() ? 64 : 192, .columns = kHidden, .extreme_scales = true}, 1);
      const std::vector<Floats> columns = identity.project(head.values());
      for (const int at_once : {on_cpu() ? 1 : 8, 40, kHidden}) {
        Comparison weights(name_of(format) + ", a row for each column of weights, " + describe({{"at once", at_once}}),
                           {.of_value = kRoundedTerms.of_value});
        for (int first = 0; first < kHidden; first += at_once) {
          Indices kinds(at_once);
          std::iota(kinds.begin(), kinds.end(), first);
          const Floats actual = logits(rig, identity.bits(kinds), head.on());
          for (int row = 0; row < at_once; ++row) {
            weights.row(first + row, columns[first + row], row_of(actual, row, head.values().rows()));
          }
        }
      }
    }
  }

  static void multiply(std::span<const Format> formats) {
    for (const auto& [hidden, vocabulary] :
         {std::pair{64, 64}, on_cpu() ? std::pair{1088, 128} : std::pair{2112, 832}}) {
      Rig rig = make_rig(dimensions_for(formats, hidden));
      for_each_format(formats, [&](const Format& format, bool exact) {
        const TestMatrix head(rig, format, {.rows = vocabulary, .columns = hidden}, 2);
        const Inputs inputs = varied_inputs(hidden, kinds(), exact);
        const std::vector<Floats> outputs = inputs.project(head.values());
        for (const int rows : row_counts()) {
          Indices kinds = inputs.sample_kinds(rows, rows);
          if (rows > 2) {
            kinds[rows / 2] = -1;
          }
          const Floats actual = logits(rig, inputs.bits(kinds), head.on());
          Comparison comparison(describe({{"rows", rows}, {"hidden", hidden}, {"vocabulary", vocabulary}}),
                                with_fp8_roundings(kRoundedTerms, fp8_roundings(format, exact)));
          for (int row = 0; row < rows; ++row) {
            if (kinds[row] >= 0) {
              comparison.row(row, outputs[kinds[row]], row_of(actual, row, vocabulary));
            } else {  // or a broken model would go on choosing tokens
              EXPECT_FALSE(std::isfinite(row_of(actual, row, vocabulary)[0])) << "NaN among " << rows << " rows";
            }
          }
        }
      });
      rig.expect_guards_intact();
    }
  }

  static void run(std::span<const Format> formats) {
    read_every_weight(formats);
    multiply(formats);
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsQuantizedLogits);

TEST_P(OpsQuantizedLogits, Fp8) { run(kFp8Formats); }
TEST_P(OpsQuantizedLogits, Fp8Inputs) { run(kFp8InputFormats); }
TEST_P(OpsQuantizedLogits, Fp4) { run(kFp4Formats); }
TEST_P(OpsQuantizedLogits, Int4) { run(kInt4Formats); }

class OpsQuantizedRoute : public QuantizedTest {
 protected:
  static constexpr int kPerToken = 4;

  static std::vector<Floats> probabilities(std::vector<Floats> logits) {
    for (Floats& row : logits) {
      std::ranges::transform(row, row.begin(), [](float logit) { return std::exp(logit); });
      std::ranges::transform(row, row.begin(),
                             [total = std::reduce(row.begin(), row.end())](float x) { return x / total; });
    }
    return logits;
  }

  // Choices are compared by their probabilities, so that a near-tie may fall either way.
  static void check_rows(Rig& rig, const Matrix& router, const Inputs& inputs, const std::vector<Floats>& shares,
                         int rows) {
    Indices kinds = inputs.sample_kinds(rows, rows);
    Indices positions(rows);
    if (rows > 2) {
      kinds[rows / 2] = -1;
      positions[rows / 2] = kPadding;
    }
    const Batch batch{
        .rows = rows, .decode_rows = rows, .positions = rig.put(positions).on(), .slots = rig.put(Indices(rows)).on()};
    const Routed routed = rig.ops().route(rig.put(inputs.bits(kinds)).on(), {router, false}, {}, batch);
    const Indices experts = download(rig.device(), routed.experts, std::size_t{1} * rows * kPerToken);
    const Floats weights = download(rig.device(), routed.weights, experts.size());
    // Logits are of size 1, and a probability is off by as much as two of them.
    constexpr Tolerance kShares{.of_value = 2.0F * (kRoundedTerms.of_value + kRoundedTerms.of_row)};
    Comparison order(describe({{"probabilities of the experts chosen, of rows", rows}}), kShares);
    Comparison given(describe({{"weights, of rows", rows}}), kShares);
    for (int row = 0; row < rows; ++row) {
      const auto chosen = row_of(experts, row, kPerToken);
      if (kinds[row] < 0) {
        EXPECT_EQ(std::ranges::count(chosen, -1), kPerToken);
        continue;
      }
      Floats likeliest = shares[kinds[row]];
      Floats picked(kPerToken);
      std::ranges::transform(chosen, picked.begin(), [&](int expert) { return likeliest.at(expert); });
      std::ranges::partial_sort(likeliest, likeliest.begin() + kPerToken, std::greater());
      order.row(row, std::span(likeliest).first(kPerToken), picked);
      given.row(row, picked, row_of(weights, row, kPerToken));
    }
  }

  static void run(std::span<const Format> formats) {
    for (const auto& [hidden, experts] : {std::pair{192, 40}, {on_cpu() ? 64 : 2048, 128}}) {
      Dimensions dimensions = dimensions_for(formats, hidden);
      dimensions.experts = experts;
      dimensions.experts_per_token = kPerToken;
      Rig rig = make_rig(dimensions);
      const Inputs inputs = varied_inputs(hidden, kinds(), true);
      for (const Format& format : formats) {
        SCOPED_TRACE(name_of(format) + ", " + describe({{"hidden", hidden}, {"experts", experts}}));
        const TestMatrix router(rig, format, {.rows = experts, .columns = hidden, .deviation = 0.75F}, 3);
        const std::vector<Floats> shares = probabilities(inputs.project(router.values()));
        for (const int rows : row_counts()) {
          check_rows(rig, router.on(), inputs, shares, rows);
        }
      }
      rig.expect_guards_intact();
    }
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsQuantizedRoute);

TEST_P(OpsQuantizedRoute, Fp8) { run(kFp8Formats); }
TEST_P(OpsQuantizedRoute, Fp8Inputs) { run(kFp8InputFormats); }
TEST_P(OpsQuantizedRoute, Fp4) { run(kFp4Formats); }
TEST_P(OpsQuantizedRoute, Int4) { run(kInt4Formats); }

class OpsQuantizedFill : public QuantizedTest {};
MOEBIUS_ON_EVERY_BACKEND(OpsQuantizedFill);

TEST_P(OpsQuantizedFill, IsFillPackedBitForBitAndNearTheBf16Dummy) {
  Rig rig = make_rig(small_dimensions());
  for (const Format& format : kEveryEncoding) {
    for (const bool by_columns : {false, true}) {
      SCOPED_TRACE(name_of(format) + (by_columns ? ", by columns" : ""));
      DummyFill fill{.rows = {96, 70}, .columns = {192, 360}, .seed = 5, .spread = 0.02F};
      const Packing packing = pack_matrix(format, fill.rows.count, 384, 192, by_columns);
      const std::array<std::size_t, kPlanes> offsets{0, packing.bytes[0], packing.bytes[0] + packing.bytes[1]};
      std::vector<std::byte> expected(offsets[2] + packing.bytes[2]);
      const auto buffer = rig.reserve<std::byte>(expected.size());
      fill.packed = packing.at(buffer.on(), offsets);
      rig.ops().fill(fill);

      fill.packed = packing.at(expected.data(), offsets);
      float worst = 0.0F;
      for (int row = 0; row < fill.rows.count; ++row) {
        for (int column = 0; column < fill.columns.count; ++column) {
          if (column % kBand == 0) {
            fill_packed(fill, row, column);
          }
          const Bf16 value = dummy_value(fill, fill.rows.first + row, fill.columns.first + column);
          worst = std::max(worst, std::abs(load_value(fill.packed, row, column) - to_float(value)));
        }
      }
      expect_same("planes", expected, buffer.read(), 32);
      EXPECT_LE(worst, fill.spread / (traits_of(format.encoding).bits == 8 ? 15.0F : 4.0F));
    }
  }
  rig.expect_guards_intact();
}

}  // namespace
}  // namespace moebius
