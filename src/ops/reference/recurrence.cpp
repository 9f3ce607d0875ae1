#include "ops/reference/recurrence.h"

#include <bit>

#include "parallel/differentiable.h"

namespace gloam::ops {
namespace {

// A run is taken in blocks of so many tokens, and autograd holds the graph of only one.
struct Stepping {
  // Returns the block's outputs, followed by its last state.
  Tensor (*recur)(const Tensors& inputs, Tensor state);
  int64_t block_tokens;
};

Tensor recur_by_tokens(const Tensors& inputs, Tensor state) {
  const int64_t group = inputs[kValues].size(1) / inputs[kKeys].size(1);
  const auto by_channel = [](const Tensor& tensor, int64_t repeats) {  // tokens of [key width, heads, 1]
    return tensor.repeat_interleave(repeats, 1).transpose(1, 2).unsqueeze(3).unbind();
  };
  const Tensors queries = by_channel(inputs[kQueries], group);
  const Tensors keys = by_channel(inputs[kKeys], group);
  const Tensors decays = by_channel(inputs[kLogDecays].exp(), 1);
  const Tensors values = inputs[kValues].unbind();
  const Tensors betas = inputs[kBetas].unbind();
  Tensors rows;
  for (size_t token = 0; token < values.size(); ++token) {
    state = state * decays[token];
    const Tensor written =
        betas[token].numel() == 0 ? values[token] : betas[token] * (values[token] - (state * keys[token]).sum(0));
    state = state + keys[token] * written;
    rows.push_back((state * queries[token]).sum(0, /*keepdim=*/true));
  }
  rows.push_back(state);
  return at::cat(rows);
}

constexpr int64_t kChunkTokens = 64;

// All of some chunks that needs no state. Each is [chunks, heads, tokens of a chunk, width].
//
// It is built for blocks of one token, and then for blocks twice as long until one fills the chunk. The decay between
// tokens of two neighbouring blocks is the product of the decays to their border, so nothing is ever divided.
struct Chunks {
  Chunks(const Tensor& queries, const Tensor& keys, const Tensor& log_decays, const Tensor& betas)
      : since_start(log_decays.exp()), until_end(at::ones_like(since_start)) {
    const int64_t length = keys.size(2);
    inverse = at::eye(length, keys.options());
    pairs = inverse * (queries * keys).sum(3, /*keepdim=*/true);
    for (int64_t block = 1; block < length; block *= 2) {
      const Tensor blocks = at::arange(length, keys.options()).div(block, "floor");
      const Tensor across = (blocks.unsqueeze(1) - blocks == 1) * blocks.remainder(2).unsqueeze(1);
      const Tensor writers = (keys * until_end).mT();
      pairs = pairs + (queries * since_start).matmul(writers) * across;
      if (betas.numel() > 0) {
        inverse = inverse - inverse.matmul((keys * since_start).matmul(writers) * across * betas).matmul(inverse);
      }
      join_blocks(block);
    }
  }

  void join_blocks(int64_t block) {
    const Tensors since = since_start.unflatten(2, {-1, 2, block}).unbind(3);
    const Tensors until = until_end.unflatten(2, {-1, 2, block}).unbind(3);
    since_start = at::stack({since[0], since[1] * since[0].narrow(3, -1, 1)}, 3).flatten(2, 4);
    until_end = at::stack({until[0] * since[1].narrow(3, -1, 1), until[1]}, 3).flatten(2, 4);
  }

  Tensor since_start;  // the decay from the block's start, the token's own included
  Tensor until_end;
  Tensor pairs;    // what a query reads of what a token of its block wrote
  Tensor inverse;  // of I + betas * the same for keys, below the diagonal
};

Tensor recur_by_chunks(const Tensors& inputs, Tensor state) {
  const int64_t tokens = inputs[kValues].size(0);
  const int64_t heads = inputs[kValues].size(1);
  const int64_t length = std::min(kChunkTokens, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens))));
  const int64_t count = ceil_div(tokens, length);
  // Tokens of zeros leave the state as it is.
  const auto in_chunks = [&](RecurrenceInput input) {
    const Tensor padded = at::constant_pad_nd(inputs[input], {0, 0, 0, 0, 0, count * length - tokens});
    const Tensor own = padded.unflatten(0, {count, length}).transpose(1, 2);
    return own.unsqueeze(2).expand({-1, -1, heads / own.size(1), -1, -1}).flatten(1, 2).contiguous();
  };
  const Tensor queries = in_chunks(kQueries);
  const Tensor keys = in_chunks(kKeys);
  const bool delta = inputs[kBetas].numel() > 0;
  const Tensor betas = delta ? in_chunks(kBetas) : inputs[kBetas];
  const Chunks chunks(queries, keys, in_chunks(kLogDecays), betas);

  // What the tokens would write into an empty state, and how that depends on the state.
  Tensors writes = (delta ? chunks.inverse.matmul(in_chunks(kValues) * betas) : in_chunks(kValues)).unbind();
  const Tensors readers = delta ? chunks.inverse.matmul(keys * chunks.since_start * betas).unbind() : Tensors();
  const Tensors writers = (keys * chunks.until_end).mT().unbind();
  const Tensors decays = chunks.since_start.narrow(2, -1, 1).mT().unbind();
  Tensors states;
  states.reserve(count);
  state = state.transpose(0, 1);
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    states.push_back(state);
    if (delta) writes[chunk] = writes[chunk] - readers[chunk].bmm(state);
    state = state * decays[chunk] + writers[chunk].bmm(writes[chunk]);
  }
  const Tensor out = (queries * chunks.since_start).matmul(at::stack(states)) + chunks.pairs.matmul(at::stack(writes));
  return at::cat({out.transpose(1, 2).flatten(0, 1).narrow(0, 0, tokens), state.transpose(0, 1)});
}

constexpr Stepping kByTokens{recur_by_tokens, 32};
constexpr Stepping kByChunks{recur_by_chunks, 8 * kChunkTokens};

Tensors block_of(const Tensors& inputs, Range tokens) {
  Tensors block;
  for (const Tensor& input : inputs) block.push_back(rows_of(input.detach(), tokens).to(at::kFloat));
  return block;
}

// Calls visit(tokens, the state before them, their outputs) for each block of a run, and returns the last state.
template <typename Visit>
Tensor sweep(Stepping stepping, const Tensors& inputs, const Run& run, const RecurrencePlan& plan, const Visit& visit) {
  Tensor state = run.position > 0 ? plan.initial : at::zeros_like(plan.initial);
  for (const Range tokens : pieces(run.rows, stepping.block_tokens)) {
    const Tensors parts = stepping.recur(block_of(inputs, tokens), state).tensor_split(Shape{tokens.size()});
    visit(tokens, std::exchange(state, parts[1].clone()), parts[0]);
  }
  return state;
}

Tensor forward(Stepping stepping, const Tensors& inputs, const RecurrencePlan& plan) {
  const Tensor out = at::empty(plan.out_shape, float32_like(inputs[kValues]));
  for (size_t run = 0; run < plan.runs.size(); ++run) {
    const Tensor state =
        sweep(stepping, inputs, plan.runs[run], plan,
              [&](Range tokens, const Tensor&, const Tensor& rows) { rows_of(out, tokens).copy_(rows); });
    if (plan.state_rows[run] >= 0) out.narrow(0, plan.state_rows[run], state.size(0)).copy_(state);
  }
  return out;
}

Tensors backward(Stepping stepping, const Tensors& inputs, const Tensor& gradient, const RecurrencePlan& plan) {
  Tensors gradients;
  for (const Tensor& input : inputs) gradients.push_back(at::zeros(input.sizes(), float32_like(input)));
  for (size_t run = 0; run < plan.runs.size(); ++run) {
    std::vector<std::pair<Range, Tensor>> blocks;
    sweep(stepping, inputs, plan.runs[run], plan,
          [&](Range tokens, const Tensor& state, const Tensor&) { blocks.emplace_back(tokens, state); });
    const int64_t state_row = plan.state_rows[run];
    Tensor state_gradient =
        state_row >= 0 ? gradient.narrow(0, state_row, plan.initial.size(0)) : at::zeros_like(plan.initial);
    for (; !blocks.empty(); blocks.pop_back()) {
      const auto& [tokens, state] = blocks.back();
      const at::AutoGradMode recording(true);
      Tensors leaves = block_of(inputs, tokens);
      leaves.push_back(state.detach());
      for (const Tensor& leaf : leaves) leaf.requires_grad_();
      const Tensors parts = gradients_of(stepping.recur(leaves, leaves.back()),
                                         at::cat({rows_of(gradient, tokens), state_gradient}), leaves);
      for (size_t input = 0; input < inputs.size(); ++input) {
        if (parts[input].defined()) rows_of(gradients[input], tokens).copy_(parts[input]);
      }
      state_gradient = parts.back();
    }
  }
  return gradients;
}

// Packed samples as one run, so that short ones share a block. A decay of exactly 0 empties the state between them.
std::pair<Tensors, RecurrencePlan> join_samples(Tensors inputs, const RecurrencePlan& plan) {
  RecurrencePlan joined{{}, plan.initial, {}, plan.out_shape};
  std::vector<int64_t> starts;
  for (size_t index = 0; index < plan.runs.size(); ++index) {
    const Run& run = plan.runs[index];
    if (index > 0 && joined.state_rows.back() < 0 && run.position == 0 && !run.rows.empty()) {
      starts.push_back(run.rows.begin);
      joined.runs.back().rows.end = run.rows.end;
      joined.state_rows.back() = plan.state_rows[index];
    } else {
      joined.runs.push_back(run);
      joined.state_rows.push_back(plan.state_rows[index]);
    }
  }
  Tensor& log_decays = inputs[kLogDecays];
  if (!starts.empty()) log_decays = log_decays.index_fill(0, index_tensor(starts, log_decays.device()), -INFINITY);
  return {inputs, joined};
}

}  // namespace

RecurrenceMethod reference_by_tokens() {
  return {[](const Tensors& inputs, const RecurrencePlan& plan) { return forward(kByTokens, inputs, plan); },
          [](const Tensors& inputs, const Tensor& gradient, const RecurrencePlan& plan) {
            return backward(kByTokens, inputs, gradient, plan);
          }};
}

RecurrenceMethod reference_by_chunks() {
  return {[](const Tensors& inputs, const RecurrencePlan& plan) {
            const auto [joined_inputs, joined_plan] = join_samples(inputs, plan);
            return forward(kByChunks, joined_inputs, joined_plan);
          },
          [](const Tensors& inputs, const Tensor& gradient, const RecurrencePlan& plan) {
            const auto [joined_inputs, joined_plan] = join_samples(inputs, plan);
            return backward(kByChunks, joined_inputs, gradient, joined_plan);
          }};
}

}  // namespace gloam::ops
