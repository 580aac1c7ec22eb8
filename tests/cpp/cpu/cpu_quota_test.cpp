// Control groups, as folders made for the test.
#include "base/cpu_quota.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

namespace regard {
namespace {

class CpuQuota : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name, std::ios::app) << text << '\n';
  }

  void mount(const std::string& root, const std::string& name, const std::string& type_and_options) const {
    write("mountinfo",
          "37 36 0:33 " + root + ' ' + (folder_ / name).string() + " rw shared:9 - " + type_and_options);
  }

  int quota() const { return read_cpu_quota(folder_); }

 private:
  std::filesystem::path folder_ = testing::TempDir() + "regard-cgroups-" + std::to_string(getpid());
};

TEST_F(CpuQuota, IsUnlimitedWithoutGroups) { EXPECT_EQ(quota(), INT_MAX); }

TEST_F(CpuQuota, IsTheLeastOfAllAncestorsInVersion2) {
  mount("/", "unified", "cgroup2 cgroup2 rw");
  write("cgroup", "0::/pod/container");
  write("unified/pod/container/cpu.max", "max 100000");
  write("unified/other/cpu.max", "100000 100000");
  EXPECT_EQ(quota(), INT_MAX);
  write("unified/cpu.max", "800000 100000");
  EXPECT_EQ(quota(), 8);
  write("unified/pod/cpu.max", "250000 100000");
  EXPECT_EQ(quota(), 3);
}

TEST_F(CpuQuota, FollowsTheCpuControllerInVersion1) {
  mount("/", "cpuset", "cgroup cgroup rw,cpuset");
  mount("/", "cpu", "cgroup cgroup rw,cpu,cpuacct");
  write("cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/");
  write("cpu/cpu.cfs_quota_us", "-1");
  write("cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(quota(), INT_MAX);
  write("cpu/job/cpu.cfs_quota_us", "20000");
  write("cpu/job/cpu.cfs_period_us", "100000");
  EXPECT_EQ(quota(), 1);
}

TEST_F(CpuQuota, IsFoundWhereAContainerMountsOnlyItsOwnGroup) {
  mount("/docker/abc", "cpu", "cgroup cgroup rw,cpu");
  write("cgroup", "2:cpu:/docker/abc");
  write("cpu/cpu.cfs_quota_us", "200000");
  write("cpu/cpu.cfs_period_us", "50000");
  EXPECT_EQ(quota(), 4);
}

}  // namespace
}  // namespace regard
