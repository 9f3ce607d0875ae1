// MappedFile, and the watch over all mappings of the process. Both are declared in files.h.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <map>
#include <memory>
#include <mutex>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace gloam {
namespace {

constexpr rlim_t kShareOfDescriptors = 4;  // a dataset may have more files than a process may hold open

struct Mapping {
  fs::path path;
  std::unique_ptr<File> file;  // follows the file if it is moved; null once descriptors are scarce
  struct stat status;          // when it was mapped

  // By the time of the last write. That of the last change of any kind would also count a move or a new link.
  bool has_changed() const {
    struct stat now{};
    if (file && fstat(file->descriptor(), &now) != 0) return true;  // as when a file server has removed it
    if (!file && (stat(path.c_str(), &now) != 0 || now.st_ino != status.st_ino)) return false;
    return now.st_size != status.st_size || now.st_mtim.tv_sec != status.st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != status.st_mtim.tv_nsec;
  }
};

struct Watch {
  std::mutex mutex;                    // never held while a mapping is read, so the handler of SIGBUS may take it
  std::map<char*, Mapping> mappings;   // by their first byte
  std::optional<fs::path> changed;     // the first that was found so
  std::atomic<int> zero_readers = 0;   // the LostPagesAsZeros that exist
  struct sigaction earlier_handler{};  // of SIGBUS
};

std::string describe_change(const fs::path& mapped) {
  return concat(mapped.string(),
                " was overwritten, cut short or lost while gloam was reading it. Restore it, and leave it alone until "
                "the command has ended.");
}

void handle_lost_page(int number, siginfo_t* fault, void* context);

// It is never destroyed, since a mapping may outlive main.
Watch& watch() {
  static Watch* const kWatch = [] {
    auto made = std::make_unique<Watch>();
    struct sigaction action{};
    action.sa_sigaction = handle_lost_page;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &made->earlier_handler);
    return made.release();
  }();
  return *kWatch;
}

// The signal comes in the thread that touched the page, and so never from within the allocator or the log.
void handle_lost_page(int number, siginfo_t* fault, void* /*context*/) {
  Watch& all = watch();
  const std::scoped_lock lock(all.mutex);
  auto* const address = static_cast<char*>(fault->si_addr);
  const auto found = std::ranges::find_if(all.mappings, [&](const auto& entry) {
    return entry.first <= address && address < entry.first + entry.second.status.st_size;
  });
  if (found == all.mappings.end()) {
    sigaction(number, &all.earlier_handler, nullptr);
    (void)std::raise(number);
    return;
  }
  const auto& [start, mapping] = *found;
  if (!all.changed) all.changed = mapping.path;
  constexpr int kZeros = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  if (all.zero_readers > 0 && mmap(start, mapping.status.st_size, PROT_READ, kZeros, -1, 0) != MAP_FAILED) return;
  log::error(describe_change(mapping.path));
  _exit(1);
}

bool may_stay_open(const File& file) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<rlim_t>(file.descriptor()) < limit.rlim_cur / kShareOfDescriptors;
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  Mapping mapping{path, std::make_unique<File>(path, O_RDONLY), {}};
  require_system(fstat(mapping.file->descriptor(), &mapping.status) == 0, "cannot read ", path.string());
  size_ = mapping.status.st_size;
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_SHARED, mapping.file->descriptor(), 0);
  require_system(address != MAP_FAILED, "cannot map ", path.string());
  data_ = static_cast<char*>(address);
  if (!may_stay_open(*mapping.file)) mapping.file.reset();
  const std::scoped_lock lock(watch().mutex);
  watch().mappings.emplace(data_, std::move(mapping));
}

MappedFile::~MappedFile() {
  if (data_ == nullptr) return;
  Watch& all = watch();
  const std::scoped_lock lock(all.mutex);
  const auto entry = all.mappings.extract(data_);
  if (!all.changed && entry.mapped().has_changed()) all.changed = std::move(entry.mapped().path);
  munmap(data_, size_);
}

void MappedFile::release(std::string_view part) const {
  const int64_t begin = part.data() - data_;
  const int64_t into_page = begin % sysconf(_SC_PAGESIZE);
  madvise(data_ + begin - into_page, part.size() + into_page, MADV_DONTNEED);
}

std::optional<fs::path> changed_mapping() {
  Watch& all = watch();
  const std::scoped_lock lock(all.mutex);
  for (const auto& [start, mapping] : all.mappings) {
    if (!all.changed && mapping.has_changed()) all.changed = mapping.path;
  }
  return all.changed;
}

void require_unchanged_mappings() {
  if (const std::optional<fs::path> changed = changed_mapping()) refuse_changed(*changed);
}

void refuse_changed(const fs::path& mapped) { fail(describe_change(mapped)); }

LostPagesAsZeros::LostPagesAsZeros() { ++watch().zero_readers; }

LostPagesAsZeros::~LostPagesAsZeros() { --watch().zero_readers; }

}  // namespace gloam
