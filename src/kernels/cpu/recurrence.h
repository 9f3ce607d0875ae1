// Gated linear recurrences, a chunk of tokens at a time. Each head has a state S, [key width, value width]:
//
//   S = diag(exp(g)) S;   u = beta * (v - S'k);   S += k u';   out = S'q
//
// That is the delta rule of KDA. With no betas u is v, which is Mamba-2's scan.
#pragma once

#include "kernels/matrix.h"
#include "kernels/visibility.h"

namespace gloam::kernels {

struct RecurrenceInputs {
  Heads queries;     // [tokens, key heads, key width], each serving an equal group of neighbouring heads
  Heads keys;        // the same
  Heads values;      // [tokens, heads, value width]
  Heads log_decays;  // [tokens, heads, key width or 1], at most 0
  Heads betas;       // [tokens, heads, 1 or 0]
};

struct Recurrence {
  RecurrenceInputs inputs;
  std::span<const Run> runs;  // no state passes from one to the next
  Heads initial;              // [key width, heads, value width]: the state before a run that does not start its sample
  // For each run, the row of `out` from which its last state is written, a row for each key channel, or -1.
  std::span<const int64_t> state_rows;
  Heads out;  // [tokens and then states, heads, value width]
};

void recur(const Recurrence& problem);

// In decoding: token i advances the state in slots[i]. `states` is [slots, heads, key width, value width], and `out`
// is float32.
void recur_one_token(const RecurrenceInputs& inputs, float* states, std::span<const int64_t> slots, const Heads& out);

// `problem.out` holds the output's gradient. Those of queries and keys have a head for each value head.
void recur_backward(const Recurrence& problem, const RecurrenceInputs& gradients);

}  // namespace gloam::kernels
