#include "mock_gpu/trace.h"

#include <ATen/record_function.h>

#include <fstream>
#include <mutex>

namespace gloam::mock {
namespace {

const char* folder() {
  static const char* const kFolder = std::getenv("GLOAM_MOCK_TRACE");
  return kFolder;
}

std::mutex writing;
std::ofstream* file = nullptr;
thread_local std::vector<std::string> scopes;

std::unique_ptr<at::ObserverContext> enter_scope(const at::RecordFunction& scope) {
  scopes.emplace_back(scope.name());
  return nullptr;
}

void leave_scope(const at::RecordFunction& /*scope*/, at::ObserverContext* /*context*/) {
  const bool ends_step = scopes.back() == "optimizer";
  scopes.pop_back();
  if (ends_step) trace("step", "", {.launches = 0});
}

}  // namespace

bool is_tracing() { return folder() != nullptr; }

void start_trace(int rank) {
  const std::string path = c10::str(folder(), "/rank-", rank, ".tsv");
  file = new std::ofstream(path);
  TORCH_CHECK(file->good(), "cannot write ", path, ". GLOAM_MOCK_TRACE must name a folder.");
  file->precision(15);
  at::addGlobalCallback(at::RecordFunctionCallback(enter_scope, leave_scope).scopes({at::RecordScope::USER_SCOPE}));
}

void trace(std::string_view kind, std::string_view name, const Cost& cost) {
  if (file == nullptr) return;
  const std::scoped_lock lock(writing);
  *file << c10::Join("/", scopes) << '\t' << kind << '\t' << name << '\t' << cost.launches << '\t' << cost.flops << '\t'
        << cost.bytes << '\n';
  if (kind == "step") file->flush();
}

}  // namespace gloam::mock
