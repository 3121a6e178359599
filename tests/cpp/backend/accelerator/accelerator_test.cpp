#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

#include "shoal/backend/accelerator/detection.h"
#include "shoal/backend/accelerator/host_arena.h"
#include "shoal/backend/accelerator/side_stream.h"
#include "shoal/core/error.h"
#include "shoal/core/random.h"
#include "support/scratch.h"

namespace shoal::accelerator {
namespace {

TEST(FreeList, BlocksNeverOverlapAndAllComeBack) {
  FreeList blocks;
  std::vector<std::pair<size_t, size_t>> live;  // Start and end.
  const RandomKey key(5);
  for (uint64_t turn = 0; turn < 5000 || !live.empty(); ++turn) {
    if (live.empty() || (turn < 5000 && key.uniform(2 * turn) < 0.52)) {
      const size_t size = 1 + key.bits(2 * turn + 1) % 100;
      const size_t start = blocks.allocate(size);
      for (const auto& [begin, end] : live) ASSERT_TRUE(end <= start || start + size <= begin);
      ASSERT_LE(start + size, blocks.top());
      live.emplace_back(start, start + size);
    } else {
      std::swap(live[key.bits(2 * turn + 1) % live.size()], live.back());
      blocks.free(live.back().first);
      live.pop_back();
    }
  }
  EXPECT_EQ(blocks.top(), 0);
}

TEST(FreeList, UsesTheSmallestHoleThatFits) {
  FreeList blocks;
  for (const size_t size : {50, 1, 20, 1, 5, 1}) blocks.allocate(size);
  for (const size_t start : {0, 51, 72}) blocks.free(start);
  EXPECT_EQ(blocks.allocate(10), 51);
}

TEST(Detection, PrefersAVisibleGpuUnlessToldOtherwise) {
  for (const char* variable : {"SHOAL_ACCELERATOR", "DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES"}) {
    ::unsetenv(variable);
  }
  const testing::ScratchFolder root;
  const auto chosen = [&] { return choose_kind(root.path()).kind; };
  const auto add_intel_gpu = [&](const std::string& node, const std::string& address) {
    for (const std::string& folder : {concat("dev/dri"), "sys/class/drm/" + node, "pci/" + address}) {
      fs::create_directories(root.path() / folder);
    }
    root.write("dev/dri/" + node, "");
    root.write("pci/" + address + "/vendor", "0x8086\n");
    fs::create_symlink(root.path() / "pci" / address, root.path() / "sys/class/drm" / node / "device");
  };
  add_intel_gpu("renderD128", "0000:00:02.0");
  root.write("dev/nvidiactl", "");
  EXPECT_EQ(chosen(), "cpu");
  add_intel_gpu("renderD129", "0000:03:00.0");
  EXPECT_EQ(chosen(), "xpu");
  root.write("dev/nvidia3", "");
  EXPECT_EQ(chosen(), "cuda");
  ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
  EXPECT_EQ(chosen(), "xpu");
  ::setenv("DS_ACCELERATOR", "tpu", 1);
  EXPECT_THAT(chosen, testing::is_rejected_with("DS_ACCELERATOR is \"tpu\""));
  ::setenv("SHOAL_ACCELERATOR", "CPU", 1);
  EXPECT_EQ(chosen(), "cpu");
}

TEST(Placement, TakesAnyLocalRankThatNamesAVisibleGpu) {
  const std::pair<const char*, const char*> place[] = {
      {"RANK", "5"}, {"WORLD_SIZE", "8"}, {"LOCAL_RANK", "5"}, {"LOCAL_WORLD_SIZE", "8"}};
  for (const auto& [name, value] : place) ::setenv(name, value, 1);
  EXPECT_EQ(gpu_index(8), 5);
  EXPECT_THROW(gpu_index(1), InputError);
  ::setenv("LOCAL_RANK", "0", 1);
  EXPECT_EQ(gpu_index(1), 0);
  for (const auto& [name, value] : place) ::unsetenv(name);
}

TEST(SideStream, RunsInOrderAndStopsAtTheFirstFailure) {
  std::vector<int> done;
  SideStream stream;
  stream.submit([&] { done.push_back(1); });
  stream.submit([&] { done.push_back(2); });
  stream.submit([] { reject("the first failure"); });
  EXPECT_THROW(stream.submit([&] { done.push_back(3); }).get(), InputError);
  EXPECT_THAT(done, ::testing::ElementsAre(1, 2));
}

}  // namespace
}  // namespace shoal::accelerator
