#pragma once

namespace shoal::layout {

// The ranks as a grid. Each replica holds all the training state once, cut into one slice per shard.
struct Mesh {
  int replicas = 1;
  int shards = 1;

  int size() const { return replicas * shards; }
  int rank_at(int replica, int shard) const { return replica * shards + shard; }
  int replica_of(int rank) const { return rank / shards; }
  int shard_of(int rank) const { return rank % shards; }
};

}  // namespace shoal::layout
