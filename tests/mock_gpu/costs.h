// What a piece of work would cost a card.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "mock_gpu/trace.h"

namespace gloam::mock {

// Elements that a stride of 0 repeats count once.
double bytes_of(const at::Tensor& tensor);

Cost cost_of_operator(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                      c10::ArrayRef<c10::IValue> results);

// Keys that several queries gather count once, as if the cache held them.
Cost cost_of_kernel(std::string_view problem_name, const void* problem);

}  // namespace gloam::mock
