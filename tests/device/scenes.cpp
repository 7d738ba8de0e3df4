#include "device/scenes.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "base/random.h"

namespace moebius {
namespace {

int total(const RowCounts& rows) { return std::reduce(rows.begin(), rows.end()); }

class Embed final : public Scene {
 public:
  Embed(Rig& rig, const RowCounts& rows)
      : rig_(rig),
        rows_(rows),
        shard_rows_(rig.dimensions().vocabulary_shard),
        table_(total(rows), rig.ranks() * shard_rows_, rig.dimensions().hidden),
        shard_(rig.reserve<Bf16>(shard_rows_, table_.columns())),
        tokens_(rig.reserve<std::int32_t>(std::ranges::max(rows))),
        last_tokens_(rig.reserve<TokenId>(kSlots)),
        hidden_(rig, std::ranges::max(rows)),
        expected_(rig.ranks()) {
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      shard_.write(table_.bits({rank * shard_rows_, shard_rows_}), rank);
    }
  }

  [[nodiscard]] std::string name() const override { return "embed of " + describe_rows(rig_, rows_); }

  void prepare(std::uint64_t seed) override {
    hidden_.reset(seed);
    const int vocabulary = rig_.dimensions().vocabulary;
    const Indices last_tokens = shuffled(vocabulary, seed);
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      Indices tokens(rows_[rank]);
      expected_[rank] = hidden_.residual(rank);
      for (int row = 0; row < rows_[rank]; ++row) {
        const int drawn = random_below(vocabulary, seed + rank, row);
        const int slot = drawn % kSlots;
        tokens[row] = row % 3 == 1 ? last_token_of(slot) : drawn;
        std::ranges::transform(table_.row(tokens[row] < 0 ? last_tokens[slot] : drawn),
                               &expected_[rank][std::size_t{1} * row * table_.columns()],
                               [](float x) { return kScale * x; });
      }
      tokens_.write(tokens, rank);
      last_tokens_.write(std::span(last_tokens).first(kSlots), rank);
    }
  }

  void queue(int rank) override {
    const AddNorm step = hidden_.step({}, rank, rows_[rank]);
    rig_.exchange(rank).embed({shard_.on(rank), tokens_.on(rank), last_tokens_.on(rank), kScale}, step.norm,
                              step.hidden, rows_);
  }

  void verify(int /*times*/) override {
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      expect_rows(describe({{"residual of rank", rank}}), expected_[rank], hidden_.residual(rank), table_.columns(),
                  kExact);
      hidden_.expect_normed(rank, rows_[rank]);
    }
  }

 private:
  static constexpr int kSlots = 20;
  static constexpr float kScale = 12.0F;

  Rig& rig_;
  RowCounts rows_;
  int shard_rows_;
  Tensor table_;
  Buffer<Bf16> shard_;
  Buffer<std::int32_t> tokens_;
  Buffer<TokenId> last_tokens_;
  TestHidden hidden_;
  std::vector<Floats> expected_;
};

class Reduce final : public Scene {
 public:
  Reduce(Rig& rig, int rows, int terms_per_row)
      : rig_(rig), rows_(rows), hidden_(rig, rows), branch_(rig, rows, terms_per_row) {}

  [[nodiscard]] std::string name() const override {
    return describe({{"reduce of rows", rows_}, {"terms", branch_.on().terms_per_row}});
  }

  void prepare(std::uint64_t seed) override {
    hidden_.reset(seed);
    sums_ = branch_.reset(seed + 1);
  }

  void queue(int rank) override { rig_.exchange(rank).reduce_add_norm(hidden_.step(branch_.on(rank), rank, rows_)); }

  void verify(int times) override {
    hidden_.expect_added(sums_, times, 0, kRoundedTerms);
    hidden_.expect_same_on_all_ranks();
  }

 private:
  Rig& rig_;
  int rows_;
  TestHidden hidden_;
  TestBranch branch_;
  Floats sums_;
};

class RoundTrip final : public Scene {
 public:
  RoundTrip(Rig& rig, SpreadExperts& experts, const RowCounts& rows, Traffic routing)
      : rig_(rig),
        experts_(experts),
        rows_(rows),
        routing_(routing),
        routed_(rig, std::ranges::max(rows)),
        hidden_(rig, std::ranges::max(rows)),
        choices_(rig.ranks()) {}

  [[nodiscard]] std::string name() const override {
    return "dispatch, experts and combine of " + describe_rows(rig_, rows_);
  }

  void prepare(std::uint64_t seed) override {
    hidden_.reset(seed);
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      choices_[rank] = experts_.model().choose(rows_[rank], routing_, mix_seed(seed, rank));
      routed_.write(experts_.model(), choices_[rank], rank);
    }
  }

  void queue(int rank) override {
    const Routed joined = rig_.exchange(rank).dispatch(routed_.on(rank, rows_[rank]), rows_);
    const Branch branch = rig_.ops(rank).experts(joined, experts_.on(rank));
    rig_.exchange(rank).combine_add_norm(hidden_.step(branch, rank, rows_[rank]), rows_);
  }

  void verify(int times) override {
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      hidden_.expect_added(experts_.model().apply(choices_[rank]), times, rank, kRoundedStages);
    }
  }

 private:
  Rig& rig_;
  SpreadExperts& experts_;
  RowCounts rows_;
  Traffic routing_;
  RoutedBuffers routed_;
  TestHidden hidden_;
  std::vector<Choices> choices_;
};

// A copy made straight after the gather shows whether it waited for its rows.
class Gather final : public Scene {
 public:
  Gather(Rig& rig, const RowCounts& rows)
      : rig_(rig),
        rows_(rows),
        width_(rig.dimensions().hidden),
        inputs_(rig.reserve<Bf16>(std::ranges::max(rows), width_)),
        joined_(rig.reserve<Bf16>(total(rows), width_)),
        copy_(rig.reserve<Bf16>(total(rows), width_)),
        every_row_(rig.reserve<std::int32_t>(total(rows))) {}

  [[nodiscard]] std::string name() const override { return "gather of " + describe_rows(rig_, rows_); }

  void prepare(std::uint64_t seed) override {
    const Tensor values(seed, total(rows_), width_);
    expected_ = values.bits();
    Indices every_row(total(rows_));
    std::iota(every_row.begin(), every_row.end(), 0);
    for (int rank = 0, first = 0; rank < rig_.ranks(); first += rows_[rank++]) {
      inputs_.write(values.bits({first, rows_[rank]}), rank);
      every_row_.write(every_row, rank);
    }
    joined_.poison();
    copy_.poison();
  }

  void queue(int rank) override {
    rig_.exchange(rank).gather_rows(inputs_.on(rank), rows_, joined_.on(rank));
    rig_.ops(rank).select_rows({nullptr, joined_.on(rank), total(rows_)}, every_row_.on(rank),
                               {nullptr, copy_.on(rank), total(rows_)});
    rig_.exchange(rank).barrier();
  }

  void verify(int /*times*/) override {
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      expect_same(describe({{"joined rows of rank", rank}}), expected_, copy_.read(rank), width_);
    }
  }

 private:
  Rig& rig_;
  RowCounts rows_;
  int width_;
  Buffer<Bf16> inputs_;
  Buffer<Bf16> joined_;
  Buffer<Bf16> copy_;
  Buffer<std::int32_t> every_row_;
  std::vector<Bf16> expected_;
};

// Row i belongs to slot i, has a random owner or none, and is greedy.
class Tokens final : public Scene {
 public:
  Tokens(Rig& rig, int rows)
      : rig_(rig),
        rows_(rows),
        columns_(rig.dimensions().vocabulary_shard),
        max_samples_(rig.dimensions().max_samples),
        shard_(rig.reserve<float>(rows, columns_)),
        owners_(rig.reserve<Owner>(rows)),
        logits_(rig.reserve<float>(max_samples_, std::size_t{1} * rig.ranks() * columns_)),
        samples_(rig.reserve<SampleRow>(max_samples_)),
        count_(rig.reserve<std::int32_t>(1)),
        chosen_(rig.reserve<TokenLogprob>(max_samples_)),
        top_(rig.reserve<TopTokens>(max_samples_)),
        last_tokens_(rig.reserve<TokenId>(rows)) {}

  [[nodiscard]] std::string name() const override { return describe({{"scatter, sample and share of rows", rows_}}); }

  void prepare(std::uint64_t seed) override {
    const int ranks = rig_.ranks();
    const Tensor values(seed, rows_, ranks * columns_);
    std::vector<Owner> owners(rows_);
    std::vector<std::vector<SampleRow>> samples(ranks);
    std::vector<Floats> shards(ranks);
    expected_logits_.assign(ranks, {});
    expected_tokens_.assign(rows_, -1);
    for (int row = 0; row < rows_; ++row) {
      Floats logits(values.row(row).begin(), values.row(row).end());
      const TokenId winner = random_below(rig_.dimensions().vocabulary, seed, row);
      logits[winner] = 5.0F;
      for (int rank = 0; rank < ranks; ++rank) {
        std::ranges::copy(row_of(logits, rank, columns_), std::back_inserter(shards[rank]));
      }
      const int owner = random_below(ranks, seed + 1, row);
      if (row % 5 != 2 && std::ssize(samples[owner]) < max_samples_) {
        const bool has_slot = row % 7 != 1;
        owners[row] = {.rank = owner, .index = static_cast<int>(samples[owner].size())};
        samples[owner].push_back({.sampling = {.temperature = 0.0F}, .slot = has_slot ? row : -1});
        std::ranges::copy(logits, std::back_inserter(expected_logits_[owner]));
        expected_tokens_[row] = has_slot ? winner : -1;
      }
    }
    logits_.poison();
    last_tokens_.poison();
    for (int rank = 0; rank < ranks; ++rank) {
      shard_.write(shards[rank], rank);
      owners_.write(owners, rank);
      samples_.write(samples[rank], rank);
      count_.write(Indices{static_cast<int>(samples[rank].size())}, rank);
      expected_logits_[rank].resize(logits_.size(), to_float(kNan));
    }
  }

  void queue(int rank) override {
    const SampleBatch samples{samples_.on(rank), count_.on(rank), max_samples_, chosen_.on(rank), top_.on(rank)};
    RowCounts most{};
    most.fill(std::min(rows_, max_samples_));
    rig_.exchange(rank).scatter_logits(shard_.on(rank), owners_.on(rank), rows_, most, logits_.on(rank));
    rig_.ops(rank).sample(logits_.on(rank), samples);
    rig_.exchange(rank).share_tokens(samples, last_tokens_.on(rank));
  }

  void verify(int /*times*/) override {
    for (int rank = 0; rank < rig_.ranks(); ++rank) {
      expect_rows(describe({{"logits of rank", rank}}), expected_logits_[rank], logits_.read(rank),
                  rig_.ranks() * columns_, kExact);
      expect_same(describe({{"last tokens of rank", rank}}), expected_tokens_, last_tokens_.read(rank), 1);
    }
  }

 private:
  Rig& rig_;
  int rows_;
  int columns_;
  int max_samples_;
  Buffer<float> shard_;
  Buffer<Owner> owners_;
  Buffer<float> logits_;
  Buffer<SampleRow> samples_;
  Buffer<std::int32_t> count_;
  Buffer<TokenLogprob> chosen_;
  Buffer<TopTokens> top_;
  Buffer<TokenId> last_tokens_;
  std::vector<Floats> expected_logits_;
  Indices expected_tokens_;
};

// One rank in every few moments is late.
void dawdle(const Rig& rig, int rank, int moment) {
  if (random_below(3 * rig.ranks(), 0, moment) == rank) {
    std::this_thread::sleep_for(std::chrono::microseconds(random_below(2000, 1, moment)));
  }
}

// A round prepares all scenes, runs `step` back to back and verifies them.
void play_rounds(Rig& rig, const Scenes& scenes, const std::string& manner,
                 const std::function<void(int rank, int moment)>& step) {
  // Being queued once leaves no later run to mend what the first got wrong.
  for (const int times : {1, 6}) {
    for (std::size_t i = 0; i < scenes.size(); ++i) {
      scenes[i]->prepare(mix_seed(manner.size() + (100 * i), times));
    }
    on_every_rank(rig.backend(), [&](int rank) {
      for (int time = 0; time < times; ++time) {
        step(rank, (1000 * times) + (100 * time));
      }
      rig.device(rank).wait();
    });
    for (const auto& scene : scenes) {
      SCOPED_TRACE(scene->name() + ", " + manner + ", " +
                   describe({{"times", times}, {"ranks", rig.ranks()}, {"hidden", rig.dimensions().hidden}}));
      scene->verify(times);
    }
  }
}

}  // namespace

void play(Rig& rig, const Scenes& scenes) {
  play_rounds(rig, scenes, "eager", [&](int rank, int moment) {
    for (const auto& scene : scenes) {
      dawdle(rig, rank, moment++);
      scene->queue(rank);
    }
    rig.exchange(rank).barrier();
  });
  if (rig.backend().has_graphs()) {
    std::vector<std::unique_ptr<Graph>> graphs(rig.ranks());
    on_every_rank(rig.backend(), [&](int rank) {
      graphs[rank] = rig.device(rank).capture([&] {
        for (const auto& scene : scenes) {
          scene->queue(rank);
        }
        rig.exchange(rank).barrier();
      });
    });
    play_rounds(rig, scenes, "from a graph", [&](int rank, int moment) {
      dawdle(rig, rank, moment);
      graphs[rank]->launch();
    });
  }
  rig.expect_guards_intact();
}

SpreadExperts::SpreadExperts(Rig& rig)
    : model_(rig.dimensions(), rig.dimensions().expert_width),
      count_(rig.dimensions().experts / rig.ranks()),
      arrays_(rig.reserve<Bf16>(std::size_t{3} * count_, model_.matrix_size())) {
  for (int expert = 0; expert < rig.dimensions().experts; ++expert) {
    model_.write(expert, arrays_, arrays_.size() / 3, expert % rig.ranks(), expert / rig.ranks());
  }
}

ExpertWeights SpreadExperts::on(int rank) const { return model_.view(arrays_.on(rank), arrays_.size() / 3, count_); }

std::shared_ptr<Scene> embed_scene(Rig& rig, const RowCounts& rows) { return std::make_shared<Embed>(rig, rows); }

std::shared_ptr<Scene> reduce_scene(Rig& rig, int rows, int terms_per_row) {
  return std::make_shared<Reduce>(rig, rows, terms_per_row);
}

std::shared_ptr<Scene> round_trip_scene(Rig& rig, SpreadExperts& experts, const RowCounts& rows, Traffic routing) {
  return std::make_shared<RoundTrip>(rig, experts, rows, routing);
}

std::shared_ptr<Scene> gather_scene(Rig& rig, const RowCounts& rows) { return std::make_shared<Gather>(rig, rows); }

std::shared_ptr<Scene> tokens_scene(Rig& rig, int rows) { return std::make_shared<Tokens>(rig, rows); }

std::string describe_rows(const Rig& rig, const RowCounts& rows) {
  return "rows " + testing::PrintToString(Indices(rows.begin(), rows.begin() + rig.ranks()));
}

}  // namespace moebius
