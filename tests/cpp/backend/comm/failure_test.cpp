#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <gmock/gmock.h>

#include <array>
#include <future>
#include <vector>

#include "shoal/backend/comm/communicator.h"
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

// Rank 2 does nothing until the others are done.
void with_stuck_rank(const std::function<void(Communicator&)>& body) {
  const std::string job = testing::unique_job();
  const auto play = [&](int rank) {
    return std::async(std::launch::async,
                      [&, rank] { body(*join_local_ranks(job, rank, 3, {.stall = 1s})); });
  };
  std::array players = {play(0), play(1)};
  const std::shared_ptr<Communicator> stuck = join_local_ranks(job, 2, 3);
  for (std::future<void>& player : players) player.get();
}

TEST(Stall, NamesOnlyTheLateRankEvenInAnAwaitOnAnother) {
  std::atomic<int> stalls = 0;
  current_step = 7;
  const auto restore = c10::make_scope_exit([] { current_step = 0; });
  with_stuck_rank([&](Communicator& group) {
    try {
      group.await(0, "the next pass");
    } catch (const PeerLost&) {
      return;  // The other rank gave up first.
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), AllOf(::testing::StartsWith("rank 2 stalled for 1 s"),
                                      HasSubstr("the next pass\", in step 7")));
      ++stalls;
    }
  });
  EXPECT_GT(stalls, 0);
}

TEST(Stall, IsNotTheRootOfAnAwaitNorAnyRankWithoutALimit) {
  const std::string job = testing::unique_job();
  const auto play = [&](bool awaits, int rank) {
    const auto group = join_local_ranks(concat(job, "-", awaits), rank, 2, {.stall = awaits ? 1s : 0s});
    if (rank == 0) std::this_thread::sleep_for(1300ms);
    awaits ? group->await(0, "the user") : group->barrier("late");
  };
  std::vector<std::future<void>> players(4);
  for (int i = 0; i < 4; ++i) players[i] = std::async(std::launch::async, play, i < 2, i % 2);
  for (std::future<void>& player : players) EXPECT_NO_THROW(player.get());
}

auto join_in_background(const std::string& job, int rank, int size, std::chrono::seconds timeout = 20s) {
  return std::async(std::launch::async, join_local_ranks, job, rank, size, Timeouts{.join = timeout}).share();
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
