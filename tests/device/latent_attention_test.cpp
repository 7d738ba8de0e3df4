// Latent attention, dense and sparse.
#include <algorithm>

#include "device/test_latent.h"

namespace moebius {
namespace {

constexpr std::array kCacheFormats{KvFormat::kBf16, KvFormat::kFp8};

Tensor inputs_for(const Story& story, const LatentCase& shape, std::uint64_t seed = 1) {
  return {seed, static_cast<int>(story.tokens().size()), shape.hidden};
}

class OpsLatentAttention : public DeviceTest {
 protected:
  static void run(const LatentCase& shape, const Script& script, std::span<const KvFormat> formats = kCacheFormats) {
    const Story story(script);
    Dimensions dimensions = story.dimensions(shape.hidden, {shape.mixer()});
    dimensions.fp8_inputs = shape.format.fp8_inputs;
    Rig rig = make_rig(dimensions);
    for (const KvFormat format : formats) {
      TestLatent(rig, story, shape, format, inputs_for(story, shape))
          .play(with_fp8_roundings(kRoundedManyStages, 5 * fp8_roundings(shape.format, false)));
    }
  }

  static Script brief() { return prompts_then_decodes({37, 2}, 2); }
};
MOEBIUS_ON_EVERY_BACKEND(OpsLatentAttention);

TEST_P(OpsLatentAttention, Decode) { run({}, Script(18, {.decodes = {{0}, {}, {1}}})); }
TEST_P(OpsLatentAttention, Prefill) { run({}, {{.chunks = {{0, 3}, {1, 16}, {2, 90}}}}); }
TEST_P(OpsLatentAttention, DecodePrefillAndPaddingTogether) { run({}, mixed_script()); }
TEST_P(OpsLatentAttention, SharedPages) { run({.heads = 2}, forking_script()); }
TEST_P(OpsLatentAttention, QueriesInOneStep) { run({.query_rank = 0}, brief()); }
TEST_P(OpsLatentAttention, RopeByHalves) { run({.interleaved = false}, brief()); }
TEST_P(OpsLatentAttention, RopeWithGain) { run({.gain = 1.3F}, brief()); }
TEST_P(OpsLatentAttention, HeadsOf256) { run({.heads = 5, .plain_size = 192, .value_size = 256}, brief()); }
TEST_P(OpsLatentAttention, HeadCounts) {
  for (const int heads : {1, 16, 20}) {
    run({.heads = heads}, brief());
  }
}
TEST_P(OpsLatentAttention, LongerContext) {
  run({.heads = 2},
      {{.chunks = {{0, 400}, {1, 5}}}, {.decodes = {{1}}, .chunks = {{0, 130}}}, {.decodes = {{0}, {1}}}});
}

// A GPU expands long chunks, a part of their heads and tokens at a time, and absorbs short ones.
TEST_P(OpsLatentAttention, LongChunksOfHeadsOf256) {
  run({.heads = 2, .plain_size = 192, .value_size = 256, .interleaved = false},
      {{.chunks = {{0, 120}, {1, 9}, {2, 100}}}, {.chunks = {{0, 3}, {1, 110}}}});
}
TEST_P(OpsLatentAttention, LongChunksOnALongContext) {
  run({.heads = 6},
      {{.chunks = {{0, 250}}},
       {.chunks = {{0, 200}, {1, 2}}},
       {.chunks = {{0, 250}}},
       {.decodes = {{1}}, .chunks = {{0, 20}}},
       {.decodes = {{0}}}},
      std::array{KvFormat::kFp8});
}
TEST_P(OpsLatentAttention, MoreHeadsThanFitAtOnce) {
  run({.heads = 70}, {{.chunks = {{0, 65}}}, {.chunks = {{1, 9}, {0, 12}}}, {.decodes = {{0}, {}, {1}}}},
      std::array{KvFormat::kBf16});
}
// Enough short chunks and decodes that a GPU's blocks each take several rows, whole and in part, of many lengths.
TEST_P(OpsLatentAttention, ManyRowsOnASharedContext) {
  const int forks = on_cpu() ? 3 : 140;
  Script script{{.chunks = {{.request = 0, .tokens = on_cpu() ? 40 : 410, .snapshots = true}}}, {}, {}};
  for (int i = 1; i <= forks; ++i) {
    const int pages = 1 + (i * 7 % (on_cpu() ? 2 : 25));
    script[1].chunks.push_back(
        {.request = i, .tokens = 1 + (i % 11 == 0 ? 14 : i % 3), .fork_of = 0, .fork_at = pages * 16});
    script[2].decodes.push_back({i});
    if (i % 50 == 0) {
      script[2].decodes.emplace_back();
    }
  }
  run({.heads = 20, .plain_size = 32, .value_size = 64}, script, std::array{KvFormat::kFp8});
  run({.heads = on_cpu() ? 2 : 66, .plain_size = 32, .value_size = 64}, script, std::array{KvFormat::kBf16});
}
TEST_P(OpsLatentAttention, FewDecodesInManyParts) {
  run({.heads = 17},
      {{.chunks = {{0, on_cpu() ? 50 : 1800}, {1, 7}}},
       {.decodes = {{0}}},
       {.decodes = {{1}, {0}}},
       {.decodes = {{}, {0}}}},
      std::array{KvFormat::kBf16});
}
TEST_P(OpsLatentAttention, UnpublishedSizes) {
  run({.plain_size = 64, .value_size = 192}, brief());
  run({.heads = 1, .plain_size = 256, .value_size = 64, .query_rank = 2112}, brief());
}

// Hopper's own GEMMs take only large products.
TEST_P(OpsLatentAttention, QuantizedProjections) {
  for (const Format& format : {kFp8InputFormats[0], kFp8Formats[0], kInt4Formats[0], kFp4Formats[1]}) {
    SCOPED_TRACE(name_of(format));
    run({.query_rank = 128, .hidden = 128, .format = format}, brief(), std::array{KvFormat::kBf16});
    if (!on_cpu()) {
      run({.heads = 16, .query_rank = 1024, .hidden = 1024, .format = format}, prompts_then_decodes({660, 40}, 1),
          std::array{KvFormat::kBf16});
    }
  }
}

TEST_P(OpsLatentAttention, RealShapes) {
  if (on_cpu()) {
    run({.heads = 128}, prompts_then_decodes({9}, 1), std::array{KvFormat::kBf16});
    return;
  }
  run({.heads = 128, .query_rank = 1536, .hidden = 1024}, prompts_then_decodes({1100, 40}, 2));
  run({.heads = 20, .plain_size = 192, .value_size = 256, .query_rank = 768}, prompts_then_decodes({9000, 300}, 2));
  run({.heads = 16, .query_rank = 0, .hidden = 2048}, prompts_then_decodes(Indices(200, 20), 2));
}

class OpsSparseAttention : public DeviceTest {
 protected:
  // Rows whose choice is near a tie are not compared, so enough of the others must be left.
  static void expect_enough_compared(const TestLatent& layer, const Story& story, const Indexer& indexer, int least) {
    const auto dense_rows =
        std::ranges::count_if(story.tokens(), [&](const StoryToken& token) { return token.position < indexer.tokens; });
    EXPECT_GE(layer.compared_rows() - dense_rows, least);
  }

  static void run(const LatentCase& shape, const Script& script, IndexScores scores = IndexScores::kRandom) {
    const Story story(script);
    Rig rig = make_rig(story.dimensions(shape.hidden, {shape.mixer()}));
    for (const KvFormat format : kCacheFormats) {
      TestLatent layer(rig, story, shape, format, inputs_for(story, shape), scores);
      layer.play(kRoundedManyStages);
      expect_enough_compared(layer, story, shape.indexer, 10);
    }
  }

  // One request, of whose prompt exactly indexer.tokens are in one class. About half of the later rows choose those.
  static void run_with_two_classes(const LatentCase& shape, int prompt) {
    Script script{{.chunks = {{0, prompt}}}, {.chunks = {{0, 8}}}};
    script.insert(script.end(), 12, {.decodes = {{0}}});
    const Story story(script);
    Floats inputs = widen(inputs_for(story, shape).bits());
    const Indices order = shuffled(prompt, 1);
    for (int token = 0; token < std::ssize(story.tokens()); ++token) {
      inputs[token * shape.hidden] = token < prompt && order[token] < shape.indexer.tokens ? 1.0F : -1.0F;
    }
    Rig rig = make_rig(story.dimensions(shape.hidden, {shape.mixer()}));
    for (const KvFormat format : kCacheFormats) {
      TestLatent layer(rig, story, shape, format, Tensor(inputs, shape.hidden), IndexScores::kTwoClasses);
      layer.play_step(0, kRoundedManyStages);
      const int before = layer.compared_rows();
      for (int step = 1; step < std::ssize(script); ++step) {
        layer.play_step(step, kRoundedManyStages);
      }
      EXPECT_GE(layer.compared_rows() - before, 5);
    }
    rig.expect_guards_intact();
  }

  static Script brief() { return prompts_then_decodes({60, 14, 30}, 4); }
};
MOEBIUS_ON_EVERY_BACKEND(OpsSparseAttention);

TEST_P(OpsSparseAttention, Decode) {
  run({.indexer = {.tokens = 16, .heads = 8}}, prompts_then_decodes({14, 20, 40}, 10));
}
TEST_P(OpsSparseAttention, DecodePrefillAndPaddingTogether) {
  run({.indexer = {.tokens = 32, .heads = 8}}, mixed_script());
}
TEST_P(OpsSparseAttention, SharedPages) { run({.heads = 2, .indexer = {.tokens = 16, .heads = 8}}, forking_script()); }
TEST_P(OpsSparseAttention, InterleavedIndexer) {
  run({.indexer = {.tokens = 16, .heads = 32, .interleaved = true}}, brief());
}
TEST_P(OpsSparseAttention, UnevenSizes) { run({.heads = 5, .indexer = {.tokens = 21, .heads = 5}}, brief()); }
TEST_P(OpsSparseAttention, DeepProjections) {
  run({.heads = 2, .indexer = {.tokens = 16, .heads = 8}, .hidden = 4096}, prompts_then_decodes({20, 24}, 8));
}
TEST_P(OpsSparseAttention, TiesGoToTheEarliest) {
  run({.indexer = {.tokens = 16, .heads = 8}}, brief(), IndexScores::kAllZero);
  if (!on_cpu()) {  // more than a GPU's block loads at once, or can keep as candidates
    run({.heads = 1, .indexer = {.tokens = 16, .heads = 2}}, prompts_then_decodes({17000}, 12), IndexScores::kAllZero);
  }
}
TEST_P(OpsSparseAttention, QuantizedProjections) {
  for (const Format& format : {kFp8Formats[0], kInt4Formats[0]}) {
    SCOPED_TRACE(name_of(format));
    run({.query_rank = 128, .indexer = {.tokens = 16, .heads = 8}, .hidden = 128, .format = format}, brief());
    if (!on_cpu()) {
      run({.heads = 2, .query_rank = 1024, .indexer = {.tokens = 16, .heads = 8}, .hidden = 1024, .format = format},
          prompts_then_decodes(Indices(20, 35), 1));
    }
  }
}
// With the indexer's key in BF16 between them, each projection has a GEMM of its own.
TEST_P(OpsSparseAttention, MixedFormats) {
  const int size = on_cpu() ? 128 : 1024;
  run_with_two_classes(
      {.heads = 2, .query_rank = size, .indexer = {.tokens = 32, .heads = 4}, .hidden = size, .format = kFp8Formats[0]},
      on_cpu() ? 60 : 1400);
}

// As in mid-switch, the later layer has its rows in another order, and other slots and pages.
TEST_P(OpsSparseAttention, ALayerTakesAnEarlierOnesChoice) {
  const LatentCase first{.heads = 2, .indexer = {.tokens = 16, .heads = 8}};
  const LatentCase second{.indexer = {.tokens = 16}};
  const Story story(mixed_script());
  const Story backwards(mixed_script(), true);
  Rig rig = make_rig(story.dimensions(first.hidden, {LatentCase{.indexer = first.indexer}.mixer(), second.mixer()}));
  for (const KvFormat format : kCacheFormats) {
    TestLatent chooser(rig, story, first, format, inputs_for(story, first));
    TestLatent taker(rig, backwards, second, format, inputs_for(story, second, 2), {}, &chooser);
    for (int step = 0; step < std::ssize(story.steps()); ++step) {
      const Indices& tokens = story.steps()[step].tokens;
      Indices rows;
      for (const int token : backwards.steps()[step].tokens) {
        rows.push_back(static_cast<int>(std::ranges::find(tokens, token) - tokens.begin()));
      }
      chooser.play_step(step, kRoundedManyStages);
      rig.ops().select_indices(chooser.chosen_tokens(), rig.put(rows).on(), static_cast<int>(rows.size()),
                               second.indexer.tokens, taker.chosen_tokens());
      taker.play_step(step, kRoundedManyStages);
    }
    expect_enough_compared(taker, story, second.indexer, 10);
  }
  rig.expect_guards_intact();
}

TEST_P(OpsSparseAttention, MoreDecodesThanBlocks) {
  run({.heads = 2, .indexer = {.tokens = 4, .heads = 4}}, prompts_then_decodes(Indices(on_cpu() ? 20 : 600, 1), 6));
}

TEST_P(OpsSparseAttention, LongerContext) {
  run_with_two_classes({.heads = 2, .indexer = {.tokens = 272, .heads = 4}}, 530);
}

TEST_P(OpsSparseAttention, ManyHeads) {
  run_with_two_classes({.heads = 33, .indexer = {.tokens = on_cpu() ? 20 : 100, .heads = 4}}, on_cpu() ? 40 : 230);
}

TEST_P(OpsSparseAttention, RealShapes) {
  run_with_two_classes({.heads = on_cpu() ? 2 : 128, .indexer = {.tokens = on_cpu() ? 128 : 2048, .heads = 64}},
                       on_cpu() ? 200 : 9000);
}

}  // namespace
}  // namespace moebius
