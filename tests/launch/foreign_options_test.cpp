// The tables of other engines' flags, and the ranks that their sizes of parallelism make.
#include "launch/foreign_options.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "launch/option.h"

namespace moebius {
namespace {

TEST(ForeignTable, EveryNameHasOneMeaningAndEveryVerdictAReason) {
  std::set<std::string> seen;
  for (const std::string& name : foreign_flag_names()) {
    EXPECT_TRUE(name.starts_with('-') && seen.insert(name).second && find_option(name) == nullptr) << name;
  }
  for (const ForeignFlag& flag : foreign_flags()) {
    EXPECT_EQ(flag.reason.empty(),
              flag.needless == kAnyValue || flag.otherwise == Verdict::kSizes || flag.otherwise == Verdict::kNodes)
        << flag.names;
  }
}

TEST(ForeignTable, ALongNameWithOneWrongLetterLeadsBack) {
  std::vector<std::string> names = foreign_flag_names();
  std::erase_if(names, [](const std::string& name) { return name.size() < 12; });
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    const std::string& name = names[random() % names.size()];
    std::string typed = name;
    typed.insert(random() % typed.size(), "?");
    EXPECT_EQ(nearest_name(typed, names), name);
  }
}

TEST(ParallelSizes, MakeAsManyRanksAsTheOtherEngineWouldTakeGpus) {
  struct Case {
    std::vector<Setting> given;
    std::string ranks;  // if they are not those given
    bool warns;
  };
  const Setting within{"--enable-dp-attention", "true"};
  const Setting experts{"--enable-expert-parallel", "true"};
  const std::vector<Case> cases = {
      {{{"--tp", "8"}, {"--dp", "8"}, within}, "", false},
      {{{"--tp", "8"}, {"--ep", "8"}}, "", false},
      {{{"--tp", "8"}, {"--ep", "2"}}, "", true},
      {{{"--tp", "8"}, {"--dp", "2"}, within}, "", true},
      {{{"--data-parallel-size", "8"}, experts}, "8", false},
      {{{"-dp", "2"}, {"-tp", "4"}, experts}, "8", true},
      {{{"--dp-size", "4"}}, "4", true},
      {{{"-dp", "8"}, experts, {"--ranks", "8"}}, "", false},
      {{experts}, "", false},
  };
  for (const auto& [given, ranks, warns] : cases) {
    ForeignOptions options;
    for (const Setting& setting : given) {
      options.take(setting, setting.flag);
    }
    const std::vector<Setting> settings = options.finish();
    SCOPED_TRACE(given.front().flag + " " + given.back().flag);
    EXPECT_THAT(options.refusals(), testing::IsEmpty());
    EXPECT_EQ(settings.empty() ? "" : settings.front().value, ranks);
    EXPECT_EQ(!options.warnings().empty(), warns);
  }
}

TEST(ParallelSizes, ALimitOnEachReplicaAddsUp) {
  EXPECT_EQ(choose_ranks({.max_num_seqs = "256", .data = 8}).max_num_seqs, 2048);
  EXPECT_EQ(choose_ranks({.ranks = "8", .max_num_seqs = "256", .data = 8, .data_is_within_tensor = true}).max_num_seqs,
            std::nullopt);
}

TEST(ParallelSizes, RefuseWhatDoesNotAddUp) {
  EXPECT_THROW(choose_ranks({.ranks = "2", .data = 4, .data_is_within_tensor = true}), Error);
  EXPECT_THROW(choose_ranks({.ranks = "2", .data = 3}), Error);
  EXPECT_THROW(choose_ranks({.ranks = "8", .data = 8}), Error);
}

}  // namespace
}  // namespace moebius
