// The operations on rows of the hidden state, the LM head, and the small ones.
#include <algorithm>

#include "device/blocks.h"
#include "device/dummy_values.h"

namespace moebius {
namespace {

Dimensions with_hidden(int hidden) {
  Dimensions dimensions = small_dimensions();
  dimensions.hidden = hidden;
  dimensions.experts_per_token = 8;
  return dimensions;
}

class OpsBasic : public DeviceTest {};
MOEBIUS_ON_EVERY_BACKEND(OpsBasic);

TEST_P(OpsBasic, ArenasStartAsZerosAndCopiesComeBack) {
  constexpr std::size_t kBytes = 100'003;
  Rig rig = make_rig(small_dimensions());
  EXPECT_EQ(rig.backend().workspace_bytes(rig.dimensions()) % 1024, 0);
  const auto buffer = rig.reserve<std::byte>(kBytes);
  expect_same("fresh memory", std::vector<std::byte>(kBytes), buffer.read(), kBytes);

  const HostMemory host = rig.backend().allocate_host(2 * kBytes);
  const std::unique_ptr<Event> event = rig.device().make_event();
  for (std::size_t i = 0; i < 2 * kBytes; ++i) {
    host[i] = static_cast<std::byte>(i % 251);
  }
  rig.device().upload(buffer.on(), host.get(), kBytes);
  rig.device().download(&host[kBytes], buffer.on(), kBytes);
  event->record();
  event->wait();
  expect_same_bytes("a round trip", {host.get(), kBytes}, {&host[kBytes], kBytes}, kBytes);
}

TEST_P(OpsBasic, FillIsDummyValueBitForBit) {
  Rig rig = make_rig(small_dimensions());
  for (DummyFill fill : {DummyFill{.rows = {0, 1}, .columns = {0, 64}, .seed = 1, .center = 1.0F, .spread = 0.1F},
                         DummyFill{.rows = {151'000, 333}, .columns = {24, 1000}, .seed = ~0ULL, .spread = 0.02F},
                         DummyFill{.rows = {7, 70'000}, .columns = {3, 8}, .seed = 3, .spread = 1.0F},
                         DummyFill{.rows = {5, 0}, .columns = {0, 64}}}) {
    const auto buffer = rig.poisoned<Bf16>(fill.rows.count, fill.columns.count);
    fill.data = buffer.on();
    rig.ops().fill(fill);
    std::vector<Bf16> expected;
    for (int row = fill.rows.first; row < fill.rows.end(); ++row) {
      for (int column = fill.columns.first; column < fill.columns.end(); ++column) {
        expected.push_back(dummy_value(fill, row, column));
      }
    }
    expect_same(describe({{"fill of rows", fill.rows.count}}), expected, buffer.read(), fill.columns.count);
  }
  rig.expect_guards_intact();
}

TEST_P(OpsBasic, WriteTableChangesOnlyTheEntriesNamed) {
  constexpr int kEntries = 5000;
  Rig rig = make_rig(small_dimensions());
  for (const int count : {0, 1, 33, 3000}) {
    const auto table = rig.poisoned<std::int32_t>(kEntries);
    const Indices order = shuffled(kEntries, count);
    Indices expected(kEntries, -1);
    std::vector<TableWrite> writes;
    for (int i = 0; i < count; ++i) {
      writes.push_back({.index = order[i], .value = i});
      expected[order[i]] = i;
    }
    rig.ops().write_table(table.on(), rig.put(writes).on(), count);
    expect_same(describe({{"table after writes", count}}), expected, table.read(), 1);
  }
  rig.expect_guards_intact();
}

TEST_P(OpsBasic, SelectRows) {
  constexpr int kRows = 50;
  for (const int hidden : {64, 320, 4096}) {
    Rig rig = make_rig(with_hidden(hidden));
    const Tensor residual(1, kRows, hidden);
    const Tensor normed(2, kRows, hidden);
    const Hidden from{rig.put(widen(residual.bits())).on(), rig.put(normed.bits()).on(), kRows};
    for (const auto& [count, with_residual] : {std::pair{0, true}, {1, false}, {17, true}, {200, false}, {200, true}}) {
      SCOPED_TRACE(describe({{"hidden", hidden}, {"rows", count}}));
      Indices rows;
      Floats expected_residual;
      Floats expected_normed;
      for (int i = 0; i < count; ++i) {
        rows.push_back(random_below(kRows, count, i));
        std::ranges::copy(residual.row(rows[i]), std::back_inserter(expected_residual));
        std::ranges::copy(normed.row(rows[i]), std::back_inserter(expected_normed));
      }
      const auto to_residual = rig.poisoned<float>(count, hidden);
      const auto to_normed = rig.poisoned<Bf16>(count, hidden);
      rig.ops().select_rows(from, rig.put(rows).on(),
                            {with_residual ? to_residual.on() : nullptr, to_normed.on(), count});
      expect_rows("normed", expected_normed, widen(to_normed.read()), hidden, kExact);
      if (with_residual) {
        expect_rows("residual", expected_residual, to_residual.read(), hidden, kExact);
      }
    }
    rig.expect_guards_intact();
  }
}

TEST_P(OpsBasic, AddNorm) {
  for (const int hidden : {64, 320, 1024, 4096, kMaxHidden}) {
    Rig rig = make_rig(with_hidden(hidden));
    for (const auto& [rows, terms] :
         {std::pair{0, 1}, {1, 1}, {1, 8}, {3, 2}, {17, 8}, {5, 10}, {200, 1}, {700, 3}, {2500, 1}}) {
      if (rows * hidden < 1'000'000) {
        SCOPED_TRACE(describe({{"hidden", hidden}, {"rows", rows}, {"terms", terms}}));
        TestHidden state(rig, rows + 1);
        const TestBranch branch(rig, rows, terms);
        state.reset(rows);
        const Floats sums = branch.reset(terms);
        rig.ops().add_norm(state.step(branch.on(), 0, rows));
        state.expect_added(sums, 1, 0, kFloatSums);
      }
    }
    rig.expect_guards_intact();
  }
}

class OpsLogits : public DeviceTest {
 protected:
  static void run(int hidden, int columns, int margin) {
    constexpr float kScale = 0.375F;
    Dimensions dimensions = with_hidden(hidden);
    dimensions.vocabulary = dimensions.vocabulary_shard = columns;
    dimensions.max_samples = columns > 10'000 ? 200 : kRowCounts.back();
    Rig rig = make_rig(dimensions, 2 * kGiB);
    const Tensor head(1, columns, hidden, 0.05F);
    const Matrix matrix = head.put(rig, margin);
    const Inputs inputs(hidden, 1.0 * hidden * columns);
    std::vector<Floats> expected = inputs.project(head);
    for (Floats& row : expected) {
      std::ranges::transform(row, row.begin(), [](float x) { return kScale * x; });
    }
    rig.ops().logits(matrix.data, 0, matrix, kScale, rig.poisoned<float>(0).on());
    for (const int rows : kRowCounts) {
      if (rows <= dimensions.max_samples && affordable(1.0 * rows * hidden * columns)) {
        const Indices kinds = inputs.sample_kinds(rows, rows);
        const auto logits = rig.poisoned<float>(rows, columns);
        rig.ops().logits(rig.put(inputs.bits(kinds)).on(), rows, matrix, kScale, logits.on());
        const Floats actual = logits.read();
        Comparison comparison(
            describe({{"logits of rows", rows}, {"hidden", hidden}, {"columns", columns}, {"stride", matrix.stride}}),
            kFloatSums);
        for (int row = 0; row < rows; ++row) {
          comparison.row(row, expected[kinds[row]], row_of(actual, row, columns));
        }
      }
    }
    rig.expect_guards_intact();
  }
};
MOEBIUS_ON_EVERY_BACKEND(OpsLogits);

TEST_P(OpsLogits, SmallHeads) {
  run(64, 64, 0);
  run(320, 448, 0);
  run(2048, 1216, 0);
  run(4096, 192, 0);
}

TEST_P(OpsLogits, StridedHead) { run(1088, 320, 72); }

TEST_P(OpsLogits, RealVocabularies) {
  run(on_cpu() ? 128 : 1024, 49'216, 0);
  run(on_cpu() ? 64 : 2048, 151'936, 0);
}

}  // namespace
}  // namespace moebius
