#include "run/profiler.h"

#include <torch/csrc/autograd/profiler_kineto.h>

#include <cstdlib>
#include <iomanip>

#include "base/error.h"
#include "base/log.h"
#include "model/parameter.h"

namespace gloam {
namespace {

namespace kineto = torch::autograd::profiler;
namespace profiler = torch::profiler::impl;

constexpr int kNameColumns = 28;
constexpr const char* kKinetoSilence = "6";

// All scopes that have the same name within the same scopes. Layers count as one.
struct Row {
  std::vector<std::string> path;
  int64_t calls = 0;
  double seconds = 0;
};

// Each row is followed by those inside it.
std::vector<Row> time_by_scope(const std::vector<kineto::KinetoEvent>& events) {
  std::vector<const kineto::KinetoEvent*> scopes;
  for (const kineto::KinetoEvent& event : events) {
    const bool named = static_cast<at::RecordScope>(event.scope()) == at::RecordScope::USER_SCOPE;
    if (named && event.deviceType() == c10::DeviceType::CPU && !event.isAsync()) scopes.push_back(&event);
  }
  std::ranges::stable_sort(scopes, {}, &kineto::KinetoEvent::startNs);

  std::vector<Row> rows;
  std::vector<std::string> path;
  std::vector<uint64_t> ends;  // of the scopes on that path
  for (const kineto::KinetoEvent* scope : scopes) {
    while (!ends.empty() && ends.back() <= scope->startNs()) ends.pop_back();
    path.resize(ends.size());
    auto row = std::ranges::find(rows, path, &Row::path);
    if (row != rows.end()) {
      row = std::find_if(row + 1, rows.end(), [&](const Row& r) { return r.path.size() <= path.size(); });
    }
    path.push_back(kind_of(scope->name()));
    ends.push_back(scope->startNs() + scope->durationNs());
    const auto known = std::ranges::find(rows, path, &Row::path);
    row = known != rows.end() ? known : rows.insert(row, {path});
    ++row->calls;
    row->seconds += 1e-9 * static_cast<double>(scope->durationNs());
  }
  return rows;
}

void print(const std::vector<Row>& rows) {
  double total = 0;
  for (const Row& row : rows) total += row.path.size() == 1 ? row.seconds : 0;
  const auto line = [](const std::string& name, const auto& calls, const auto& time, const auto& share) {
    log::info(std::left, std::setw(kNameColumns), name, std::right, std::setw(8), calls, std::setw(12), time,
              std::setw(8), share);
  };
  line("scope", "calls", "ms", "%");
  for (const Row& row : rows) {
    line(std::string(2 * (row.path.size() - 1), ' ') + row.path.back(), row.calls, fixed(1e3 * row.seconds, 2),
         fixed(100 * row.seconds / total, 1));
  }
}

}  // namespace

Profiler::~Profiler() {
  try {
    if (recording_since_) kineto::disableProfiler();
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): the error that ends the run is the one to report
  }
}

int64_t Profiler::phase(int64_t step) const {
  const int64_t since_first = step - settings_.steps.begin;
  return settings_.every && since_first > 0 ? since_first % *settings_.every : since_first;
}

void Profiler::before(int64_t step) {
  if (recording_since_ || !Range{0, settings_.steps.size()}.contains(phase(step))) return;
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  std::set activities{profiler::ActivityType::CPU};
  if (on_gpu_) {
    activities.insert(profiler::ActivityType::CUDA);
  } else {
    setenv("KINETO_LOG_LEVEL", kKinetoSilence, 0);  // or it reports the lack of a GPU as an error
  }
  kineto::prepareProfiler(config, activities);
  kineto::enableProfiler(config, activities);
  recording_since_ = step;
}

void Profiler::after(int64_t step, bool last_of_run) {
  if (!recording_since_ || (!last_of_run && phase(step) + 1 < settings_.steps.size())) return;
  const int64_t first = *recording_since_;
  recording_since_.reset();
  const std::unique_ptr<kineto::ProfilerResult> result = kineto::disableProfiler();
  const std::string steps = first == step ? concat(step) : concat(first, "-", step);
  const fs::path file = folder_ / concat("step-", steps, ".rank-", rank_, ".json");
  fs::create_directories(folder_);
  result->save(file);
  require(fs::exists(file), "cannot write the profile ", file.string(), ".");
  log::info("Step ", steps, " is traced in ", file.string(), ". Its time by scope",
            on_gpu_ ? ", as the host saw it" : "", ":");
  print(time_by_scope(result->events()));
}

}  // namespace gloam
