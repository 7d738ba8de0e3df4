#include "base/files.h"

#include <filesystem>

#include "text/fixtures.h"

namespace moebius {
namespace {

using FilesTest = FolderTest;

TEST_F(FilesTest, ReadsTextWithoutItsByteOrderMark) {
  write("marked", "\uFEFFa\r\n\uFEFF");
  EXPECT_EQ(read_text_file(folder_ / "marked"), "a\r\n\uFEFF");
  write("empty", "");
  EXPECT_EQ(read_text_file(folder_ / "empty"), "");
}

TEST_F(FilesTest, OnlyAFileWithNoTraceIsAbsent) {
  EXPECT_FALSE(is_present(folder_ / "link"));
  std::filesystem::create_symlink("blob", folder_ / "link");
  EXPECT_THAT([&] { return is_present(folder_ / "link"); }, fails_with("link is a link to blob, which does not exist"));
  write("blob", "text");
  EXPECT_TRUE(is_present(folder_ / "link"));

  std::filesystem::create_symlink("loop", folder_ / "loop");
  EXPECT_THAT([&] { return is_present(folder_ / "loop"); }, fails_with("cannot reach"));
  EXPECT_THAT([&] { return read_text_file(folder_); }, fails_with("Is a directory"));
}

}  // namespace
}  // namespace moebius
