// Launch lines written for vLLM and SGLang. tests/e2e/cli runs the commands themselves.
#include "cli/foreign_flags.h"

#include <gmock/gmock.h>

#include <random>
#include <string>
#include <vector>

#include "launch/foreign_options.h"

namespace moebius {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::ThrowsMessage;

using Line = std::vector<const char*>;

std::vector<std::string> translate(const Line& line) { return TranslatedLine(line).words(); }

TEST(ForeignFlags, AnyMixOfFlagsIsTranslatedFlagByFlag) {
  const std::vector<std::pair<Line, Line>> flags = {
      {{"--model-path", "a_model"}, {"a_model"}},
      {{"-tp", "4"}, {"--ranks", "4"}},
      {{"--context_length=4096"}, {"--max-model-len=4096"}},
      {{"--served-model-name", "my_name"}, {"--served-model-name", "my_name"}},
      {{"--disable-cuda-graph"}, {"--enforce-eager"}},
      {{"--log_level", "INFO"}, {"--log-level", "INFO"}},
      {{"--api-key", "-tp"}, {"--api-key=-tp"}},
      {{"--context-length", "auto"}, {"--max-model-len", "auto"}},
      {{"--trust-remote-code"}, {}},
      {{"--dtype", "bfloat16"}, {}},
      {{"--swap-space=16"}, {}},
  };
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    Line given = {"serve"};
    std::vector<std::string> expected = {"serve"};
    for (unsigned count = 0; count < seed % 8; ++count) {
      const auto& [theirs, ours] = flags[random() % flags.size()];
      given.insert(given.end(), theirs.begin(), theirs.end());
      expected.insert(expected.end(), ours.begin(), ours.end());
    }
    EXPECT_THAT(translate(given), ElementsAreArray(expected)) << "seed " << seed;
  }
}

TEST(ForeignFlags, WhatCannotBeHonouredIsRefusedWithTheReason) {
  const std::vector<std::pair<Line, std::string>> cases = {
      {{"serve", "--dtype", "float16"},
       "--dtype float16 is not supported: activations, and weights that are not quantized, are BF16"},
      {{"serve", "--dtype", "auto bfloat16"}, "is not supported"},
      {{"serve", "--dtype"}, "--dtype needs a value"},
      {{"serve", "--seed", "1"}, "send `seed` in each request"},
      {{"serve", "--tp", "4", "--ep-size", "2"}, "must equal --tp-size"},
      {{"serve", "--api-key", "--port", "80"}, "--api-key needs a value"},
      {{"serve", "--api-key="}, "--api-key needs a value"},
  };
  for (const auto& [line, reason] : cases) {
    EXPECT_THAT([&] { translate(line); }, ThrowsMessage<UnsupportedFlag>(HasSubstr(reason)));
  }
}

TEST(ForeignFlags, OtherCommandsAndWordsAfterTwoDashesAreLeftAlone) {
  EXPECT_THAT(translate({"generate", "--seed", "1"}), ElementsAre("generate", "--seed", "1"));
  EXPECT_THAT(translate({"serve", "--", "--dtype"}), ElementsAre("serve", "--", "--dtype"));
}

TEST(ForeignFlags, AnErrorNamesTheFlagAsItWasGiven) {
  const TranslatedLine line(Line{"serve", "--tp-size", "3", "--context-length", "8"});
  EXPECT_EQ(line.explain("--ranks is odd"), "--ranks is odd (--ranks was given as --tp-size)");
}

}  // namespace
}  // namespace moebius
