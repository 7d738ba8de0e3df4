// What ranks do together, on one, two, four and eight of them.
#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/random.h"
#include "device/scenes.h"

namespace moebius {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

class ExchangeTest : public DeviceTest {
 protected:
  static void for_every_size(int hidden, const std::function<void(Rig&)>& body) {
    for (const int ranks : {1, 2, 4, 8}) {
      Dimensions dimensions = small_dimensions(ranks);
      dimensions.hidden = hidden;
      dimensions.experts_per_token = 4;
      dimensions.max_samples = 256;
      SCOPED_TRACE(describe({{"ranks", ranks}, {"hidden", hidden}}));
      Rig rig = make_rig(dimensions);
      body(rig);
    }
  }

  // One row in all, even counts, and uneven ones with idle ranks and `most` rows on the busiest.
  static std::vector<RowCounts> row_patterns(const Rig& rig, int most) {
    std::vector<RowCounts> patterns(5);
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      patterns[1][rank] = 8;
      patterns[2][rank] = rank % 3 == 1 ? 0 : 1 + random_below(48, 0, rank);
      patterns[3][rank] = rank == rig.ranks() / 2 ? most : random_below(3, 0, rank);
      patterns[4][rank] = 1;
    }
    patterns[0][rig.ranks() - 1] = 1;
    return patterns;
  }
};

class ExchangeStep : public ExchangeTest {};
MOEBIUS_ON_EVERY_TRANSPORT(ExchangeStep);

TEST_P(ExchangeStep, Embed) {
  for_every_size(320, [](Rig& rig) {
    Scenes scenes;
    for (const RowCounts& rows : row_patterns(rig, 200)) {
      scenes.push_back(embed_scene(rig, rows));
    }
    play(rig, scenes);
  });
}

TEST_P(ExchangeStep, ReduceFewRows) {
  for (const int hidden : {64, 320, 4096}) {
    for_every_size(hidden, [](Rig& rig) {
      play(rig, {reduce_scene(rig, 1, 1), reduce_scene(rig, 1, 4), reduce_scene(rig, 3, 1), reduce_scene(rig, 17, 4),
                 reduce_scene(rig, 8, 1), reduce_scene(rig, 2, 9)});
    });
  }
}

TEST_P(ExchangeStep, ReduceManyRows) {
  for_every_size(on_cpu() ? 64 : 2048, [](Rig& rig) {
    play(rig, {reduce_scene(rig, 48, 1), reduce_scene(rig, 2500, 1), reduce_scene(rig, 1, 1), reduce_scene(rig, 701, 4),
               reduce_scene(rig, 200, 1)});
  });
}

void expect_joined(Rig& rig, int rank, const Routed& joined, const TestExperts& experts, const Choices& all) {
  SCOPED_TRACE(describe({{"on rank", rank}}));
  ASSERT_EQ(joined.rows, all.kinds.size());
  const std::size_t width = rig.dimensions().hidden;
  const std::size_t per_row = rig.dimensions().experts_per_token;
  const std::vector<Bf16> inputs = download(rig.device(rank), joined.inputs, joined.rows * width);
  const Floats weights = download(rig.device(rank), joined.weights, all.weights.size());
  // What belongs to other ranks' experts may hold anything.
  std::vector<Bf16> expected_inputs = inputs;
  Floats expected_weights = weights;
  Indices expected_experts(all.experts.size(), -1);
  for (std::size_t i = 0; i < all.experts.size(); ++i) {
    if (all.experts[i] >= 0 && all.experts[i] % rig.ranks() == rank) {
      expected_experts[i] = all.experts[i] / rig.ranks();
      expected_weights[i] = all.weights[i];
      std::ranges::copy(experts.inputs().bits({all.kinds[i / per_row]}), &expected_inputs[i / per_row * width]);
    }
  }
  expect_same("experts", expected_experts, download(rig.device(rank), joined.experts, all.experts.size()), per_row);
  expect_same("weights", expected_weights, weights, per_row);
  expect_same("inputs", expected_inputs, inputs, width);
}

TEST_P(ExchangeStep, Dispatch) {
  for_every_size(320, [](Rig& rig) {
    const TestExperts experts(rig.dimensions(), 8);
    const RoutedBuffers routed(rig, 700);
    int round = 0;
    for (const RowCounts& rows : row_patterns(rig, 700)) {
      SCOPED_TRACE(describe_rows(rig, rows));
      Choices all;
      for (int rank = 0; rank < rig.ranks(); ++rank) {
        const Choices own =
            experts.choose(rows[rank], round % 2 == 0 ? Traffic::kUniform : Traffic::kSparse, mix_seed(round, rank));
        routed.write(experts, own, rank);
        std::ranges::copy(own.kinds, std::back_inserter(all.kinds));
        std::ranges::copy(own.experts, std::back_inserter(all.experts));
        std::ranges::copy(own.weights, std::back_inserter(all.weights));
      }
      std::vector<Routed> joined(rig.ranks());
      on_every_rank(rig.backend(), [&](int rank) {
        joined[rank] = rig.exchange(rank).dispatch(routed.on(rank, rows[rank]), rows);
        rig.exchange(rank).barrier();
        rig.device(rank).wait();
      });
      for (int rank = 0; rank < rig.ranks(); ++rank) {
        expect_joined(rig, rank, joined[rank], experts, all);
      }
      ++round;
    }
  });
}

TEST_P(ExchangeStep, DispatchExpertsAndCombine) {
  for (const auto& [hidden, most_rows] : {std::pair{64, 2500}, {on_cpu() ? 320 : 4096, 48}}) {
    for_every_size(hidden, [&](Rig& rig) {
      SpreadExperts experts(rig);
      Scenes scenes;
      for (const RowCounts& rows : row_patterns(rig, most_rows)) {
        constexpr std::array kRoutings = {Traffic::kUniform, Traffic::kSkewed, Traffic::kSparse};
        scenes.push_back(round_trip_scene(rig, experts, rows, kRoutings.at(scenes.size() % kRoutings.size())));
      }
      play(rig, scenes);
    });
  }
}

TEST_P(ExchangeStep, GatherRows) {
  for_every_size(320, [](Rig& rig) {
    Scenes scenes = {gather_scene(rig, {})};
    for (const RowCounts& rows : row_patterns(rig, 256)) {
      scenes.push_back(gather_scene(rig, rows));
    }
    play(rig, scenes);
  });
}

TEST_P(ExchangeStep, ScatterLogitsAndShareTokens) {
  for_every_size(64, [](Rig& rig) {
    play(rig,
         {tokens_scene(rig, 1), tokens_scene(rig, 0), tokens_scene(rig, 17), tokens_scene(rig, 200 * rig.ranks())});
  });
}

TEST_P(ExchangeStep, TpLayersThenEpLayers) {
  for_every_size(128, [](Rig& rig) {
    SpreadExperts experts(rig);
    const RowCounts rows = row_patterns(rig, 0)[2];
    play(rig, {embed_scene(rig, rows), reduce_scene(rig, 200, 1), reduce_scene(rig, 200, 4), reduce_scene(rig, 200, 1),
               round_trip_scene(rig, experts, rows, Traffic::kUniform),
               round_trip_scene(rig, experts, rows, Traffic::kUniform), tokens_scene(rig, 17)});
  });
}

TEST_P(ExchangeStep, DeploymentsWithOneLayout) {
  Dimensions only_tp = small_dimensions(2);
  Dimensions only_ep = only_tp;
  only_tp.max_ep_rows = only_ep.max_tp_rows = 0;
  only_tp.max_tp_rows = only_ep.max_ep_rows = 17;
  {
    Rig rig = make_rig(only_tp);
    play(rig, {reduce_scene(rig, 17, 2), tokens_scene(rig, 8)});
  }
  Rig rig = make_rig(only_ep);
  SpreadExperts experts(rig);
  play(rig, {round_trip_scene(rig, experts, {17, 17}, Traffic::kSkewed), gather_scene(rig, {8, 8})});
}

class ExchangeSwitch : public ExchangeTest {
 protected:
  using Words = std::vector<std::uint32_t>;

  static std::vector<Words> write_random(const Rig& rig, const Buffer<std::uint32_t>& buffer, std::uint64_t seed) {
    std::vector<Words> all(rig.ranks(), Words(buffer.size()));
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      for (std::size_t i = 0; i < buffer.size(); ++i) {
        all[rank][i] = random_bits(mix_seed(seed, rank), i);
      }
      buffer.write(all[rank], rank);
    }
    return all;
  }

  static std::byte* bytes(const Buffer<std::uint32_t>& buffer, int rank) {
    return reinterpret_cast<std::byte*>(buffer.on(rank));
  }

  // Ranks synchronise between moves, with a different one late each time. In a single move no kernel waits for a peer.
  static void move_and_expect(const Rig& rig, int times, const std::function<void(int rank)>& move,
                              const Buffer<std::uint32_t>& buffer, const std::vector<Words>& expected,
                              std::size_t block_words) {
    on_every_rank(rig.backend(), [&](int rank) {
      for (int time = 0; time < times; ++time) {
        if (time > 0) {
          rig.exchange(rank).barrier();
        }
        std::this_thread::sleep_for(rank == time % rig.ranks() ? 1ms : 0ms);
        move(rank);
      }
      rig.device(rank).wait();
    });
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      expect_same(describe({{"blocks of rank", rank}, {"after moves", times}}), expected[rank], buffer.read(rank),
                  block_words);
    }
  }

  // An odd number of times, and then as often again.
  static void transpose_there_and_back(int times) {
    for_every_size(64, [times](Rig& rig) {
      const int ranks = rig.ranks();
      for (const auto& [groups, words] : {std::pair<int, std::size_t>{1, 8}, {48, 24}, {3, 49'160}}) {
        const auto blocks = rig.reserve<std::uint32_t>(std::size_t{1} * groups * ranks, words);
        const std::vector<Words> start = write_random(rig, blocks, groups);
        std::vector<Words> transposed = start;
        for (int rank = 0; rank < ranks; ++rank) {
          for (int block = 0; block < groups * ranks; ++block) {
            const int peer = block % ranks;
            std::ranges::copy(row_of(start[peer], block - peer + rank, words), &transposed[rank][block * words]);
          }
        }
        const auto transpose = [&](int rank) {
          rig.exchange(rank).transpose_blocks(bytes(blocks, rank), groups, 4 * words);
        };
        move_and_expect(rig, times, transpose, blocks, transposed, words);
        move_and_expect(rig, times, transpose, blocks, start, words);
      }
      rig.expect_guards_intact();
    });
  }
};
MOEBIUS_ON_EVERY_BACKEND(ExchangeSwitch);

TEST_P(ExchangeSwitch, ABarrierKeepsTranspositionsApart) { transpose_there_and_back(9); }

// Named so that compute-sanitizer's run includes it.
class OpsMoves : public ExchangeSwitch {};
MOEBIUS_ON_EVERY_BACKEND(OpsMoves);

TEST_P(OpsMoves, TransposingBlocksTwiceRestoresThem) { transpose_there_and_back(1); }

TEST_P(OpsMoves, CopyBlocks) {
  for_every_size(64, [](Rig& rig) {
    const int ranks = rig.ranks();
    for (const auto& [blocks, words] : {std::pair<int, std::size_t>{3000, 8}, {100, 2048}, {4, 50'008}}) {
      const auto sources = rig.reserve<std::uint32_t>(blocks, words);
      const auto targets = rig.reserve<std::uint32_t>(blocks, words);
      const auto on_device = rig.reserve<BlockCopy>(blocks, ranks);
      const std::vector<Words> source_words = write_random(rig, sources, 1);
      std::vector<Words> expected = write_random(rig, targets, 2);
      // Half of all targets are written. Rank 1 sends nothing.
      std::vector<std::vector<BlockCopy>> copies(ranks);
      const Indices order = shuffled(ranks * blocks, blocks);
      for (int i = 0; i < ranks * blocks / 2; ++i) {
        const int drawn = random_below(ranks, 3, i);
        const int sender = drawn == 1 ? 0 : drawn;
        const BlockCopy copy{
            .source = random_below(blocks, 4, i), .rank = order[i] % ranks, .target = order[i] / ranks};
        copies[sender].push_back(copy);
        std::ranges::copy(row_of(source_words[sender], copy.source, words), &expected[copy.rank][copy.target * words]);
      }
      for (int rank = 0; rank < ranks; ++rank) {
        on_device.write(copies[rank], rank);
      }
      const auto copy = [&](int rank) {
        rig.exchange(rank).copy_blocks(bytes(sources, rank), bytes(targets, rank), 4 * words, on_device.on(rank),
                                       static_cast<int>(copies[rank].size()));
      };
      move_and_expect(rig, 1, copy, targets, expected, words);
    }
    rig.expect_guards_intact();
  });
}

class ExchangeFailure : public DeviceTest {
 protected:
  static Rig rig_with_deadline(int ranks, std::chrono::milliseconds deadline) {
    return {make_backend({.ranks = ranks, .peer_deadline = deadline}), small_dimensions(ranks), kGiB / 16};
  }

  static void barrier(const Rig& rig, int rank) {
    rig.exchange(rank).barrier();
    rig.device(rank).wait();
  }
};
MOEBIUS_ON_EVERY_BACKEND(ExchangeFailure);

TEST_P(ExchangeFailure, TheDeadlineNamesTheMissingRank) {
  for (const bool in_reduce : {false, true}) {
    Rig rig = rig_with_deadline(2, 200ms);
    const std::shared_ptr<Scene> reduce = reduce_scene(rig, 3, 1);
    reduce->prepare(0);
    const auto only_rank_0 = [&](int rank) {
      if (rank == 0 && in_reduce) {
        reduce->queue(rank);
      }
      if (rank == 0) {
        barrier(rig, rank);
      }
    };
    EXPECT_THAT([&] { on_every_rank(rig.backend(), only_rank_0); }, ThrowsMessage<Error>(HasSubstr("for rank 1")));
  }
}

TEST_P(ExchangeFailure, AbortEndsEveryWait) {
  const Rig rig = rig_with_deadline(4, 120s);
  on_every_rank(rig.backend(), [&](int rank) {
    if (rank == 2) {
      std::this_thread::sleep_for(20ms);
      rig.backend().abort();
    } else {
      EXPECT_THROW(barrier(rig, rank), Error);
    }
  });
}

// One rank's prefill on a CPU can take longer than any sensible deadline.
TEST(ExchangeOnCpu, ARankThatKeepsWorkingIsWaitedFor) {
  constexpr auto kDeadline = 1s;
  Rig rig(make_cpu_backend({.ranks = 2, .peer_deadline = kDeadline}), small_dimensions(2), kGiB / 16);
  const auto buffer = rig.reserve<Bf16>(64);
  const auto end = std::chrono::steady_clock::now() + (1.5 * kDeadline);
  EXPECT_NO_THROW(on_every_rank(rig.backend(), [&](int rank) {
    while (rank == 1 && std::chrono::steady_clock::now() < end) {
      rig.ops(rank).fill({.data = buffer.on(rank), .rows = {0, 1}, .columns = {0, 64}});
      std::this_thread::sleep_for(5ms);
    }
    rig.exchange(rank).barrier();
  }));
}

TEST(ExchangeOnCpu, OperandsOutsideTheRanksOwnArenaAreRefused) {
  Rig rig(make_cpu_backend({.ranks = 2}), small_dimensions(2), kGiB / 16);
  const auto blocks = rig.reserve<std::byte>(2, 32);
  EXPECT_THROW(rig.exchange(0).transpose_blocks(blocks.on(1), 1, 32), BrokenInvariant);
  EXPECT_THROW(rig.exchange(0).transpose_blocks(blocks.on(0), 1, kGiB), BrokenInvariant);
}

}  // namespace
}  // namespace moebius
