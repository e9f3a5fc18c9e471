// Marks the functions that the shared library exports.
#pragma once

#include "host/ort_abi.h"

#if defined(POOLGRAD_STATIC)
#define POOLGRAD_API
#elif defined(_WIN32)
#define POOLGRAD_API __declspec(dllexport)
#else
#define POOLGRAD_API __attribute__((visibility("default")))
#endif

extern "C" POOLGRAD_API OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options,
                                                                  const OrtApiBase* base) noexcept;
