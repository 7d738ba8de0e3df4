// What the check says of each rank and each pair.
#include "check/link_findings.h"

#include <gmock/gmock.h>

#include "backend/cpu/cpu_backend.h"

namespace moebius {
namespace {

using testing::HasSubstr;

TEST(LinkFindings, RanksOnTheCpuAreAllTimedAndSaidToShareMemory) {
  const LinkSurvey survey = make_cpu_backend({.ranks = 2})->survey();
  EXPECT_THAT(survey.ranks, testing::Each(testing::Field(&RankSpeed::read_bytes_per_second, testing::Gt(0.0))));
  EXPECT_THAT(survey.pairs, testing::Each(testing::Field(&PairSpeed::latency_seconds, testing::Gt(0.0))));
  const std::vector<Finding> findings = link_findings(survey);
  ASSERT_EQ(findings.size(), 2 + 1);
  EXPECT_TRUE(findings.back().good);
  EXPECT_THAT(findings.back().detail, HasSubstr("tests no link"));
}

TEST(LinkFindings, AFaultInOneDirectionFailsThatPairAlone) {
  const std::vector<Finding> findings = link_findings({.pairs = {
                                                           {.from = 0, .to = 1, .write_bytes_per_second = 370e9},
                                                           {.from = 1, .to = 0, .write_bytes_per_second = 12e9},
                                                           {.from = 0, .to = 2},
                                                           {.from = 2, .to = 0, .fault = "a word was lost"},
                                                           {.from = 1, .to = 2, .reachable = false},
                                                           {.from = 2, .to = 1, .reachable = false},
                                                       }});
  EXPECT_THAT(findings, testing::ElementsAre(
                            testing::FieldsAre("ranks 0 and 1", true, HasSubstr("370.0 GB/s there and 12.0 GB/s back")),
                            testing::FieldsAre("ranks 0 and 2", false, "a word was lost"),
                            testing::FieldsAre("ranks 1 and 2", true, HasSubstr("through collectives"))));
}

}  // namespace
}  // namespace moebius
