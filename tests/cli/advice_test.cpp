#include "cli/advice.h"

#include <gtest/gtest.h>

#include <string>

#include "cli/check.h"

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

TEST(Advice, AFailedCheckAdvisesOnlyTheCommandsOwnFlags) {
  CLI::App app;
  app.add_subcommand("serve")->add_flag("--max-model-len");
  CLI::App& command = *app.add_subcommand("bench")->add_subcommand("machine");
  command.add_flag("--ranks");
  const auto fit = advice_fitter(command);
  app.parse("bench machine");

  const auto fit_another = [&](const std::string&) { return fit("no room; lower --max-model-len, or raise --ranks"); };
  std::string told;
  EXPECT_FALSE(
      print_checkup({.launch = {.device = DeviceChoice::kCpu, .backend = {.ranks = 64}}, .fit_advice = fit_another},
                    [&](const Finding& finding) { told += finding.detail; }));
  EXPECT_EQ(told, "no room; raise --ranks");
}

}  // namespace
}  // namespace moebius
