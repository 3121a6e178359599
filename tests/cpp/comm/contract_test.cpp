#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <functional>
#include <vector>

#include "shoal/base/random.h"
#include "shoal/comm/local/region.h"
#include "support/ranks.h"

namespace shoal::comm {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

struct Group {
  const char* name;
  int size;
  bool is_shared;
};

// In fp32 elements: none, a few, one buffer exactly, and several buffers with a ragged end.
constexpr int64_t kBuffer = Region::kBufferBytes / 4;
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

  static void on_each_rank(const std::function<void(Communicator&)>& body) {
    if (!GetParam().is_shared) return body(*single_rank());
    testing::run_ranks(size(), [&](const std::shared_ptr<Communicator>& group) { body(*group); });
  }
};

TEST_P(Contract, RanksAreNumberedFromZero) {
  std::vector<std::atomic<int>> sizes(size());
  on_each_rank([&](Communicator& group) { sizes.at(group.rank()) += group.size(); });
  for (const auto& seen : sizes) EXPECT_EQ(seen, size());
}

TEST_P(Contract, AllReduceGivesTheBitsOfTheSumInRankOrder) {
  for (const at::ScalarType type : kReducibleTypes) {
    for (const int64_t count : kCounts) {
      const at::Tensor sums = random_rows(size(), count, type);
      const at::Tensor maxima = sums.clone();
      const at::Tensor sum = sum_in_rank_order(sums).expand_as(sums).clone();
      const at::Tensor maximum = maxima.amax(0).expand_as(maxima);
      on_each_rank([&](Communicator& group) {
        group.all_reduce(sums[group.rank()], Reduction::Sum, "sums");
        group.all_reduce(maxima[group.rank()], Reduction::Max, "maxima");
      });
      EXPECT_TRUE(sums.equal(sum)) << count << " " << type;
      EXPECT_TRUE(maxima.equal(maximum)) << count << " " << type;
    }
  }
}

TEST_P(Contract, MaxKeepsANaNFromAnyRank) {
  const at::Tensor rows = at::ones({size(), size()}).fill_diagonal_(NAN);
  on_each_rank(
      [&](Communicator& group) { group.all_reduce(rows[group.rank()], Reduction::Max, "overflow"); });
  EXPECT_TRUE(rows.isnan().all().item<bool>());
}

TEST_P(Contract, AllGatherJoinsThePartsInOrder) {
  for (const at::ScalarType type : {at::kFloat, at::kChar}) {
    for (const int64_t count : kCounts) {
      const at::Tensor parts = random_rows(size(), count, type);
      const at::Tensor apart = at::zeros({size(), size(), count}, type);
      const at::Tensor in_place = at::zeros_like(apart);
      for (int rank = 0; rank < size(); ++rank) in_place[rank][rank].copy_(parts[rank]);
      on_each_rank([&](Communicator& group) {
        const int rank = group.rank();
        group.all_gather(apart[rank], parts[rank], "apart");
        group.all_gather(in_place[rank], in_place[rank][rank], "in place");
      });
      EXPECT_TRUE(apart.equal(parts.expand_as(apart))) << count << " " << type;
      EXPECT_TRUE(in_place.equal(parts.expand_as(apart))) << count << " " << type;
    }
  }
}

TEST_P(Contract, ReduceScatterGivesEachRankItsSliceOfTheSum) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    for (const int64_t count : kCounts) {
      const at::Tensor wholes = random_rows(size(), size() * count, type).view({size(), size(), count});
      const at::Tensor sum = sum_in_rank_order(wholes).clone();
      const at::Tensor parts = at::zeros_like(sum);
      on_each_rank([&](Communicator& group) {
        const int rank = group.rank();
        group.reduce_scatter(parts[rank], wholes[rank], "apart");
        group.reduce_scatter(wholes[rank][rank], wholes[rank], "in place");
      });
      EXPECT_TRUE(parts.equal(sum)) << count << " " << type;
      EXPECT_TRUE(wholes.diagonal().t().equal(sum)) << count << " " << type;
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
      const at::Tensor expected = rows[root].clone().expand_as(rows);
      on_each_rank([&](Communicator& group) { group.broadcast(rows[group.rank()], root, "values"); });
      EXPECT_TRUE(rows.equal(expected)) << count << " from " << root;
    }
  }
}

TEST_P(Contract, NoRankPassesABarrierBeforeAllReachIt) {
  std::atomic<int> arrivals = 0;
  on_each_rank([&](Communicator& group) {
    for (int turn = 1; turn <= 100; ++turn) {
      ++arrivals;
      group.barrier("turn");
      EXPECT_GE(arrivals, turn * size());
    }
  });
}

// A buffer reused too soon would show here, as ranks run ahead of each other at random.
TEST_P(Contract, BackToBackCallsDoNotMix) {
  on_each_rank([&](Communicator& group) {
    const at::Tensor values = at::empty({3001}, at::kLong);
    for (int64_t turn = 0; turn < 200; ++turn) {
      if (RandomKey(group.rank()).uniform(turn) < 0.1) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
      group.all_reduce(values.fill_(turn + group.rank()), Reduction::Sum, "turn");
      ASSERT_TRUE(values.eq(turn * size() + size() * (size() - 1) / 2).all().item<bool>());
    }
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
      return ThrowsMessage<Error>(::testing::AllOf(HasSubstr("\"weights\""), HasSubstr(problem)));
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
    EXPECT_THAT([&] { group.all_reduce(whole.to(at::kInt), Reduction::Sum, "weights"); }, refused("int64"));
    EXPECT_THAT([&] { group.all_to_all(whole, fours, whole, fours, "weights"); }, refused("overlap"));
    EXPECT_THAT([&] { group.all_to_all(whole, threes, whole.clone(), fours, "weights"); }, refused("split"));
    EXPECT_THAT([&] { group.all_to_all(at::zeros({3 * size()}), threes, whole, fours, "weights"); },
                refused("sends itself 4"));
  });
}

INSTANTIATE_TEST_SUITE_P(Groups, Contract,
                         ::testing::Values(Group{"Single", 1, false}, Group{"Shared1", 1, true},
                                           Group{"Shared2", 2, true}, Group{"Shared3", 3, true},
                                           Group{"Shared5", 5, true}),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace shoal::comm
