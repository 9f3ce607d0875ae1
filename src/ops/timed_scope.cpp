#include "ops/timed_scope.h"

#include <ATen/record_function.h>

namespace gloam::ops {

TimedScope::TimedScope(std::string_view name) {
  if (!at::hasCallbacks()) return;
  record_ = std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  const std::string text(name);
  if (record_->isActive()) record_->before(text.c_str());
}

TimedScope::~TimedScope() = default;

}  // namespace gloam::ops
