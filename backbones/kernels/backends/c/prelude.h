// What all compiled code starts with.
#define INLINE static inline __attribute__((always_inline))

// Lanes of two vectors by their numbers. GCC needs a type `mask` of as many integers.
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif
