// How rows that are sorted by expert reach the ranks that hold their experts, and how the answers come back.
#pragma once

#include <optional>

#include "ops/dispatch.h"
#include "parallel/group.h"

namespace gloam {

class ExpertExchange {
 public:
  // loads: [experts], on the host: this rank's rows for each. All ranks of the group construct it together.
  ExpertExchange(const ops::Backend& backend, const Group& ranks, const Tensor& loads, at::Device device);

  // The rows that each of this rank's experts gets.
  const std::vector<int64_t>& counts() const { return counts_; }

  // [slots, width] or [slots], to the rows for this rank's experts in their order.
  Tensor send(const Tensor& rows) const;
  Tensor send_weights(const Tensor& weights) const;
  // The adjoint of `send`.
  Tensor bring_back(const Tensor& answers) const;

 private:
  const Group* ranks_;
  std::vector<int64_t> counts_;
  Counts outbound_;
  Counts inbound_;
  std::optional<ops::Dispatch> by_expert_;  // of what arrives rank by rank; nothing for a rank alone
};

}  // namespace gloam
