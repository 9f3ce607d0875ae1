// With GLOAM_MOCK_TRACE, the mock computes no floating-point value, and lists the work that it is given instead.
//
// Each rank writes rank-N.tsv in that folder, with a line for each piece of work:
//
//   the scopes of --profile, joined by "/"    its kind    its name    launches    FLOPs    bytes
//
// The kinds are "library", "own" (a kernel of gloam's), "wait" (of the host), "link" (bytes that go to other ranks),
// and "step", which follows each step of the optimizer.
#pragma once

#include <cstdint>
#include <string_view>

namespace gloam::mock {

// A launch is a call that LibTorch or gloam makes on the device. The bytes are the least that it must read and write.
struct Cost {
  double flops = 0;
  double bytes = 0;
  int64_t launches = 1;
};

bool is_tracing();
void start_trace(int rank);

// Does nothing without a trace.
void trace(std::string_view kind, std::string_view name, const Cost& cost);

}  // namespace gloam::mock
