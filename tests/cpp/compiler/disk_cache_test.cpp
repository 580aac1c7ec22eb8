#include "arch/cuda/compiler/disk_cache.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "capi/small_call.hpp"

namespace regard::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCache : public testing::Test {
 protected:
  ~DiskCache() override { fs::remove_all(root_); }

  // Returns whether the value had to be made.
  static bool makes(const std::string& key) {
    const std::string value = std::string("\0code\0", 6) + key;
    bool made = false;
    const auto make = [&] {
      made = true;
      return std::string(value);
    };
    EXPECT_EQ(cached_on_disk(key, make), value);
    return made;
  }

  const fs::path& root() const { return root_; }
  fs::path folder() const { return root_ / "new" / "cache"; }
  fs::path only_file() const {
    EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
    return *fs::directory_iterator(folder());
  }

 private:
  static fs::path make_root() {
    std::string path = testing::TempDir() + "regard-XXXXXX";
    return mkdtemp(path.data());
  }

  fs::path root_ = make_root();
  test::ScopedVariable chosen_{"REGARD_CACHE_DIR", folder().c_str()};
};

TEST_F(DiskCache, MakesEachValueOnceAndKeepsItPrivate) {
  EXPECT_TRUE(makes("a"));
  EXPECT_FALSE(makes("a"));
  EXPECT_EQ(fs::status(folder()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(only_file()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(makes("b"));
  EXPECT_FALSE(makes("a"));
}

TEST_F(DiskCache, ReplacesAFileThatIsCutOrChangedAnywhere) {
  makes("key");
  const fs::path file = only_file();
  const auto size = static_cast<std::streamoff>(fs::file_size(file));
  for (std::streamoff place = 0; place < size; ++place) {
    std::fstream(file).seekp(place).put('?');
    EXPECT_TRUE(makes("key")) << place;
    fs::resize_file(file, place);
    EXPECT_TRUE(makes("key")) << place;
  }
  EXPECT_FALSE(makes("key"));
}

TEST_F(DiskCache, TrustsNoFileOfAnotherKeyOrThatOthersCanWrite) {
  makes("a");
  fs::rename(only_file(), root() / "a");
  makes("b");
  fs::rename(root() / "a", only_file());
  EXPECT_TRUE(makes("b"));
  fs::permissions(only_file(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_TRUE(makes("b"));
  EXPECT_FALSE(makes("b"));
}

TEST_F(DiskCache, DoesWithoutAFolderThatCannotBeMade) {
  std::ofstream(root() / "new") << "a file in its way";
  EXPECT_TRUE(makes("a"));
  EXPECT_TRUE(makes("a"));
}

TEST_F(DiskCache, IsInTheUsersCacheByDefault) {
  const test::ScopedVariable unchosen("REGARD_CACHE_DIR", "");
  const test::ScopedVariable users("XDG_CACHE_HOME", root().c_str());
  makes("a");
  EXPECT_FALSE(fs::is_empty(root() / "regard"));
}

TEST_F(DiskCache, LeavesOneSoundFileAfterManyWriters) {
  std::vector<std::jthread> writers(8);
  for (std::jthread& writer : writers) writer = std::jthread([] { makes("a"); });
  writers.clear();
  EXPECT_EQ(only_file().extension(), ".kernel");
  EXPECT_FALSE(makes("a"));
}

}  // namespace
}  // namespace regard::cuda
