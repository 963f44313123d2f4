/* The one place where libbpf and BCC differ: types, helpers, maps and entry points. */
#pragma once

#define INLINE static inline __attribute__((always_inline, unused))

#ifdef ENGINE_BCC

/* BCC brings its own copy of <uapi/linux/bpf.h>, which lacks the types that a newer kernel's
 * <linux/bpf.h> needs. Nothing here reads that header's structs, so it is kept out. */
#define _LINUX_BPF_H
/* Older kernels' sockets and cgroups bring in two headers that need it, so those are kept out too.
 * They give struct cgroup a member, which comes after all those that are read. */
#if !__has_include(<linux/bpf-cgroup-defs.h>)
#define __LINUX_FILTER_H__
#define _BPF_CGROUP_H
#undef CONFIG_CGROUP_BPF
struct cgroup_bpf {};
#endif

/* The kernel's headers have a constant of this name, and still need it. */
#include <linux/kernel.h>
#undef READ
enum { READ };

/* BCC declares the integer types and the helpers. The loader makes the maps, and replaces each
 * MAP_ID_ in the compiled code with a descriptor, so BCC has no map call to rewrite. It also
 * wraps each entry point that a run needs in a function of the main file, where BCC looks. */
#define ENTRY_POINT(section, name) INLINE int run_##name(void *ctx)
#define DEFINE_MAP(name, map_type, entries, key_type, value_type)
#define DEFINE_RING(name)
#define MAP(name) ((void *)bpf_pseudo_fd(BPF_PSEUDO_MAP_FD, MAP_ID_##name))
#define DEFINE_SETTINGS
#define SETTINGS \
	(*(const volatile struct settings *)bpf_pseudo_fd(BPF_PSEUDO_MAP_VALUE, MAP_ID_settings))
#define EXPORT(tag, name)
#define SUBPROGRAM INLINE /* BCC cannot link calls between functions */
#define HAS_SUBPROGRAMS false
#define OUT_OF_LINE INLINE
#define ONLY_WITH_BTF(...)
#define KERNEL_ENUM(type, name) name
#define FIELD_EXISTS(field) true

#else

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
typedef _Bool bool;
enum { false, true };
#define NULL ((void *)0)

enum {
	BPF_MAP_TYPE_HASH = 1,
	BPF_MAP_TYPE_ARRAY = 2,
	BPF_MAP_TYPE_PERCPU_ARRAY = 6,
	BPF_MAP_TYPE_LRU_HASH = 9,
	BPF_MAP_TYPE_LPM_TRIE = 11,
	BPF_MAP_TYPE_RINGBUF = 27,
};
enum { BPF_ANY, BPF_NOEXIST };
enum { BPF_RB_AVAIL_DATA, BPF_RB_PROD_POS = 3 };
enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP };

#define HELPER(number, result, name, ...) \
	static result (*const name)(__VA_ARGS__) __attribute__((unused)) = (void *)number
HELPER(1, void *, bpf_map_lookup_elem, void *map, void *key);
HELPER(2, long, bpf_map_update_elem, void *map, void *key, void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, void *key);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(8, u32, bpf_get_smp_processor_id, void);
HELPER(14, u64, bpf_get_current_pid_tgid, void);
HELPER(35, u64, bpf_get_current_task, void);
HELPER(80, u64, bpf_get_current_cgroup_id, void);
HELPER(112, long, bpf_probe_read_user, void *to, u32 size, const void *from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 size, const void *from);
HELPER(115, long, bpf_probe_read_kernel_str, void *to, u32 size, const void *from);
HELPER(118, u64, bpf_jiffies64, void);
HELPER(130, long, bpf_ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(131, void *, bpf_ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(132, void, bpf_ringbuf_submit, void *data, u64 flags);
HELPER(134, u64, bpf_ringbuf_query, void *ring, u64 what);

#define SECTION(name) __attribute__((section(name), used))
#define ENTRY_POINT(section, name) SECTION(section) int name(void *ctx)
#define DEFINE_MAP(name, map_type, entries, key_type, value_type) \
	struct {                                                  \
		int (*type)[BPF_MAP_TYPE_##map_type];             \
		int (*max_entries)[entries];                      \
		key_type *key;                                    \
		value_type *value;                                \
	} name SECTION(".maps")
#define DEFINE_RING(name)                          \
	struct {                                   \
		int (*type)[BPF_MAP_TYPE_RINGBUF]; \
		int (*max_entries)[1 << 20];       \
	} name SECTION(".maps")
#define MAP(name) ((void *)&name)
#define DEFINE_SETTINGS const volatile struct settings SETTINGS = {}
/* Puts a type that no map mentions into the object's BTF, where Python reads it. */
#define EXPORT(tag, name) tag name *exported_##name
/* A global function is verified once, not at every call. Linux 5.10 lets it take only numbers. */
#define SUBPROGRAM __attribute__((noinline))
#define HAS_SUBPROGRAMS true
/* Its locals do not add to its caller's, of the 512 bytes that a chain of calls may use. */
#define OUT_OF_LINE static __attribute__((noinline, unused))
#define ONLY_WITH_BTF(...) __VA_ARGS__
#define KERNEL_ENUM(type, name) __builtin_preserve_enum_value(*(enum type *)name, 1)
#define FIELD_EXISTS(field) __builtin_preserve_field_info(field, 2)

char LICENSE[] SECTION("license") = "Dual BSD/GPL";

#endif

/* READ gives one field of a kernel struct, and READ_INTO fills an object from there. What cannot be
 * read is zero. The comma drops the field's qualifiers. */
#define TYPE_OF(field) __typeof__(((void)0, (field)))
#define COPY_INTO(to, field) bpf_probe_read_kernel(&(to), sizeof(to), (void *)&(field))
#define COPY(field)                       \
	({                                \
		TYPE_OF(field) value_;    \
		COPY_INTO(value_, field); \
		value_;                   \
	})

#ifdef PLAIN_LOADS

/* From Linux 6.2, a program may load from any address that it has cast to a struct of the kernel's.
 * The cast costs nothing as it runs. This struct starts with an array, so a load may have any size. */
struct new_utsname { char sysname[65]; } __attribute__((preserve_access_index));
extern void *bpf_rdonly_cast(const void *address, u32 type) __attribute__((section(".ksyms")));
#define LOADABLE(field) \
	bpf_rdonly_cast((const void *)&(field), __builtin_btf_type_id(*(struct new_utsname *)0, 1))
#define MOST_BYTES_TO_LOAD 32
#define HAS_PLAIN_LOADS true

#define READ(field) ({ *(TYPE_OF(field) volatile *)LOADABLE(field); })
#define READ_INTO(to, field)                                                                       \
	(sizeof(to) > MOST_BYTES_TO_LOAD ?                                                         \
		 (void)COPY_INTO(to, field) :                                                      \
		 (void)__builtin_memcpy(&(to), __builtin_assume_aligned(LOADABLE(field), 8), sizeof(to)))

#else

#define HAS_PLAIN_LOADS false
#define READ(field) COPY(field)
#define READ_INTO(to, field) COPY_INTO(to, field)

#endif

/* Hides from the verifier that fentry's argument is a pointer, which a subprogram cannot take. */
#define AS_NUMBER(pointer) ((u64)COPY(pointer))
/* Halves the instructions that copy a struct of smaller members. */
#define COPIED_IN_WORDS __attribute__((aligned(8)))
#define ZERO(object) __builtin_memset(&(object), 0, sizeof(object))
/* With any stronger order the compiler picks an instruction that Linux 5.10 lacks. */
#define add_atomically(pointer, value) ((void)__atomic_fetch_add(pointer, value, __ATOMIC_RELAXED))
#define OFFSET(type, member) __builtin_offsetof(type, member)
/* The kernel's struct that has `pointer` as its `member`. */
#define CONTAINER(pointer, type, member) \
	((type *)((void *)(pointer) - ((void *)&((type *)(pointer))->member - (void *)(pointer))))

/* Declares the constant FAMILY_NAME, for Python to find in the object's BTF. Unlike the members of
 * one enum, those of a family can each stand beside their use. A number that is taken is an error. */
#define DEFINE_CONSTANT(family, name, number)                                            \
	enum family##_##name { family##_##name = number };                               \
	enum { family##_number_##number##_is_taken };                                    \
	EXPORT(enum, family##_##name)

/* The compiler tests two pointers at once with an OR, which the verifier forbids. This hides one. */
#define is_null(pointer)                          \
	({                                        \
		void *hidden_ = (pointer);        \
		asm volatile("" : "+r"(hidden_)); \
		!hidden_;                         \
	})

#define map_find(map, key) bpf_map_lookup_elem(MAP(map), (void *)(key))
#define map_store(map, key, value, flags) \
	bpf_map_update_elem(MAP(map), (void *)(key), (void *)(value), flags)
#define map_delete(map, key) bpf_map_delete_elem(MAP(map), (void *)(key))
#define map_single(map)                 \
	({                              \
		u32 first_ = 0;         \
		map_find(map, &first_); \
	})

/* Where a kprobe finds arguments and the result, as words of struct pt_regs. */
#if defined(MACHINE_x86_64)
#define ARGUMENT_REGISTER(n) ((n) < 4 ? 14 - (n) : 13 - (n))
#define RESULT_REGISTER 10
#define RETURN_ADDRESS(registers) READ(*(u64 *)(registers)[19]) /* on top of the stack */
#elif defined(MACHINE_aarch64)
#define ARGUMENT_REGISTER(n) (n)
#define RESULT_REGISTER 0
#define RETURN_ADDRESS(registers) (registers)[30]
#else
#error "cmtrace runs on x86-64 and arm64"
#endif

/* Entry points. Each runs one statement, in which ARG(n), PTR(n) and RESULT mean the same for
 * every kind of hook. The loader finds a program by its name, TARGET__KIND. */
#define ARG(n) (((volatile u64 *)ctx)[in_registers ? ARGUMENT_REGISTER(n) : first_word + (n)])
#define PTR(n) ((void *)ARG(n))
#define RESULT_WORD (((volatile u64 *)ctx)[in_registers ? RESULT_REGISTER : first_word])
#define RESULT ((int)RESULT_WORD)
/* At a function's entry, the address that it will return to. Only a kprobe knows; others give 1. */
#define CALLER (in_registers ? RETURN_ADDRESS((volatile u64 *)ctx) : 1)

/* A result of 0 would hide the event from perf's other users. Tracing programs must give 0. */
#define PROGRAM(section, name, registers, word, result, ...)          \
	ENTRY_POINT(section, name)                                    \
	{                                                             \
		enum { in_registers = registers, first_word = word }; \
		__VA_ARGS__;                                          \
		return result;                                        \
	}

#define ON_TRACEPOINT(name, ...) PROGRAM("raw_tp", name##__tracepoint, false, 0, 0, __VA_ARGS__)
#define ON_REQUEST(name, ...) PROGRAM("raw_tp", name##__request, false, 0, 0, __VA_ARGS__)

#define ON_ENTRY(function, ...)                                                                  \
	ONLY_WITH_BTF(PROGRAM("fentry/" #function, function##__fentry, false, 0, 0, __VA_ARGS__)) \
	PROGRAM("kprobe", function##__kprobe, true, 0, 1, __VA_ARGS__)

#define ON_RETURN(function, arguments, ...)                                             \
	ONLY_WITH_BTF(                                                                  \
		PROGRAM("fexit/" #function, function##__fexit, false, arguments, 0, __VA_ARGS__)) \
	PROGRAM("kretprobe", function##__kretprobe, true, 0, 1, __VA_ARGS__)

#define ON_SYSCALL(name, on_entry, on_return)                              \
	PROGRAM("tracepoint", name##__sys_enter, false, 2, 1, on_entry)    \
	PROGRAM("tracepoint", name##__sys_exit, false, 2, 1, on_return)
