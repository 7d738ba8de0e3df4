// What needs no launcher. tests/e2e/operation/test_nodes.py runs real processes.
#include "network/message.h"

#include <gmock/gmock.h>

#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <tuple>
#include <vector>

namespace moebius {
namespace {

using Values = std::tuple<std::uint8_t, std::string, double, std::vector<std::int32_t>>;

Values random_values(unsigned seed) {
  std::mt19937 random(seed);
  std::string text(random() % 20, '\0');
  std::ranges::generate(text, [&] { return static_cast<char>(random()); });
  std::vector<std::int32_t> numbers(random() % 20);
  std::ranges::generate(numbers, [&] { return static_cast<std::int32_t>(random()); });
  return {random(), text, random() / 7.0, numbers};
}

Message pack(const Values& values) {
  return std::apply([](const auto&... each) { return make_message(each...); }, values);
}

Values unpack(MessageReader& reader) {
  Values values;
  std::apply([&](auto&... each) { reader.read_into(each...); }, values);
  return values;
}

TEST(Messages, ValuesAreReadAsTheyWereWritten) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    MessageReader reader(pack(random_values(seed)));
    EXPECT_FALSE(reader.at_end());
    EXPECT_EQ(unpack(reader), random_values(seed)) << "seed " << seed;
    EXPECT_TRUE(reader.at_end());
  }
}

TEST(Messages, OneThatIsCutAnywhereIsRefused) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    for (Message message = pack(random_values(seed)); !message.empty();) {
      message.pop_back();
      MessageReader reader(message);
      EXPECT_THROW(unpack(reader), BrokenInvariant) << "seed " << seed << ", " << message.size() << " bytes";
    }
  }
}

TEST(Messages, AnImpossibleLengthIsRefusedBeforeItIsAllocated) {
  MessageReader reader(make_message(std::numeric_limits<std::size_t>::max() / 16));
  EXPECT_THROW(reader.read<std::vector<std::int32_t>>(), BrokenInvariant);
}

}  // namespace
}  // namespace moebius
