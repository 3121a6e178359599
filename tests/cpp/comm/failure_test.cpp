#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <future>
#include <vector>

#include "support/ranks.h"
#include "support/scratch.h"

namespace shoal::comm {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::is_rejected_with;
using testing::run_ranks;
using ::testing::ThrowsMessage;

// The last of three ranks is the odd one. Every rank must name both sides.
void expect_mismatch(const std::function<void(Communicator&, bool odd)>& call, const std::string& usual,
                     const std::string& odd) {
  run_ranks(3, [&](const std::shared_ptr<Communicator>& group) {
    EXPECT_THAT([&] { call(*group, group->rank() == 2); },
                ThrowsMessage<Error>(AllOf(HasSubstr("disagree"), HasSubstr(usual), HasSubstr(odd))));
  });
}

TEST(Mismatch, OfOperation) {
  expect_mismatch(
      [](Communicator& group, bool odd) {
        odd ? group.barrier("x") : group.all_gather(at::zeros({3}), at::zeros({1}), "x");
      },
      "rank 0 called the all-gather of 3 Float values", "rank 2 called the barrier");
}

TEST(Mismatch, OfSizeEvenIfOneSideIsEmpty) {
  expect_mismatch([](Communicator& group,
                     bool odd) { group.all_reduce(at::zeros({odd ? 0 : 999999}), Reduction::Sum, "x"); },
                  "of 999999 Float", "of 0 Float");
}

TEST(Mismatch, OfTypeWithTheSameWidth) {
  expect_mismatch([](Communicator& group,
                     bool odd) { group.broadcast(at::zeros({4}, odd ? at::kHalf : at::kBFloat16), 0, "x"); },
                  "4 BFloat16", "4 Half");
}

TEST(Mismatch, OfReduction) {
  expect_mismatch(
      [](Communicator& group, bool odd) {
        group.all_reduce(at::zeros({4}), odd ? Reduction::Max : Reduction::Sum, "x");
      },
      "(sum)", "(max)");
}

TEST(Mismatch, OfRoot) {
  expect_mismatch([](Communicator& group, bool odd) { group.broadcast(at::zeros({4}), odd ? 1 : 0, "x"); },
                  "from rank 0", "from rank 1");
}

TEST(Mismatch, OfPurpose) {
  expect_mismatch([](Communicator& group, bool odd) { group.barrier(odd ? "layers.4" : "layers.3"); },
                  "\"layers.3\"", "\"layers.4\"");
  const std::string stem(1000, 'x');
  expect_mismatch([&](Communicator& group, bool odd) { group.barrier(stem + (odd ? "a" : "b")); }, "xxx",
                  "xxx");
}

TEST(Mismatch, OfCountsReachesTheRankThatHasNoPartInIt) {
  expect_mismatch(
      [](Communicator& group, bool odd) {
        const std::vector<int64_t> send_counts = {1, 1, 1};
        const std::vector<int64_t> receive_counts = {1, odd ? 5 : 1, 1};
        group.all_to_all(at::zeros({odd ? 7 : 3}), receive_counts, at::zeros({3}), send_counts, "x");
      },
      "rank 1 sends 1", "rank 2 expects 5");
}

TEST(LostPeer, IsNoticedWhileAnotherRankIsStillBusy) {
  std::promise<void> noticed;
  run_ranks(3, [&](const std::shared_ptr<Communicator>& group) {
    if (group->rank() == 0) noticed.get_future().wait();
    if (group->rank() != 1) return;
    EXPECT_THAT([&] { group->barrier("the save"); },
                ThrowsMessage<PeerLost>(AllOf(HasSubstr("rank 2 ended or left"), HasSubstr("the save"))));
    noticed.set_value();
  });
}

TEST(LostPeer, IsNotASlowOne) {
  const auto body = [](const std::shared_ptr<Communicator>& group) {
    if (group->rank() == 1) std::this_thread::sleep_for(200ms);
    group->barrier("late");
  };
  EXPECT_NO_THROW(run_ranks(3, body));
}

TEST(LostPeer, DoesNotHideItsCause) {
  const auto body = [](const std::shared_ptr<Communicator>& group) {
    require(group->rank() != 1, "the cause");
    group->barrier("never");
  };
  EXPECT_THAT([&] { run_ranks(3, body); }, is_rejected_with("the cause"));
}

auto join_in_background(const std::string& job, int rank, int size, std::chrono::seconds timeout = 20s) {
  return std::async(std::launch::async, join_local_ranks, job, rank, size, timeout).share();
}

TEST(Joining, NamesTheRankThatNeverCame) {
  const std::string job = testing::unique_job();
  const auto host = join_in_background(job, 0, 3, 1s);
  const auto guest = join_in_background(job, 2, 3);
  const auto alone = join_in_background(testing::unique_job(), 1, 2, 1s);
  EXPECT_THAT([&] { host.get(); }, ThrowsMessage<Error>(HasSubstr("rank 1 of 3 did not join")));
  EXPECT_THAT([&] { guest.get(); }, ThrowsMessage<Error>(HasSubstr("rank 1 of 3 did not join")));
  EXPECT_THAT([&] { alone.get(); }, ThrowsMessage<Error>(HasSubstr("rank 0 of 2 did not join")));
}

TEST(Joining, RefusesRanksThatDifferOnTheSize) {
  const std::string job = testing::unique_job();
  const auto guest = join_in_background(job, 1, 3);
  EXPECT_THAT([&] { join_local_ranks(job, 0, 2); },
              is_rejected_with("expects 2 ranks, but rank 1 expects 3"));
  EXPECT_THAT([&] { guest.get(); }, ThrowsMessage<Error>(HasSubstr("WORLD_SIZE")));
}

TEST(Joining, RefusesARankThatComesTwice) {
  const std::string job = testing::unique_job();
  const auto guests = {join_in_background(job, 1, 3), join_in_background(job, 1, 3)};
  EXPECT_THAT([&] { join_local_ranks(job, 0, 3); }, is_rejected_with("already has a rank 1"));
  for (const auto& guest : guests) EXPECT_THROW(guest.get(), Error);
}

TEST(Joining, KeepsJobsApartAndLetsANameBeUsedAgain) {
  const std::string stem = testing::unique_job() + std::string(300, 'x');
  const auto play = [&](int job, int rank) {
    for (int turn = 0; turn < 5; ++turn) {
      const at::Tensor value = at::full({1}, job, at::kLong);
      join_local_ranks(concat(stem, job), rank, 2)->all_reduce(value, Reduction::Sum, "job");
      EXPECT_EQ(value.item<int64_t>(), 2 * job);
    }
  };
  std::vector<std::future<void>> players(4);
  for (int i = 0; i < 4; ++i) players[i] = std::async(std::launch::async, play, i / 2, i % 2);
  for (std::future<void>& player : players) player.get();
}

}  // namespace
}  // namespace shoal::comm
