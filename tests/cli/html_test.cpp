#include "cli/bench/machine/html.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

namespace moebius::html {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(Html, TextStaysTextEverywhere) {
  const std::string text = "</script><img src=x>&amp;";
  const std::string body = element("p", text) + table({{text, "key"}}, ReportJson::array({{{"key", text}}})) +
                           chart({text}, {text}, {{text, {{1, 1}}}});
  const std::string whole = page(text, body, {{"key", text}});
  EXPECT_THAT(whole, Not(HasSubstr("<img")));
  EXPECT_THAT(whole, HasSubstr("<p>&lt;/script>&lt;img src=x>&amp;amp;</p>"));

  const std::size_t first = whole.find(R"({"key")");
  EXPECT_EQ(ReportJson::parse(whole.substr(first, whole.find("</script>") - first))["key"], text);
}

TEST(Html, AChartLeavesOutWhatItsAxesCannotShow) {
  const Axis logarithmic{"x", true};
  EXPECT_EQ(chart(logarithmic, logarithmic, {{"a", {{0, 1}, {1, 2}, {2, NAN}, {4, 8}, {8, -1}}}, {"b", {{1, NAN}}}}),
            chart(logarithmic, logarithmic, {{"a", {{1, 2}, {4, 8}}}}));
  EXPECT_EQ(chart(logarithmic, logarithmic, {{"a", {}}}), "");
  EXPECT_THAT(chart({"x"}, logarithmic, {{"a", {{0, 4}}}}), Not(HasSubstr("nan")));
}

}  // namespace
}  // namespace moebius::html
