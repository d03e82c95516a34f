// As much of the CUDA driver as tells whether it has been initialized.
namespace {
bool is_initialized = false;
}

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuInit(unsigned /*flags*/) { return is_initialized = true, 0; }
extern "C" int cuDeviceGetCount(int* count) { return *count = 1, is_initialized ? 0 : 3; }
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
