// Keeps the DLL loaded, as `-z nodelete` does on Linux: op descriptions and threads' scratch outlive
// sessions.
#ifdef _WIN32
#include <windows.h>

namespace {

HMODULE module = nullptr;
[[maybe_unused]] const BOOL is_pinned =
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                       reinterpret_cast<LPCWSTR>(&module), &module);

}  // namespace
#endif
