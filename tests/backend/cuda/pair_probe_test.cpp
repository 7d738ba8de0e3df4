// The test of peer access passes sound ranks, and notices wrong words and lost flags. The ranks share one card.
#include "backend/cuda/pair_probe.h"

#include <gmock/gmock.h>

#include <numeric>

#include "backend/cuda/cuda_backend.h"

namespace moebius::cuda {
namespace {

class PeerAccess : public testing::Test {
 protected:
  static constexpr std::size_t kBytes = std::size_t{128} << 10U;
  static constexpr std::chrono::seconds kPatience{60};

  void SetUp() override {
    if (count_cuda_devices() == 0) {
      GTEST_SKIP() << "no GPU";
    }
    partitions_ = partition_cards(std::array{0}, 4);
  }

  std::vector<std::unique_ptr<Partition>> partitions_;
};

TEST_F(PeerAccess, AWrongPatternIsAFaultOfThatTrialAlone) {
  PairProbe probe(partitions_, kBytes, kPatience);
  EXPECT_EQ(probe.find_fault(1, 3, {1, 2}), "a pattern arrived with wrong words");
  EXPECT_EQ(probe.find_fault(3, 1), "");
}

// On one stream, the second end cannot answer until the first has given up.
TEST_F(PeerAccess, ASilentPeerIsAFault) {
  PairProbe probe(partitions_, kBytes, std::chrono::milliseconds(50));
  EXPECT_EQ(probe.find_fault(2, 2), "a flag had not arrived after 50 ms");
}

TEST_F(PeerAccess, ASurveyTimesEveryPairAndSaysThatTheyShareACard) {
  const LinkSurvey survey = PairProbe(std::span(partitions_).first(2), kBytes, kPatience).survey(4);
  ASSERT_THAT(survey.pairs, testing::SizeIs(2));
  for (const PairSpeed& pair : survey.pairs) {
    EXPECT_EQ(pair.from + pair.to, 4 + 5);
    EXPECT_TRUE(pair.share_memory && pair.reachable);
    EXPECT_EQ(pair.fault, "");
    EXPECT_GT(pair.write_bytes_per_second, 0.0);
    EXPECT_GT(pair.latency_seconds, 0.0);
  }
  ASSERT_THAT(survey.ranks, testing::SizeIs(2));
  EXPECT_EQ(survey.ranks[1].place, "a share of GPU 0");
  EXPECT_GT(survey.ranks[1].read_bytes_per_second, 0.0);
}

TEST_F(PeerAccess, EveryLinkOfThisMachineIsSound) {
  std::vector<int> cards(std::min(count_cuda_devices(), kMaxLocalRanks));
  std::iota(cards.begin(), cards.end(), 0);
  const std::vector<PeerLink> links = probe_links(cards);
  EXPECT_THAT(links, testing::SizeIs(cards.size() * (cards.size() - 1)));
  EXPECT_THAT(links, testing::Each(testing::Field(&PeerLink::fault, "")));
}

}  // namespace
}  // namespace moebius::cuda
