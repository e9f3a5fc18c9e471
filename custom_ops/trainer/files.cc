#include "trainer/files.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "core/error.h"

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace poolgrad::trainer {
namespace {

constexpr size_t kChunk = size_t{1} << 20;

using CrcTables = std::array<std::array<uint32_t, 256>, 16>;

CrcTables crc_tables() {
  CrcTables tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
      table[byte] = crc;
    }
  }
  return tables;
}

}  // namespace

std::string shown(const Path& path) {
  std::string letters = path.u8string();
  std::replace_if(letters.begin(), letters.end(), [](char c) { return c >= 0 && c < ' '; }, '?');
  return letters;
}

uint32_t checksum(std::string_view bytes, uint32_t before) {
  static const CrcTables tables = crc_tables();
  uint32_t crc = ~before;
  for (; bytes.size() >= tables.size(); bytes.remove_prefix(tables.size())) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (size_t i = 0; i < 16; ++i) {
      next ^= tables[15 - i][static_cast<uint8_t>(bytes[i] ^ (i < 4 ? crc >> 8 * (i % 4) : 0))];
    }
    crc = next;
  }
  for (const char byte : bytes) crc = crc >> 8 ^ tables[0][static_cast<uint8_t>(byte ^ crc)];
  return ~crc;
}

std::ifstream open_to_read(const Path& path) {
  std::error_code fault;
  if (!std::filesystem::is_regular_file(path, fault)) {
    fail("cannot read ", shown(path), ": ", fault ? fault.message() : "it is not a file");
  }
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail("cannot read ", shown(path), ": ", std::generic_category().message(errno));
  return stream;
}

std::string read_some(std::istream& stream, uint64_t most) {
  std::string bytes;
  while (stream && bytes.size() < most) {
    const size_t done = bytes.size();
    bytes.resize(done + std::min<uint64_t>(most - done, kChunk));
    stream.read(bytes.data() + done, static_cast<std::streamsize>(bytes.size() - done));
    bytes.resize(done + stream.gcount());
  }
  return bytes;
}

#ifdef _WIN32

namespace {

HANDLE native(intptr_t handle) { return reinterpret_cast<HANDLE>(handle); }
std::string last_cause() { return std::system_category().message(static_cast<int>(GetLastError())); }

bool rename_durably(const Path& source, const Path& target) {
  return MoveFileExW(source.c_str(), target.c_str(), MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH);
}

}  // namespace

File::File(Path path, Mode mode) : path_(std::move(path)) {
  const bool creates = mode == Mode::Create;
  handle_ = reinterpret_cast<intptr_t>(
      CreateFileW(path_.c_str(), creates ? GENERIC_WRITE : GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                  nullptr, creates ? CREATE_NEW : OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr));
  if (native(handle_) == INVALID_HANDLE_VALUE) refuse(creates ? "write" : "read");
}

File::~File() {
  if (mapping_.data()) UnmapViewOfFile(mapping_.data());
  CloseHandle(native(handle_));
}

void File::lock() {
  OVERLAPPED place{};
  place.OffsetHigh = 1;  // Past the end, as nobody else could read a locked byte.
  if (!LockFileEx(native(handle_), LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0, &place)) refuse("lock");
}

void File::write_durably(const std::vector<std::string_view>& pieces) {
  for (std::string_view piece : pieces) {
    for (DWORD done = 0; !piece.empty(); piece.remove_prefix(done)) {
      const auto wanted = static_cast<DWORD>(std::min(piece.size(), kChunk));
      if (!WriteFile(native(handle_), piece.data(), wanted, &done, nullptr)) refuse("write");
    }
  }
  if (!FlushFileBuffers(native(handle_))) refuse("write");
}

uint64_t File::size() const {
  LARGE_INTEGER bytes;
  if (!GetFileSizeEx(native(handle_), &bytes)) refuse("read");
  return bytes.QuadPart;
}

std::string_view File::map() {
  const uint64_t bytes = size();
  if (bytes == 0) return {};
  const HANDLE section = CreateFileMappingW(native(handle_), nullptr, PAGE_READONLY, 0, 0, nullptr);
  if (!section) refuse("map");
  const void* start = MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0);
  CloseHandle(section);
  if (!start) refuse("map");
  return mapping_ = {static_cast<const char*>(start), static_cast<size_t>(bytes)};
}

#else

namespace {

int native(intptr_t handle) { return static_cast<int>(handle); }
std::string last_cause() { return std::generic_category().message(errno); }

bool sync(int descriptor) {
#ifdef F_FULLFSYNC
  if (fcntl(descriptor, F_FULLFSYNC) == 0) return true;  // macOS's fsync stops at the drive's cache.
#endif
  return fsync(descriptor) == 0;
}

bool rename_durably(const Path& source, const Path& target) {
  if (rename(source.c_str(), target.c_str()) != 0) return false;
  // Not every system can sync a directory.
  if (const int folder = open(target.parent_path().c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    sync(folder);
    close(folder);
  }
  return true;
}

}  // namespace

File::File(Path path, Mode mode) : path_(std::move(path)) {
  const bool creates = mode == Mode::Create;
  handle_ = open(path_.c_str(), O_CLOEXEC | (creates ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY), 0666);
  if (handle_ < 0) refuse(creates ? "write" : "read");
}

File::~File() {
  if (mapping_.data()) munmap(const_cast<char*>(mapping_.data()), mapping_.size());
  close(native(handle_));
}

void File::lock() {
  // A file system without locks must not cost the training.
  while (flock(native(handle_), LOCK_EX) != 0 && errno == EINTR) continue;
}

void File::write_durably(const std::vector<std::string_view>& pieces) {
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const ssize_t done = write(native(handle_), piece.data(), std::min(piece.size(), kChunk));
      if (done < 0 && errno != EINTR) refuse("write");
      piece.remove_prefix(std::max<ssize_t>(done, 0));
    }
  }
  if (!sync(native(handle_))) refuse("write");
}

uint64_t File::size() const {
  struct stat status{};
  if (fstat(native(handle_), &status) != 0) refuse("read");
  return status.st_size;
}

std::string_view File::map() {
  const auto bytes = static_cast<size_t>(size());
  if (bytes == 0) return {};
  const void* start = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, native(handle_), 0);
  if (start == MAP_FAILED) refuse("map");
  return mapping_ = {static_cast<const char*>(start), bytes};
}

#endif

void File::refuse(const char* verb) const {
  const std::string cause = last_cause();
  fail("cannot ", verb, " ", shown(path_), ": ", cause);
}

void File::check_mapping() const {
  if (size() != mapping_.size()) fail(shown(path_), " has changed since the bundle was opened");
}

void replace_file(const Path& path, const std::vector<std::string_view>& pieces) {
  // Always the same name, so that what a kill leaves goes with the next save.
  const Path temporary = Path(path) += ".tmp";
  std::error_code ignored;
  std::filesystem::remove(temporary, ignored);
  try {
    {
      File file(temporary, File::Mode::Create);
      if (const auto old = std::filesystem::status(path, ignored); std::filesystem::exists(old)) {
        std::filesystem::permissions(temporary, old.permissions(), ignored);
      }
      file.write_durably(pieces);
    }
    if (!rename_durably(temporary, path)) {
      const std::string cause = last_cause();
      fail("cannot replace ", shown(path), ": ", cause);
    }
  } catch (...) {
    std::filesystem::remove(temporary, ignored);
    throw;
  }
}

}  // namespace poolgrad::trainer
