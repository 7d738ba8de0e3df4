#include "bench/workload/trace_file.h"

#include <gmock/gmock.h>

#include <sstream>
#include <string>

#include "base/error.h"

namespace moebius {
namespace {

constexpr const char* kHeader = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

Workload read(const std::string& text) {
  std::istringstream file(text);
  return read_trace(file);
}

TEST(TraceFile, EverySpellingOfATraceGivesTheSameArrivals) {
  const std::string header = kHeader;
  for (const std::string& text : std::vector<std::string>{
           header + "2024-03-15 23:59:59.2500000,4808,10\n2024-03-16 00:00:01.7500000,110,27\n",
           header + "2024-03-16T00:00:01.75Z,110,27\r2024-03-16T01:29:59.25+01:30,4808,10",
           header + "3/15/24 11:59:59.25 PM,\"4,808\",10.0\n\n,,\n3/16/24 12:00:01.75 am,110,27\n",
           header + "2024-03-15 23:59:59.25,4.808E+03,1E1\n2024-03-16 00:00:01.75,\"1,10e+02\",27.000000\n",
           header + "2024-03-15 23:59:59.25,4.808000000000000000e+03,1.E+01\n2024-03-16 00:00:01.75,110,2.7E+01\n",
           header + "15-Mar-2024 23:59:59.25,4808,10\n\"Mar 16, 2024 00:00:01.75\",110,27\n",
           std::string("\xEF\xBB\xBFtimestamp;Context Tokens;generated_tokens\r\n") +
               "15.03.2024 23:59:59,25;4.808;10\r\n16.03.2024 00:00:01,75; 110 ;27\r\n",
           std::string("Requests in March\t\t\n\nGeneratedTokens\tNote\tTIMESTAMP\tContextTokens\n") +
               "10\tfirst\t2024/3/15 23:59:59.25\t4 808\n27\t\t2024/3/16 0:00:01.75\t110\t\n",
       }) {
    EXPECT_EQ(read(text), (Workload{{0.0, 4808, 10}, {2.5, 110, 27}})) << text;
  }
}

TEST(TraceFile, TheOrderOfDayAndMonthIsAskedForOnlyIfItMatters) {
  const std::string first = kHeader + std::string("01/02/2024 10:00:00,1,1\n");
  EXPECT_EQ(read(first + "01/02/2024 10:00:05,1,1").back().seconds, 5.0);
  EXPECT_EQ(read(first + "13/02/2024 10:00:00,1,1").back().seconds, 12 * 86400.0);
  EXPECT_THAT([&] { read(first + "02/02/2024 10:00:00,1,1"); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("month or the day first")));
}

TEST(TraceFile, ABadOneNamesTheLineAndTheCause) {
  const std::string header = kHeader;
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "no line has the column names"},
           {"TIMESTAMP,ContextTokens\n", "no line has the column names"},
           {header, "no rows"},
           {std::string("\xFF\xFET\0I\0", 6), "UTF-8"},
           {header + "17:04.0,1,1", "line 2: TIMESTAMP is '17:04.0'"},
           {header + "3/15/2024 18:17,1,1", "a time with seconds"},
           {header + "2024-03-15 18:17:04,1,1\n2024-03-15 18:17:04,1,1", "no TIMESTAMP has the fraction"},
           {header + "2024-02-30 18:17:04,1,1", "no date"},
           {header + "\n2024-03-15 18:17:04,-4,1", "line 3: ContextTokens is '-4'"},
           {header + "2024-03-15 18:17:04,4,1.5", "GeneratedTokens is '1.5'"},
           {header + "2024-03-15 18:17:04,4,9.75E+01", "GeneratedTokens is '9.75E+01'"},
           {header + "2024-03-15 18:17:04,4,1E+12", "GeneratedTokens is '1E+12'"},
           {header + "2024-03-15 18:17:04,4", "GeneratedTokens is ''"},
           {header + "2024-03-15 18:17:04,4,808,10", "4 cells"},
           {header + "2024-03-15 18:17:04,\x1b[2J,1", "'?[2J'"},
       }) {
    EXPECT_THAT([&] { read(text); }, testing::ThrowsMessage<Error>(testing::HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace moebius
