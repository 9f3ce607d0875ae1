#include "model/layers/key_pools.h"

#include "parallel/token_layout.h"

namespace gloam {

KeyPools::KeyPools(const ops::Runs& runs, int64_t pool_size, at::Device device, Keys keys)
    : size_(pool_size), seen_((index_tensor(positions_of(runs), device) + 1).to(at::kInt).unsqueeze(1)) {
  std::map<int64_t, int64_t> reach_of_sample;
  for (const ops::Run& run : runs) {
    reach_of_sample[run.first_key] = std::max(reach_of_sample[run.first_key], run.reach());
  }
  std::vector<int64_t> members;
  std::vector<int64_t> student_rows;
  std::map<int64_t, int64_t> first_pool;
  for (const auto& [first_key, reach] : reach_of_sample) {
    first_pool[first_key] = keys == kInCache ? first_key : std::ssize(members) / size_;
    if (keys == kInCache) continue;
    for (int64_t position = 0; position < reach / size_ * size_; ++position) members.push_back(first_key + position);
    for (int64_t pool = 0; pool < reach / size_; ++pool) student_rows.push_back(first_key + pool);
  }
  student_rows_ = index_tensor(student_rows, device);
  members_ = index_tensor(members, device).view({std::ssize(members) / size_, size_});

  std::vector<int64_t> rows;
  for (const ops::Run& run : runs) {
    const int64_t first = run.rows.begin + std::max<int64_t>(size_ - 1 - run.position, 0);
    for (int64_t start = first; start < std::min(first + size_, run.rows.end); ++start) {
      const int64_t begin = std::ssize(rows);
      for (int64_t row = start; row < run.rows.end; row += size_) rows.push_back(row);
      runs_.push_back({{begin, std::ssize(rows)}, (run.position_of(start) + 1) / size_ - 1, first_pool[run.first_key]});
    }
  }
  query_rows_ = index_tensor(rows, device);
}

Tensor KeyPools::to_tokens(const Tensor& pools) const {
  const int64_t slots = pools.size(1);
  // The tail is the start of one more pool, which follows the selected ones.
  const Tensor tail = seen_.floor_divide(size_);
  const Tensor all = at::full({seen_.size(0), slots + 1}, -1, pools.options());
  all.narrow(1, 0, slots).index_copy_(0, query_rows_, pools);
  all.scatter_(1, tail.clamp_max(slots).to(at::kLong), tail);
  const Tensor tokens =
      (all.unsqueeze(2) * size_ + at::arange(size_, all.options())).flatten(1).narrow(1, 0, (slots + 1) * size_ - 1);
  return tokens.masked_fill((tokens < 0) | (tokens >= seen_), -1).contiguous();
}

Tensor KeyPools::to_pools(const Tensor& tokens) const {
  const int64_t slots = (tokens.size(1) + 1) / size_ - 1;
  const Tensor pools = tokens.slice(1, 0, slots * size_, size_).floor_divide(size_);
  return pools.masked_fill(pools >= seen_.floor_divide(size_), -1).index_select(0, query_rows_);
}

}  // namespace gloam
