// tests/runtime checks the placement of weights and the moves of a switch on real bytes.
#include <gmock/gmock.h>

#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "layout/deployment.h"
#include "layout/kv_moves.h"
#include "layout/placement.h"
#include "layout/spans.h"
#include "layout/step_shape.h"
#include "support/formats.h"

namespace moebius {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kGib = std::size_t{1} << 30U;

ModelSpec qwen3_30b() {
  return {.layers = 48,
          .hidden = 2048,
          .vocabulary = 151936,
          .max_positions = 40960,
          .mixers = {{.query_heads = 32, .kv_heads = 4, .head_size = 128, .value_size = 128, .head_norms = true}},
          .experts = 128,
          .experts_per_token = 8,
          .expert_width = 768};
}

Deployment fit(const DeploymentOptions& options, int ranks, std::size_t arena_gib = 72, bool host = false,
               const ModelSpec& model = qwen3_30b()) {
  const auto reserved = [](const Sharding&, const Capacity&) { return Reserved{kGib, 4096}; };
  return fit_deployment(model, options, {ranks, arena_gib * kGib, host, reserved});
}

// Has every kind of tensor.
ModelSpec mixed_model() {
  ModelSpec model = qwen3_30b();
  model.layers = 4;
  Mixer& mixer = model.mixers[0];
  mixer.norms_span_heads = mixer.qkv_bias = mixer.output_bias = true;
  model.shared_gate = true;
  model.shared_width = 1000;
  model.dense_layers = {0, 2};
  model.dense_width = 11008;
  return model;
}

std::size_t layer_bytes(const Deployment& deployment, int layer) {
  return tensor_offsets(deployment.memory, Role::kAttentionNorm, layer + 1)[0] -
         tensor_offsets(deployment.memory, Role::kAttentionNorm, layer)[0];
}

auto refuses(const std::string& message) { return ThrowsMessage<Error>(HasSubstr(message)); }

TEST(Tensors, EveryRoleHasOneRow) {
  for (std::size_t role = 0; role < kRoles; ++role) {
    EXPECT_EQ(std::ranges::count(tensor_kinds(), static_cast<Role>(role), &TensorKind::role), 1) << role;
  }
}

TEST(Sharding, PadsWhatDoesNotDivide) {
  ModelSpec model = qwen3_30b();
  model.experts = 60;
  model.expert_width = 100;
  model.vocabulary = 49155;
  const Sharding sharding = shard_model(model, 8);
  EXPECT_EQ(sharding.experts, 64);
  EXPECT_EQ(sharding.expert_width, 128);
  EXPECT_EQ(sharding.vocabulary_shard, 6208);
  const Tensor gate = describe_tensor(model, Role::kGate, 0, 13);
  EXPECT_EQ(share_of(model, sharding, gate, 6, Layout::kTp).rows, (Range{96, 4}));
  EXPECT_EQ(share_of(model, sharding, gate, 7, Layout::kTp).rows.count, 0);
  EXPECT_EQ(share_of(model, sharding, gate, 5, Layout::kEp).rows.count, 100);
  EXPECT_EQ(share_of(model, sharding, gate, 6, Layout::kEp).rows.count, 0);
}

TEST(Sharding, EveryRankHasSomeWholeBlocksOfAnMlp) {
  const Sharding sharding = shard_model(qwen3_30b(), 8);
  for (const auto& [width, padded] : {std::pair{11008, 11008}, {1000, 1024}, {100, 512}}) {
    int end = 0;
    for (int rank = 0; rank < 8; ++rank) {
      const Range intermediate = sharding.mlp_intermediate_of(width, rank, Layout::kTp);
      EXPECT_EQ(intermediate.first, std::exchange(end, intermediate.end()));
      EXPECT_EQ(intermediate.count % 64, 0);
      EXPECT_GE(intermediate.count, padded / 512 * 64);
      EXPECT_LE(intermediate.count, sharding.mlp_intermediate(width, Layout::kTp));
    }
    EXPECT_EQ(end, padded);
    EXPECT_EQ(sharding.mlp_intermediate(width, Layout::kEp), padded);
  }
}

void expect_sound_split(int kv_heads, int group, int ranks) {
  SCOPED_TRACE(testing::Message() << kv_heads << " KV heads of " << group << " on " << ranks);
  const HeadSplit split({.query_heads = kv_heads * group, .kv_heads = kv_heads}, ranks);
  int end = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range queries = split.query_heads_of(rank);
    const Range keys = split.kv_heads_of(rank);
    ASSERT_EQ(queries.first, std::exchange(end, queries.end()));
    ASSERT_GT(queries.count, 0);
    ASSERT_EQ(keys.first, queries.first / group);
    ASSERT_EQ(keys.end() - 1, (queries.end() - 1) / group);
    ASSERT_EQ(queries.count % keys.count, 0);
    ASSERT_LE(queries.count, split.query_heads_of(0).count);
    ASSERT_LE(keys.count, split.kv_heads_of(0).count);
    const Range replicas = split.replicas_of(rank);
    for (int peer = 0; peer < ranks; ++peer) {
      ASSERT_EQ(split.kv_heads_of(peer) == keys, peer >= replicas.first && peer < replicas.end());
    }
  }
  EXPECT_EQ(end, kv_heads * group);
}

TEST(Sharding, AnyHeadsSplitAmongAnyRanksThatEachGetOne) {
  for (int kv_heads = 1; kv_heads <= 12; ++kv_heads) {
    for (const int group : {1, 2, 3, 7, 20}) {
      for (int ranks = 1; ranks <= std::min(kv_heads * group, kMaxRanks); ++ranks) {
        expect_sound_split(kv_heads, group, ranks);
      }
    }
  }
}

TEST(Sharding, TooFewHeadsRuleOutOnlyTp) {
  ModelSpec model = qwen3_30b();
  model.mixers[0].query_heads = model.mixers[0].kv_heads = 3;
  EXPECT_THAT([&] { fit({}, 4, 72, false, model); }, refuses("processes, at most 2,"));
  EXPECT_GT(fit({.first_layout = Layout::kEp, .switching = false}, 4, 72, false, model).capacity.ep_pages, 0);
}

TEST(Deployment, AVeryLongStepShrinksToLeaveRoomForKv) {
  const auto steps = [](int given, std::size_t arena_gib) {
    const auto reserved = [](const Sharding&, const Capacity& capacity) {
      return Reserved{std::size_t{100'000} * std::max(capacity.tp_step_tokens, 8 * capacity.ep_step_tokens), 4096};
    };
    const Capacity capacity =
        fit_deployment(qwen3_30b(), {.max_num_batched_tokens = given}, {8, arena_gib * kGib, false, reserved}).capacity;
    return std::pair(capacity.tp_step_tokens, capacity.ep_step_tokens);
  };
  EXPECT_EQ(steps(16384, 140), std::pair(16384, 16384));
  EXPECT_EQ(steps(131072, 1000), std::pair(131072, 32768));
  EXPECT_EQ(steps(131072, 60), std::pair(65536, 8192));
  EXPECT_EQ(steps(131072, 16), std::pair(8192, 4096));
  EXPECT_EQ(steps(3000, 16), std::pair(3000, 3000));
}

// Qwen3.5-35B's mixers.
ModelSpec hybrid_model() {
  ModelSpec model = qwen3_30b();
  model.mixers.clear();
  for (int layer = 0; layer < model.layers; ++layer) {
    model.add_layer_mixer(
        layer % 4 == 3
            ? Mixer{.query_heads = 16, .kv_heads = 2, .head_size = 256, .value_size = 256}
            : Mixer{
                  .kind = Mixer::Kind::kDelta, .query_heads = 32, .kv_heads = 16, .head_size = 128, .value_size = 128});
  }
  return model;
}

TEST(Deployment, StatesTakeAtMostHalfOfTheCacheAndLimitTheSlots) {
  const auto [model, sharding, capacity, memory] = fit({}, 2, 72, false, hybrid_model());
  const CacheGroup& states = memory.cache.groups()[0];
  EXPECT_NEAR(1.0 * states.layer_bytes * (states.layers + 1) / memory.cache.bytes(), 0.5, 0.005);
  EXPECT_EQ(capacity.tp_states, 2 * capacity.ep_states);
  EXPECT_EQ(capacity.slots, capacity.tp_states - (capacity.tp_states / 8));
  EXPECT_LE(memory.total_bytes, 72 * kGib);
}

TEST(Deployment, FewRequestsOrAFlagLeaveTheStatesRoomToPages) {
  const Capacity few = fit({.max_num_seqs = 10}, 2, 72, false, hybrid_model()).capacity;
  EXPECT_EQ(few.tp_states, 30);
  EXPECT_GT(few.tp_pages, 1.8 * fit({}, 2, 72, false, hybrid_model()).capacity.tp_pages);
  EXPECT_EQ(fit({.state_cache_size = 7}, 2, 72, false, hybrid_model()).capacity.slots, 7);
  EXPECT_THAT([] { fit({.state_cache_size = 5000}, 2, 72, false, hybrid_model()); },
              refuses("--state-cache-size is 5000"));
  EXPECT_FALSE(fit({.state_cache_size = 7}, 2).capacity.has_states());
}

TEST(MemoryMap, WeightsAreAlignedAndApart) {
  for (const bool switching : {true, false}) {
    for (const Layout layout : {Layout::kTp, Layout::kEp}) {
      const Deployment deployment = fit({.first_layout = layout, .switching = switching}, 8, 72, false, mixed_model());
      std::vector<std::pair<std::size_t, std::size_t>> spans;
      for (const Tensor& tensor : list_tensors(deployment.model)) {
        const auto [share, offsets, stride, packing] = place_tensor(deployment, tensor, 5, layout);
        if (share.rows.count > 0) {
          spans.emplace_back(offsets[0], offsets[0] + (sizeof(Bf16) * share.rows.count * stride));
        }
      }
      std::ranges::sort(spans);
      std::size_t end = deployment.memory.weights;
      for (const auto& span : spans) {
        ASSERT_GE(span.first, end);
        ASSERT_EQ(span.first % 256, 0);
        end = span.second;
      }
      EXPECT_LE(end, deployment.memory.kv);
      EXPECT_EQ(deployment.memory.plan, kGib);
    }
  }
}

TEST(QuantizedMemoryMap, PlanesAreAlignedApartAndWithinTheWeights) {
  for (int round = 0; round < 32; ++round) {
    ModelSpec model = mixed_model();
    model.experts = 20;
    model.expert_width = round % 3 == 0 ? 1000 : 768;
    for (const Tensor& tensor : list_tensors(model)) {
      const Role role = tensor.role == Role::kUp ? Role::kGate : tensor.role;  // which share a format
      const std::size_t drawn = random_bits(mix_seed(round, tensor.layer), static_cast<int>(role)) % 9;
      if (tensor_kind(role).is_linear() && drawn < kEveryEncoding.size()) {
        set_format(model, tensor.role, tensor.layer, kEveryEncoding.at(drawn));
      }
    }
    const int ranks = 1 << (round % 4);
    const Layout layout = round / 4 % 2 == 0 ? Layout::kTp : Layout::kEp;
    const Deployment deployment =
        fit({.first_layout = layout, .switching = round / 8 % 2 == 0}, ranks, 72, false, model);
    std::set<std::pair<std::size_t, std::size_t>> spans;
    for (const Tensor& tensor : list_tensors(model)) {
      const Placement placement = place_tensor(deployment, tensor, ranks - 1, layout);
      for (int plane = 0; plane < kPlanes && placement.share.rows.count > 0; ++plane) {
        const std::size_t offset = placement.offsets.at(plane);
        const std::size_t bytes = placement.packing.bytes.at(plane);
        ASSERT_TRUE(bytes == 0 || offset % (plane == 0 ? 256 : 32) == 0) << "round " << round;
        ASSERT_TRUE(bytes == 0 || spans.emplace(offset, offset + bytes).second) << "round " << round;
      }
    }
    std::size_t end = deployment.memory.weights;
    for (const auto& span : spans) {
      ASSERT_GE(span.first, std::exchange(end, span.second)) << "round " << round;
    }
    EXPECT_LE(end, deployment.memory.kv);
  }
}

TEST(MemoryMap, ALayerHasRoomOnlyForItsOwnKind) {
  const Deployment deployment = fit({}, 8, 72, false, mixed_model());
  constexpr std::size_t kSparseRows = 128 + (16 * 3 * 768) + (3 * 1024) + 1;
  constexpr std::size_t kDenseRows = std::size_t{3} * 11008;
  EXPECT_EQ(layer_bytes(deployment, 1) - layer_bytes(deployment, 0), (kSparseRows - kDenseRows) * 4096);
}

TEST(Deployment, FillsTheArena) {
  const Deployment deployment = fit({}, 8);
  const Capacity& capacity = deployment.capacity;
  const std::size_t page_bytes = std::size_t{49} * 4 * 8192;
  EXPECT_LE(deployment.memory.total_bytes, 72 * kGib);
  EXPECT_GT(deployment.memory.total_bytes + page_bytes, 72 * kGib);
  EXPECT_EQ(deployment.memory.total_bytes - deployment.memory.kv, page_bytes * capacity.ep_pages);
  EXPECT_EQ(capacity.tp_pages, 4 * capacity.ep_pages);  // half of EP's total: each head is on two ranks
  EXPECT_EQ(capacity.max_request_tokens, 40960);
  EXPECT_EQ(capacity.slots_per_rank, 256);
  EXPECT_EQ(capacity.tp_step_tokens, 8192);
  EXPECT_EQ(capacity.ep_step_tokens, 4096);
  EXPECT_EQ(fit({}, 1).capacity.ep_step_tokens, 8192);
}

TEST(Deployment, OneLayoutSpendsWhatItSavesOnKv) {
  const Deployment both = fit({}, 4);
  const Deployment tp = fit({.switching = false}, 4);
  const Deployment ep = fit({.first_layout = Layout::kEp, .switching = false}, 4);
  EXPECT_EQ(tp.capacity.ep_pages, 0);
  EXPECT_EQ(ep.capacity.tp_pages, 0);
  EXPECT_GT(ep.capacity.ep_pages, both.capacity.ep_pages * 49 / 48);
  EXPECT_GT(tp.capacity.tp_pages, 4 * ep.capacity.ep_pages);
  EXPECT_EQ(layer_bytes(both, 0) - layer_bytes(tp, 0), std::size_t{2} * 2048 * 128 * (24 + 3 + 3 + 24));
}

TEST(Deployment, AnUnsetLengthShrinksAndASetOneIsRefused) {
  const Capacity capacity = fit({.kv_cache_tokens = 1000}, 2).capacity;
  EXPECT_EQ(capacity.ep_pages, 32);
  EXPECT_EQ(capacity.max_request_tokens, 1024);  // TP's pool
  EXPECT_EQ(capacity.slots, 64);
  EXPECT_EQ(capacity.logits_rows_per_rank, 64);
  EXPECT_THAT([] { fit({.max_model_len = 1025, .kv_cache_tokens = 1000, .gathers = false}, 2); },
              refuses("only 1024 tokens"));
}

TEST(Deployment, GathersWeightsOnlyWhereKvIsShort) {
  EXPECT_TRUE(fit({}, 8).sharding.gathering.empty());
  EXPECT_TRUE(fit({.switching = false}, 8, 16).sharding.gathering.empty());
  EXPECT_FALSE(fit({.max_model_len = 1025, .kv_cache_tokens = 1000}, 2).sharding.gathering.empty());
  const Deployment tight = fit({}, 8, 16);
  const Deployment plain = fit({.gathers = false}, 8, 16);
  EXPECT_EQ(tight.memory.gathered_bytes(), std::size_t{48} * 2 * 2048 * 128 * (28 + 3 + 3 + 28));
  EXPECT_NEAR(tight.memory.weight_bytes(), fit({.switching = false}, 8).memory.weight_bytes(), 48 * 1024);
  EXPECT_GT(tight.capacity.tp_pages, 1.2 * plain.capacity.tp_pages);
  EXPECT_GT(tight.capacity.ep_pages, 0.98 * plain.capacity.ep_pages);
  EXPECT_LE(tight.memory.total_bytes, 16 * kGib);
}

TEST(Deployment, IsModestOnTheHostUnlessAskedForMore) {
  const Deployment modest = fit({}, 2, 200, true);
  EXPECT_LE(2 * (modest.memory.total_bytes - modest.memory.kv), 2 * kGib);
  EXPECT_EQ(modest.capacity.tp_step_tokens, 512);
  EXPECT_EQ(fit({.max_model_len = 40960}, 2, 200, true).capacity.max_request_tokens, 40960);
}

TEST(Deployment, RefusesWithARemedy) {
  EXPECT_THAT([] { fit({}, 1, 40); }, refuses("does not fit"));
  EXPECT_THAT([] { fit({.kv_cache_tokens = 10'000'000}, 1); }, refuses("memory for only"));
  EXPECT_THAT([] { fit({.kv_cache_tokens = INT64_MAX}, 1); }, refuses("--kv-cache-tokens"));
  EXPECT_THAT([] { fit({.max_model_len = 40961}, 1); }, refuses("only 40960 positions"));
  EXPECT_THAT([] { fit({.max_model_len = 0}, 1); }, refuses("--max-model-len"));
  EXPECT_THAT([] { fit({.max_num_seqs = 0}, 1); }, refuses("--max-num-seqs"));
  EXPECT_THAT([] { fit({.max_num_batched_tokens = -1}, 1); }, refuses("--max-num-batched-tokens"));
}

TEST(StepShape, DecodeRowsComeBeforeChunks) {
  const StepPlan plan{.tp_layers = 20,
                      .segments = {{.slot = 0, .owner = 1, .length = 5, .first_token = 0},
                                   {.slot = 1, .owner = 0},
                                   {.slot = 2, .owner = 1}},
                      .tokens = {1, 2, 3, 4, 5},
                      .logits_rows = {{.segment = 0, .offset = 4}, {.segment = 2}}};
  const StepShape shape = shape_of(plan, fit({}, 2).capacity);
  EXPECT_EQ(shape.tp.rows, 7);
  EXPECT_EQ(shape.ep[1].rows, 6);
  EXPECT_EQ(shape.samples, (PerRank{0, 2}));
  std::vector<std::int32_t> rows(3);
  place_segments(plan.segments, kEveryOwner, shape.tp, rows);
  EXPECT_THAT(rows, ElementsAre(2, 0, 1));
  place_segments(plan.segments, 1, shape.ep[1], rows);
  EXPECT_THAT(rows, ElementsAre(1, kNoRow, 0));
}

TEST(StepShape, GraphsPadByAnEighthAtMost) {
  const Capacity capacity = fit({.max_num_seqs = 2000}, 8).capacity;
  const std::vector<int> sizes = graph_sizes(capacity, Layout::kTp);
  EXPECT_THAT(std::span(sizes).first(7), ElementsAre(1, 2, 4, 8, 16, 24, 32));
  for (std::size_t i = 7; i < sizes.size(); ++i) {
    EXPECT_LE(8 * sizes[i], 9 * sizes[i - 1]);
  }
  EXPECT_EQ(sizes.back(), 2000);
  EXPECT_EQ(graph_sizes(capacity, Layout::kEp).back(), 250);
}

TEST(StepShape, TheBusiestRankPicksTheGraph) {
  const Capacity capacity = fit({}, 2).capacity;
  const std::vector<int> sizes = {1, 2, 4};
  const auto pick = [&](const StepPlan& plan) {
    return pick_graph(shape_of(plan, capacity), capacity, Layout::kEp, sizes);
  };
  StepPlan plan{.segments = {{0, 1}, {1, 1}, {2, 0}}, .tokens = {1, 2}, .logits_rows = {{.segment = 0}}};
  EXPECT_EQ(pick(plan), 1);
  plan.segments.push_back({3, 1});
  EXPECT_EQ(pick(plan), 2);
  plan.tp_layers = 1;
  EXPECT_EQ(pick(plan), std::nullopt);
  plan.tp_layers = 0;
  plan.segments.back() = {.slot = 3, .length = 2, .first_token = 0};
  EXPECT_EQ(pick(plan), std::nullopt);
}

TEST(Spans, HoldAnySmallStepInFewBatchesWithBoundedPadding) {
  const Capacity capacity{.ranks = 8,
                          .tp_pages = 1,
                          .ep_pages = 1,
                          .slots = 1024,
                          .slots_per_rank = 128,
                          .tp_step_tokens = 8192,
                          .ep_step_tokens = 1024};
  for (const Layout layout : kLayouts) {
    const std::vector<BatchShape> batches = span_batches(capacity, layout);
    EXPECT_LE(batches.size(), 24);
    const auto pick = [&](int decodes, int prompt_rows) {
      StepShape shape;
      (layout == Layout::kTp ? shape.tp : shape.ep[5]) = {decodes + prompt_rows, decodes, prompt_rows > 0 ? 1 : 0};
      return pick_span_batch(shape, layout, batches);
    };
    for (int decodes = 0; decodes <= (layout == Layout::kTp ? 256 : 128); ++decodes) {
      for (int prompt_rows = 0; prompt_rows <= kMostSpanRows; ++prompt_rows) {
        const BatchShape& batch = batches.at(pick(decodes, prompt_rows).value_or(-1));
        ASSERT_TRUE(batch.decode_rows >= decodes && batch.chunk_rows() >= prompt_rows);
        ASSERT_LE(batch.rows, (2 * (decodes + prompt_rows)) + 64);
      }
    }
    EXPECT_EQ(pick(1, kMostSpanRows + 1), std::nullopt);
    EXPECT_EQ(pick(kMostSpanRows + 1, 2), std::nullopt);
  }
}

TEST(KvMoves, ReplicasShareTheSending) {
  const Deployment deployment = fit({}, 8);
  std::vector<PagePair> moves(100);
  for (int page = 0; page < 100; ++page) {
    moves[page] = {.tp_page = page, .owner = 3, .ep_page = page};
  }
  std::vector<int> sent(8);
  std::set<int> targets;
  for (int rank = 0; rank < 8; ++rank) {
    for_each_kv_send(deployment.memory.cache.groups()[0], 8, moves, Layout::kEp, rank, [&](int, int, int target) {
      ++sent[rank];
      targets.insert(target);
    });
  }
  EXPECT_THAT(sent, ElementsAre(50, 50, 0, 100, 50, 50, 50, 50));
  EXPECT_EQ(targets.size(), 400);
}

}  // namespace
}  // namespace moebius
