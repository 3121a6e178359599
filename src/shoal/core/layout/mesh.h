#pragma once

namespace shoal::layout {

// The ranks as a grid. Consecutive ranks form a tensor-parallel group: they take the same rows, and each has
// its own share of the model. Each replica holds every share's training state once, cut into one slice per
// shard.
struct Mesh {
  int replicas = 1;
  int shards = 1;
  int tensor_ranks = 1;

  int data_ranks() const { return replicas * shards; }
  int size() const { return data_ranks() * tensor_ranks; }

  int tensor_rank_of(int rank) const { return rank % tensor_ranks; }
  int data_rank_of(int rank) const { return rank / tensor_ranks; }
  int replica_of(int rank) const { return data_rank_of(rank) / shards; }
  int shard_of(int rank) const { return data_rank_of(rank) % shards; }
};

}  // namespace shoal::layout
