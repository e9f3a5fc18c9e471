#include "trainer/arena.h"

namespace poolgrad::trainer {

Arena::Arena(const OrtApi& api) : OrtAllocator{} {
  check(api, api.CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory_));
  check(api, api.GetAllocatorWithDefaultOptions(&fallback_));
  version = ORT_API_VERSION;
  Info = [](const OrtAllocator* self) { return static_cast<const Arena*>(self)->memory(); };
  // onnxruntime expects a lack of memory to show as its own exception, which only its allocator can throw.
  Alloc = [](OrtAllocator* self, size_t bytes) -> void* {
    auto& arena = *static_cast<Arena*>(self);
    void* start = arena.blocks_.take(bytes);
    return start ? start : arena.fallback_->Alloc(arena.fallback_, bytes);
  };
  Free = [](OrtAllocator* self, void* start) {
    auto& arena = *static_cast<Arena*>(self);
    if (!arena.blocks_.give_back(static_cast<char*>(start))) arena.fallback_->Free(arena.fallback_, start);
  };
}

}  // namespace poolgrad::trainer
