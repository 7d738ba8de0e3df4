#include "network/shared_library.h"

#include <gmock/gmock.h>

#include <cstdlib>

#include "base/error.h"

namespace moebius {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class SharedLibraryTest : public testing::Test {
 protected:
  static constexpr const char* kVariable = "MOEBIUS_TEST_LIBRARY";

  void TearDown() override { ::unsetenv(kVariable); }

  static SharedLibrary load(std::initializer_list<const char*> files) { return {files, kVariable, "install it"}; }
};

TEST_F(SharedLibraryTest, TakesTheFirstFileThatLoads) {
  EXPECT_EQ(load({"libabsent.so", "libm.so.6"}).find<double(double)>("sqrt")(9.0), 3.0);
}

TEST_F(SharedLibraryTest, TheVariableReplacesEveryFile) {
  ::setenv(kVariable, "libm.so.6", 1);
  EXPECT_EQ(load({"libabsent.so"}).find<double(double)>("sqrt")(9.0), 3.0);
  ::setenv(kVariable, "libchosen.so", 1);
  EXPECT_THAT([] { load({"libm.so.6"}); }, ThrowsMessage<Error>(HasSubstr("libchosen.so")));
}

TEST_F(SharedLibraryTest, AFailureNamesTheFirstFileAndBothRemedies) {
  EXPECT_THAT([] { load({"libabsent.so.2", "libabsent.so.1"}); },
              ThrowsMessage<Error>(AllOf(HasSubstr("cannot load libabsent.so.2"), HasSubstr("install it, or set"),
                                         HasSubstr(kVariable))));
}

TEST_F(SharedLibraryTest, AMissingFunctionIsNamed) {
  EXPECT_THAT([] { load({"libm.so.6"}).find<void()>("absent"); },
              ThrowsMessage<Error>(HasSubstr("libm.so.6 has no absent")));
}

}  // namespace
}  // namespace moebius
