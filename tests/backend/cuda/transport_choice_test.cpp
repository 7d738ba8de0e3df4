// Which transport each kind of machine gets.
#include "backend/cuda/transport_choice.h"

#include <gmock/gmock.h>

#include <random>
#include <vector>

namespace moebius::cuda {
namespace {

std::vector<PeerLink> table_of(int cards, bool reachable, bool atomic) {
  std::vector<PeerLink> links;
  for (int card = 0; card < cards; ++card) {
    for (int peer = 0; peer < cards; ++peer) {
      if (peer != card) {
        links.push_back({card, peer, reachable, atomic});
      }
    }
  }
  return links;
}

TEST(TransportChoice, OneCardAndNvlinkAreDirect) {
  for (const int cards : {1, 2, 8}) {
    EXPECT_FALSE(choose_transport(Transport::kAuto, cards, table_of(cards, true, true)).collective);
  }
}

TEST(TransportChoice, PcieIsDirectForTwoCardsOrWhenAsked) {
  EXPECT_FALSE(choose_transport(Transport::kAuto, 2, table_of(2, true, false)).collective);
  EXPECT_FALSE(choose_transport(Transport::kDirect, 4, table_of(4, true, false)).collective);
  const TransportChoice choice = choose_transport(Transport::kAuto, 4, table_of(4, true, false));
  EXPECT_TRUE(choice.collective);
  EXPECT_EQ(choice.why, "the link from GPU 0 to GPU 1 has no native atomics");
}

TEST(TransportChoice, CardsWithoutPeerAccessTakeNccl) {
  const TransportChoice choice = choose_transport(Transport::kAuto, 2, table_of(2, false, false));
  EXPECT_TRUE(choice.collective);
  EXPECT_EQ(choice.why, "GPU 0 cannot reach the memory of GPU 1");
}

TEST(TransportChoice, AMachineWithoutNcclIsToldWhyItNeedsIt) {
  const auto explain = [](Transport asked, bool reachable) {
    return explain_missing_nccl(choose_transport(asked, 4, table_of(4, reachable, false)), "none; get it");
  };
  EXPECT_THAT(explain(Transport::kAuto, true),
              testing::EndsWith("no native atomics, so NCCL is needed: none; get it, or pass --transport direct"));
  EXPECT_THAT(explain(Transport::kAuto, false), testing::EndsWith("of GPU 1, so NCCL is needed: none; get it"));
  EXPECT_EQ(explain(Transport::kCollective, true), "none; get it");
}

TEST(TransportChoice, ABrokenLinkIsNamed) {
  std::vector<PeerLink> links = table_of(8, true, true);
  links.back().fault = "a word was lost";
  EXPECT_THAT([&] { choose_transport(Transport::kDirect, 8, links); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("from GPU 7 to GPU 6 is broken (a word was lost)")));
}

TEST(TransportChoice, NoTransportUsesALinkThatIsMissingOrBroken) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int trial = 0; trial < 2000; ++trial) {
    const int cards = 2 << (random() % 3);
    const auto asked = static_cast<Transport>(random() % 3);
    const bool missing = random() % 3 == 0;
    const bool broken = random() % 3 == 0;
    std::vector<PeerLink> links = table_of(cards, true, true);
    links[random() % links.size()].reachable = !missing;
    links[random() % links.size()].fault = broken ? "wrong words" : "";
    if (asked == Transport::kDirect && (missing || broken)) {
      EXPECT_THROW(choose_transport(asked, cards, links), Error);
      continue;
    }
    const TransportChoice choice = choose_transport(asked, cards, links);
    EXPECT_EQ(choice.collective, missing || broken || asked == Transport::kCollective);
    EXPECT_EQ(choice.shuns_peers, broken);
  }
}

}  // namespace
}  // namespace moebius::cuda
