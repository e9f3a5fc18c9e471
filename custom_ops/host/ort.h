// The meeting of onnxruntime's statuses and handles with C++'s exceptions and destructors.
#pragma once

#include <cstdio>
#include <memory>
#include <new>
#include <optional>
#include <string>

#include "core/error.h"
#include "host/ort_abi.h"

namespace poolgrad {

template <class T>
using Owned = std::unique_ptr<T, void(ORT_API_CALL*)(T*)>;

// Consumes a status, and returns its message if it is a failure.
inline std::optional<std::string> failure(const OrtApi& api, OrtStatus* status) {
  if (!status) return std::nullopt;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  return api.GetErrorMessage(status);
}

inline void check(const OrtApi& api, OrtStatus* status) {
  if (const auto message = failure(api, status)) throw std::runtime_error(*message);
}

// Every entry point runs its body through this, so that no exception crosses the C boundary.
template <class Body>
OrtStatus* guarded(const OrtApi& api, const char* where, Body body) noexcept {
  const auto status = [&](OrtErrorCode code, const char* cause) {
    char message[2048];  // not on the heap, which may be what failed
    std::snprintf(message, sizeof message, "%s: %s", where, cause);
    return api.CreateStatus(code, message);
  };
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return status(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return status(ORT_FAIL, "out of memory");
  } catch (const std::exception& error) {
    return status(ORT_FAIL, error.what());
  } catch (...) {
    return status(ORT_FAIL, "unknown exception");
  }
}

}  // namespace poolgrad
