// The ranks are threads. Under a launcher they are its processes instead, which is how test_transports.py
// runs this suite over MPI. So each rank checks its own results, and shares no memory with the others.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <functional>
#include <future>
#include <vector>

#include "shoal/backend/comm/exchange.h"
#include "shoal/core/random.h"
#include "shoal/core/rank_environment.h"
#include "support/ranks.h"

namespace shoal::comm {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

enum class Ranks { Single, Threads, Launched };

struct Group {
  const char* name;
  int size;
  Ranks ranks;
};

std::vector<Group> groups() {
  if (const auto info = rank_from_environment()) return {{"Launched", info->world_size, Ranks::Launched}};
  return {{"Single", 1, Ranks::Single},
          {"Shared1", 1, Ranks::Threads},
          {"Shared2", 2, Ranks::Threads},
          {"Shared3", 3, Ranks::Threads},
          {"Shared5", 5, Ranks::Threads}};
}

Communicator& launched_world() {
  static const std::shared_ptr<Communicator> world = join_world();
  return *world;
}

// In fp32 elements: none, a few, one buffer exactly, and several buffers with a ragged end.
constexpr int64_t kBuffer = Exchange::kMaxMessageBytes / 4;
constexpr int64_t kCounts[] = {0, 1, 7, 1031, 4099, kBuffer, 2 * kBuffer + 67};
constexpr at::ScalarType kReducibleTypes[] = {at::kFloat, at::kDouble, at::kLong, at::kBFloat16, at::kHalf};

// Row r belongs to rank r. Sums of these round, so their order shows in the result.
at::Tensor random_rows(int ranks, int64_t count, at::ScalarType type) {
  const at::Tensor rows = at::empty({ranks, count}, at::kDouble);
  const RandomKey key(count);
  const double scale = type == at::kLong ? 0x1p58 : 20;
  double* values = rows.data_ptr<double>();
  for (int64_t i = 0; i < ranks * count; ++i) values[i] = (key.uniform(i) - 0.5) * scale;
  return rows.to(type);
}

at::Tensor sum_in_rank_order(const at::Tensor& rows) {
  const at::Tensor wide = rows.itemsize() == 2 ? rows.to(at::kFloat) : rows;
  at::Tensor total = wide[0];
  for (int64_t rank = 1; rank < rows.size(0); ++rank) total = total + wide[rank];
  return total.to(rows.scalar_type());
}

class Contract : public ::testing::TestWithParam<Group> {
 protected:
  static int size() { return GetParam().size; }

  // The group is new, and a rank leaves it when its body returns.
  static void on_each_rank(const std::function<void(Communicator&)>& body) {
    if (GetParam().ranks == Ranks::Single) return body(*single_rank());
    if (GetParam().ranks == Ranks::Launched) return body(*launched_world().split(0, "a test"));
    testing::run_ranks(size(), [&](const std::shared_ptr<Communicator>& group) { body(*group); });
  }
};

TEST_P(Contract, AllReduceGivesTheBitsOfTheSumInRankOrder) {
  for (const at::ScalarType type : kReducibleTypes) {
    for (const int64_t count : kCounts) {
      const at::Tensor rows = random_rows(size(), count, type);
      const at::Tensor expected_sum = sum_in_rank_order(rows);
      const at::Tensor expected_maximum = rows.amax(0);
      on_each_rank([&](Communicator& group) {
        const at::Tensor sum = rows[group.rank()].clone();
        const at::Tensor maximum = sum.clone();
        group.all_reduce(sum, Reduction::Sum, "sums");
        group.all_reduce(maximum, Reduction::Max, "maxima");
        EXPECT_TRUE(sum.equal(expected_sum)) << count << " " << type;
        EXPECT_TRUE(maximum.equal(expected_maximum)) << count << " " << type;
      });
    }
  }
}

TEST_P(Contract, MaxKeepsANaNFromAnyRank) {
  on_each_rank([&](Communicator& group) {
    const at::Tensor values = at::ones({size(), size()}).fill_diagonal_(NAN)[group.rank()];
    group.all_reduce(values, Reduction::Max, "overflow");
    EXPECT_TRUE(values.isnan().all().item<bool>());
  });
}

TEST_P(Contract, AllGatherJoinsThePartsInOrder) {
  for (const at::ScalarType type : {at::kFloat, at::kChar}) {
    for (const int64_t count : kCounts) {
      const at::Tensor parts = random_rows(size(), count, type);
      on_each_rank([&](Communicator& group) {
        const at::Tensor apart = at::zeros_like(parts);
        const at::Tensor in_place = at::zeros_like(parts);
        group.all_gather(apart, parts[group.rank()], "apart");
        group.all_gather(in_place, in_place[group.rank()].copy_(parts[group.rank()]), "in place");
        EXPECT_TRUE(apart.equal(parts)) << count << " " << type;
        EXPECT_TRUE(in_place.equal(parts)) << count << " " << type;
      });
    }
  }
}

TEST_P(Contract, ReduceScatterGivesEachRankItsSliceOfTheSum) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    for (const int64_t count : kCounts) {
      const at::Tensor wholes = random_rows(size(), size() * count, type).view({size(), size(), count});
      const at::Tensor sum = sum_in_rank_order(wholes).clone();
      on_each_rank([&](Communicator& group) {
        const int rank = group.rank();
        const at::Tensor part = at::zeros({count}, type);
        group.reduce_scatter(part, wholes[rank], "apart");
        group.reduce_scatter(wholes[rank][rank], wholes[rank], "in place");
        EXPECT_TRUE(part.equal(sum[rank])) << count << " " << type;
        EXPECT_TRUE(wholes[rank][rank].equal(sum[rank])) << count << " " << type;
      });
    }
  }
}

TEST_P(Contract, AllToAllDeliversUnevenAndEmptyRuns) {
  for (int seed = 0; seed < 12; ++seed) {
    const auto run_of = [&](int sender, int receiver) {
      const int pair = sender * size() + receiver;
      const int64_t count = seed == 0 ? 0 : kCounts[RandomKey(seed).bits(pair) % std::size(kCounts)];
      return at::arange(count, at::kInt) + (pair << 24);
    };
    on_each_rank([&](Communicator& group) {
      std::vector<at::Tensor> outgoing;
      std::vector<at::Tensor> incoming;
      std::vector<int64_t> send_counts;
      std::vector<int64_t> receive_counts;
      for (int peer = 0; peer < size(); ++peer) {
        send_counts.push_back(outgoing.emplace_back(run_of(group.rank(), peer)).numel());
        receive_counts.push_back(incoming.emplace_back(run_of(peer, group.rank())).numel());
      }
      const at::Tensor expected = at::cat(incoming);
      const at::Tensor received = at::full_like(expected, -1);
      group.all_to_all(received, receive_counts, at::cat(outgoing), send_counts, "tokens");
      EXPECT_TRUE(received.equal(expected)) << "seed " << seed;
    });
  }
}

TEST_P(Contract, BroadcastCopiesTheRootsValues) {
  for (int root = 0; root < size(); ++root) {
    for (const int64_t count : kCounts) {
      const at::Tensor rows = random_rows(size(), count, at::kFloat);
      on_each_rank([&](Communicator& group) {
        const at::Tensor values = rows[group.rank()].clone();
        group.broadcast(values, root, "values");
        EXPECT_TRUE(values.equal(rows[root])) << count << " from " << root;
      });
    }
  }
}

TEST_P(Contract, ACallMayExceed2GiB) {
  if (size() != 2) GTEST_SKIP() << "once is enough";
  on_each_rank([&](Communicator& group) {
    const at::Tensor values = at::empty({(int64_t{1} << 31) + 5}, at::kByte);
    values[-1] = group.rank() + 7;
    group.broadcast(values, 0, "a large tensor");
    EXPECT_EQ(values[-1].item<int>(), 7);
  });
}

// The steady clock is the same for all processes of a machine.
TEST_P(Contract, NoRankPassesABarrierOrAnAwaitBeforeAllReachIt) {
  const auto now = [] {
    return at::full({1}, std::chrono::steady_clock::now().time_since_epoch().count(), at::kLong);
  };
  on_each_rank([&](Communicator& group) {
    for (int turn = 0; turn < 2 * size(); ++turn) {
      if (group.rank() == turn / 2) std::this_thread::sleep_for(3ms);
      const at::Tensor last_arrival = now();
      turn % 2 == 0 ? group.barrier("turn") : group.await(turn / 2, "turn");
      const at::Tensor departure = now();
      group.all_reduce(last_arrival, Reduction::Max, "arrivals");
      EXPECT_GE(departure.item<int64_t>(), last_arrival.item<int64_t>());
    }
  });
}

// A buffer reused too soon, or a message to the wrong group, would show here: ranks run ahead at random.
TEST_P(Contract, CallsDoNotMixWithinAGroupOrBetweenGroupsOnOtherThreads) {
  const auto take_turns = [](Communicator& group, int seed) {
    const at::Tensor values = at::empty({3001}, at::kLong);
    int wrong_sums = 0;
    for (int64_t turn = seed; turn < seed + 100; ++turn) {
      if (RandomKey(group.rank()).uniform(turn) < 0.1) std::this_thread::sleep_for(100us);
      group.all_reduce(values.fill_(turn + group.rank()), Reduction::Sum, "turn");
      wrong_sums += !values.eq(turn * size() + size() * (size() - 1) / 2).all().item<bool>();
    }
    EXPECT_EQ(wrong_sums, 0);
  };
  on_each_rank([&](Communicator& group) {
    const std::shared_ptr<Communicator> twin = group.split(0, "the side stream");
    auto side = std::async(std::launch::async, [&] { take_turns(*twin->split(0, "at once"), 1000); });
    take_turns(*group.split(0, "at once"), 0);
    side.get();
  });
}

TEST_P(Contract, SplitGroupsTheRanksOfEachColorInOrder) {
  on_each_rank([&](Communicator& group) {
    const std::shared_ptr<Communicator> half = group.split(-(group.rank() % 2), "halves")->split(7, "again");
    const at::Tensor members = at::empty({half->size()}, at::kLong);
    half->await(0, "the user");
    half->all_gather(members, at::full({1}, group.rank(), at::kLong), "members");
    EXPECT_TRUE(members.equal(at::arange(group.rank() % 2, size(), 2)));
  });
}

TEST_P(Contract, BadArgumentsAreRefusedWithThePurpose) {
  on_each_rank([&](Communicator& group) {
    const auto refused = [](const char* problem) {
      return ThrowsMessage<Error>(AllOf(HasSubstr("\"weights\""), HasSubstr(problem)));
    };
    const at::Tensor buffer = at::zeros({4 * size() + 1});
    const at::Tensor whole = buffer.narrow(0, 0, 4 * size());
    const at::Tensor released = at::zeros({4});
    released.storage().set_nbytes(0);
    const std::vector<int64_t> fours(size(), 4);
    const std::vector<int64_t> threes(size(), 3);
    const auto gather = [&](const at::Tensor& part) {
      return [&, part] { group.all_gather(whole, part, "weights"); };
    };
    EXPECT_THAT(gather(at::zeros({5})), refused("parts of 5"));
    EXPECT_THAT(gather(at::zeros({4}, at::kInt)), refused("other tensor is Int"));
    EXPECT_THAT(gather(at::zeros({2, 2}).t()), refused("contiguous"));
    EXPECT_THAT(gather(buffer.narrow(0, 1, 4)), refused("overlaps"));
    EXPECT_THAT(gather(released), refused("released"));
    EXPECT_THAT([&] { group.broadcast({}, 0, "weights"); }, refused("undefined"));
    EXPECT_THAT([&] { group.broadcast(whole, size(), "weights"); }, refused("last rank"));
    EXPECT_THAT([&] { group.await(-1, "weights"); }, refused("last rank"));
    EXPECT_THAT([&] { group.all_reduce(whole.to(at::kInt), Reduction::Sum, "weights"); }, refused("int64"));
    EXPECT_THAT([&] { group.all_to_all(whole, fours, whole, fours, "weights"); }, refused("overlap"));
    EXPECT_THAT([&] { group.all_to_all(whole, threes, whole.clone(), fours, "weights"); }, refused("split"));
    EXPECT_THAT([&] { group.all_to_all(at::zeros({3 * size()}), threes, whole, fours, "weights"); },
                refused("sends itself 4"));
  });
}

// On the first three ranks.
class Failure : public Contract {
 protected:
  void SetUp() override {
    if (size() < 3) GTEST_SKIP();
  }

  static void on_three_ranks(const std::function<void(Communicator&)>& body) {
    on_each_rank([&](Communicator& group) {
      const std::shared_ptr<Communicator> three = group.split(group.rank() < 3, "three");
      if (group.rank() < 3) body(*three);
    });
  }

  // The last rank is the odd one. Every rank must name both sides.
  static void expect_mismatch(const std::function<void(Communicator&, bool odd)>& call,
                              const std::string& usual, const std::string& odd) {
    on_three_ranks([&](Communicator& group) {
      EXPECT_THAT([&] { call(group, group.rank() == 2); },
                  ThrowsMessage<Error>(AllOf(HasSubstr("disagree"), HasSubstr(usual), HasSubstr(odd))));
    });
  }
};

TEST_P(Failure, MismatchOfOperation) {
  expect_mismatch(
      [](Communicator& group, bool odd) {
        odd ? group.barrier("x") : group.all_gather(at::zeros({3}), at::zeros({1}), "x");
      },
      "rank 0 called the all-gather of 3 Float values", "rank 2 called the barrier");
}

TEST_P(Failure, MismatchOfSizeEvenIfOneSideIsEmpty) {
  expect_mismatch([](Communicator& group,
                     bool odd) { group.all_reduce(at::zeros({odd ? 0 : 999999}), Reduction::Sum, "x"); },
                  "of 999999 Float", "of 0 Float");
}

TEST_P(Failure, MismatchOfTypeWithTheSameWidth) {
  expect_mismatch([](Communicator& group,
                     bool odd) { group.broadcast(at::zeros({4}, odd ? at::kHalf : at::kBFloat16), 0, "x"); },
                  "4 BFloat16", "4 Half");
}

TEST_P(Failure, MismatchOfReduction) {
  expect_mismatch(
      [](Communicator& group, bool odd) {
        group.all_reduce(at::zeros({4}), odd ? Reduction::Max : Reduction::Sum, "x");
      },
      "(sum)", "(max)");
}

TEST_P(Failure, MismatchOfRoot) {
  expect_mismatch([](Communicator& group, bool odd) { group.broadcast(at::zeros({4}), odd ? 1 : 0, "x"); },
                  "from rank 0", "from rank 1");
}

TEST_P(Failure, MismatchOfPurpose) {
  expect_mismatch([](Communicator& group, bool odd) { group.barrier(odd ? "layers.4" : "layers.3"); },
                  "\"layers.3\"", "\"layers.4\"");
  const std::string stem(1000, 'x');
  expect_mismatch([&](Communicator& group, bool odd) { group.barrier(stem + (odd ? "a" : "b")); }, "xxx",
                  "xxx");
}

TEST_P(Failure, MismatchOfCountsReachesTheRankThatHasNoPartInIt) {
  expect_mismatch(
      [](Communicator& group, bool odd) {
        const std::vector<int64_t> send_counts = {1, 1, 1};
        const std::vector<int64_t> receive_counts = {1, odd ? 5 : 1, 1};
        group.all_to_all(at::zeros({odd ? 7 : 3}), receive_counts, at::zeros({3}), send_counts, "x");
      },
      "rank 1 sends 1", "rank 2 expects 5");
}

TEST_P(Failure, ARankThatLeavesASubgroupIsNamedAsInTheWholeJob) {
  on_three_ranks([](Communicator& group) {
    std::shared_ptr<Communicator> pair = group.split(group.rank() > 0, "a pair");
    if (group.rank() == 1) {
      EXPECT_THAT([&] { pair->await(1, "the user"); },
                  ThrowsMessage<PeerLost>(
                      AllOf(HasSubstr("rank 2 ended or left while rank 1"), HasSubstr("the user"))));
    }
    pair.reset();
    group.barrier("the parent group still works");
  });
}

std::string name_of(const ::testing::TestParamInfo<Group>& test) { return test.param.name; }

INSTANTIATE_TEST_SUITE_P(Groups, Contract, ::testing::ValuesIn(groups()), name_of);
INSTANTIATE_TEST_SUITE_P(Groups, Failure, ::testing::Values(groups().back()), name_of);

}  // namespace
}  // namespace shoal::comm
