#include "cli/advice.h"

#include <gtest/gtest.h>

#include <string>

namespace moebius {
namespace {

std::string advice_without(const std::string& lacking, const std::string& error) {
  return drop_advice(error, [&](const std::string& flag) { return flag == lacking; });
}

TEST(Advice, OnlyTheRemediesThatNameALackingFlagGo) {
  const std::string error = "--a is too large; lower --a, or raise --b-c, or use --b 1";
  EXPECT_EQ(advice_without("--z", error), error);
  EXPECT_EQ(advice_without("--a", error), "--a is too large; raise --b-c, or use --b 1");
  EXPECT_EQ(advice_without("--b-c", error), "--a is too large; lower --a, or use --b 1");
  EXPECT_EQ(advice_without("--b", error), "--a is too large; lower --a, or raise --b-c");
}

TEST(Advice, TheCauseStaysWhenNoRemedyDoes) { EXPECT_EQ(advice_without("--a", "no room; --a helps"), "no room"); }

}  // namespace
}  // namespace moebius
