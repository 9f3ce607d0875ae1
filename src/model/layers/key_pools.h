// The pooled indexer scores pools of neighbouring keys. A query selects among the pools that it sees whole, and always
// takes its tail: the tokens after the last of those.
#pragma once

#include "ops/attention.h"

namespace gloam {

// The same problem as an unpooled one, over pools and with the queries in another order. A sample's queries whose
// positions differ by the pool size see one more pool each, just as the queries of a run see one more key each.
class KeyPools {
 public:
  // The pools' keys are yet to be computed from `members`, or lie in a KV cache from each sequence's first key on.
  enum Keys : uint8_t { kFromMembers, kInCache };

  KeyPools(const ops::Runs& runs, int64_t pool_size, at::Device device, Keys keys = kFromMembers);

  // [pools, pool size], int64: the keys of each pool that some query sees.
  const Tensor& members() const { return members_; }

  // [pools], int64: the rows in which ops::Student has their keys.
  const Tensor& student_rows() const { return student_rows_; }

  // The queries that see a whole pool, and their runs over the pools.
  const Tensor& query_rows() const { return query_rows_; }
  const ops::Runs& runs() const { return runs_; }

  // From those queries' selection of pools to all queries' selection of tokens, [queries, (slots + 1) * pool size - 1].
  Tensor to_tokens(const Tensor& pools) const;
  // The reverse. It looks only at where each selected pool starts.
  Tensor to_pools(const Tensor& tokens) const;

 private:
  int64_t size_;
  Tensor seen_;  // [queries, 1], int32: the tokens that each query sees
  Tensor members_;
  Tensor student_rows_;
  Tensor query_rows_;
  ops::Runs runs_;
};

}  // namespace gloam
